"""Compiles the Triton kernels for a GPU that is not there, and reads the machine code.

Triton's interpreter must be off, so tests call these functions in a process of their own.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import sofa_kernels as sk
from sofa_kernels.attention.gpu import tiles as tile_table
from sofa_kernels.attention.problem import Problem


@dataclass
class Binary:
    shared_bytes: int
    ttir: str
    registers: int = 0
    stack_bytes: int = 0
    loops: tuple[list[str], ...] = ()  # The opcodes of each loop that holds a matrix product, in program order.


def launch_for(architecture, problem, tiles=None):
    """Go through the real launch code, compiling each kernel in place of running it."""
    from sofa_kernels.attention.gpu.launch import launch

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
    triton.JITFunction.run = lambda *args, **kwargs: kernels.append(run(*args, **kwargs | {"warmup": True}))
    try:
        launch(problem, tiles or tile_table.choose(architecture, problem.q.dtype, problem.q.shape[3]))
    finally:
        triton.JITFunction.run = run
    return kernels


def example(dtype, head_dim, length=300, images=2, sigma=0.5, padded=False, packed=False, plain=False, **options):
    q, k, v = (torch.empty(1, heads, length, head_dim, dtype=dtype) for heads in (4, 2, 2))
    spans = sk.ImageSpans.from_lists([[(n, n + 1) for n in range(min(images, length))]], length)
    key_mask = torch.ones(1, length, dtype=torch.bool) if padded else None
    offsets = torch.tensor([0, length], dtype=torch.int32) if packed else None
    return Problem(q, k, v, torch.tensor([sigma]), None if plain else spans.plan, key_mask, offsets, offsets, **options)


def compile_attention(architecture, dtype, head_dim, tiles=None, **options):
    kernel = launch_for(architecture, example(dtype, head_dim, **options), tiles)[-1]
    binary = Binary(kernel.metadata.shared, kernel.asm["ttir"])
    if "cubin" in kernel.asm:
        usage = _cuobjdump(kernel, "--dump-resource-usage")
        binary.registers, binary.stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        binary.loops = _matrix_loops(_cuobjdump(kernel, "--dump-sass"))
    return binary


def count_variants(architecture):
    """How many binaries 200 lengths, 1 to 20 images and 20 values of each number need."""
    hashes = set()
    for n in range(200):
        numbers = {"sigma": n % 20 / 19, "window": 1 + n % 20, "scale": 1.0 + n % 20}
        problem = example(torch.float16, 72, length=1 + n, images=1 + n % 20, padded=True, **numbers)
        hashes |= {kernel.hash for kernel in launch_for(architecture, problem)}
    return len(hashes)


def _cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True, stderr=subprocess.DEVNULL
        )


def _matrix_loops(sass):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", sass)
    code = [(int(address, 16), opcode.partition(".")[0], operands) for address, opcode, operands in lines]
    loops, covered = [], -1
    for end, opcode, operands in code:
        if opcode == "BRA" and (start := int(re.findall(r"0x[0-9a-f]+", operands)[-1], 16)) < end:
            body = [opcode for address, opcode, _ in code if start <= address <= end]
            # A jump back over another loop is the return from out-of-line code.
            if start > covered and {"HMMA", "HGMMA"} & set(body):
                loops.append(body)
                covered = end
    return tuple(loops)
