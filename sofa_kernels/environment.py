"""The machine that the package is running on."""

import platform
from importlib import metadata
from pathlib import Path

import torch


def best_device(name: str | torch.device | None = None) -> torch.device:
    """The device called `name`, or else the accelerator if there is one, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"device must be a name such as cpu, cuda or cuda:1, got {name!r}") from None
    present = accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not present:
        raise ValueError(f"device {str(name)!r} is not available on this machine")
    return device


def describe(device: torch.device) -> dict[str, str]:
    """The device's name and the versions that bear on results and speed."""
    versions = {name: _version(name) for name in ("sofa_kernels", "triton", "transformers")}
    return {"device": _device_name(device), "python": platform.python_version(), "torch": torch.__version__, **versions}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
