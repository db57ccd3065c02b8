"""Compiles Triton kernels for a GPU that is not there. The interpreter must be off: see the `outside` fixture."""

import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget


def compiled_for(architecture, launch):
    """Go through the real launch code, compiling each kernel in place of running it."""
    if architecture.startswith("gfx"):
        target = GPUTarget("hip", architecture, 64)
    else:
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: architecture, get_current_stream=lambda _: 0
        )
    )
    kernels, run = [], triton.JITFunction.run

    def compile_only(*args, **kwargs):
        kernels.append(run(*args, **kwargs | {"warmup": True}))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launch()
    return kernels


def cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
