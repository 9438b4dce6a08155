"""Google TPUs: the XLA backend, restricted to real chips."""

from torchbay.accelerators.xla import Xla
from torchbay.core.spec import Spec

TPU = Spec.of(Xla, tpu_only=True)
