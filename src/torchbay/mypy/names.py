"""The parts of torchbay that the plugin knows by their full names."""

REGISTRY = "torchbay.core.registry.Registry"
SPEC = "torchbay.core.spec.Spec"
REQUIRED = "torchbay.core.signatures.REQUIRED"
OPTIONAL_FOR = "torchbay.core.contract.optional_for"

_ACCELERATORS = "torchbay.accelerators.accelerator_registry"
#: The decorators whose own annotations refuse a factory that does not conform.
NARROWED_REGISTRARS = (
    f"{_ACCELERATORS}.AcceleratorRegistrar",
    f"{_ACCELERATORS}.BareAcceleratorRegistrar",
)
REGISTRARS = (
    "torchbay.core.registry.Registrar",
    "torchbay.core.registry.BareRegistrar",
    *NARROWED_REGISTRARS,
)
REGISTRAR_CALLS = tuple(f"{each}.__call__" for each in REGISTRARS)
ACCELERATOR = "torchbay.protocols.Accelerator"
SUPPORTS_SETUP = "torchbay.protocols.SupportsSetup"

TRAINER = "torchbay.trainer.trainer.Trainer"
RUNNERS = (TRAINER, "torchbay.engine.engine.Engine")
INTEGRATIONS = "torchbay.integrations."
