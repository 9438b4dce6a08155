"""What ships with torchbay, as import paths, so that listing it imports nothing."""

_HERE = "torchbay.accelerators"
_XLA = "torchbay.integrations.xla.backend"

#: Name to import path and description. Among equal priorities, "auto" takes the first.
BUILT_IN = {
    "cpu": (f"{_HERE}.cpu:Cpu", "The host's processors; one process for each device"),
    "cuda": (f"{_HERE}.cuda:Cuda", "NVIDIA GPUs, and AMD GPUs through ROCm"),
    "mps": (f"{_HERE}.mps:Mps", "The GPU of Apple silicon"),
    "xpu": (f"{_HERE}.xpu:Xpu", "Intel GPUs"),
    "gpu": (f"{_HERE}.gpu:first_gpu", "The first of cuda, mps and xpu that is available"),
    "tpu": (f"{_XLA}:TPU", "Google TPU chips, through torch_xla"),
    "xla": (f"{_XLA}:Xla", "The devices of torch_xla's runtime"),
    "hpu": (f"{_HERE}.hpu:Hpu", "Intel Gaudi"),
    "ipu": (f"{_HERE}.ipu:Ipu", "Graphcore IPUs; detection and selection only"),
    "sim": (f"{_HERE}.sim:Sim", "A simulated device for tests; it computes on the CPU"),
}
