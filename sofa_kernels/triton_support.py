"""Whether Triton kernels can run on a device, and on which architecture."""

import functools
import importlib.util

import torch


def interpreting() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


@functools.cache
def architecture(device: torch.device) -> str:
    """The device's name in the tile table, such as "sm_90" or "gfx942"."""
    if device.type != "cuda":
        return "interpreter"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def unavailable(device: torch.device, *, allow_interpreter: bool) -> str | None:
    """Why Triton cannot run on `device`, or None if it can."""
    if not _installed():
        return "Triton is not installed"
    if allow_interpreter and interpreting() and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"Triton needs a GPU, or TRITON_INTERPRET=1 for CPU tensors, and these are on {device}"
    if interpreting():
        return "TRITON_INTERPRET is set, and the interpreter runs only when asked for by name"
    return _driver_failure()


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _driver_failure() -> str | None:
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception as error:  # Triton builds a C module here, and its failures have no common type.
        return f"Triton cannot start (it needs a C compiler and Python's headers at run time): {error}"
    return None
