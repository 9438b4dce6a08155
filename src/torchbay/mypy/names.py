"""The parts of torchbay that the plugin knows by their full names."""

REGISTRY = "torchbay.core.registry.Registry"
SPEC = "torchbay.core.spec.Spec"
REQUIRED = "torchbay.core.signatures.REQUIRED"
OPTIONAL_FOR = "torchbay.core.contract.optional_for"

REGISTRAR = "torchbay.core.registry.Registrar"
ACCELERATOR_REGISTRAR = "torchbay.accelerators.accelerator_registry.AcceleratorRegistrar"
REGISTRAR_CALLS = (f"{REGISTRAR}.__call__", f"{ACCELERATOR_REGISTRAR}.__call__")
ACCELERATOR = "torchbay.protocols.Accelerator"
SUPPORTS_SETUP = "torchbay.protocols.SupportsSetup"

TRAINER = "torchbay.trainer.trainer.Trainer"
RUNNERS = (TRAINER, "torchbay.engine.engine.Engine")
INTEGRATIONS = "torchbay.integrations."
