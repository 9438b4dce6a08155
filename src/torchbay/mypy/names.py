"""The parts of torchbay that the plugin knows by their full names."""

REGISTRY = "torchbay.core.registry.Registry"
SPEC = "torchbay.core.spec.Spec"
ACCELERATOR_REGISTRY = "torchbay.accelerators.accelerator_registry.AcceleratorRegistry"
REGISTRAR_CALLS = (
    "torchbay.core.registry.Registrar.__call__",
    "torchbay.accelerators.accelerator_registry.AcceleratorRegistrar.__call__",
)
PROTOCOLS = "torchbay.protocols"
ACCELERATOR = f"{PROTOCOLS}.Accelerator"
