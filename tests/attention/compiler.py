"""Compiles the attention kernel for a GPU that is not there, and reads its machine code."""

import re
from dataclasses import dataclass

import torch

import sofa_kernels as sk
from sofa_kernels.attention.gpu import tiles as tile_table
from sofa_kernels.attention.gpu.launch import launch
from sofa_kernels.attention.problem import Problem

from ..triton_targets import compiled_for, cuobjdump


@dataclass
class Binary:
    shared_bytes: int
    ttir: str
    registers: int = 0
    stack_bytes: int = 0
    loops: tuple[list[str], ...] = ()  # The opcodes of each loop that holds a matrix product, in program order.


def launch_for(architecture, problem, tiles=None):
    tiles = tiles or tile_table.choose(architecture, problem.q.dtype, problem.q.shape[3])
    return compiled_for(architecture, lambda: launch(problem, tiles))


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
        usage = cuobjdump(kernel, "--dump-resource-usage")
        binary.registers, binary.stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        binary.loops = _matrix_loops(cuobjdump(kernel, "--dump-sass"))
    return binary


def count_variants(architecture):
    """How many binaries 200 lengths, 1 to 20 images and 20 values of each number need."""
    hashes = set()
    for n in range(200):
        numbers = {"sigma": n % 20 / 19, "window": 1 + n % 20, "scale": 1.0 + n % 20}
        problem = example(torch.float16, 72, length=1 + n, images=1 + n % 20, padded=True, **numbers)
        hashes |= {kernel.hash for kernel in launch_for(architecture, problem)}
    return len(hashes)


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
