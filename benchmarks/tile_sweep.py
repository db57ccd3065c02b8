"""Time the Triton kernel with other tile shapes than its table's, and print one JSON line for each."""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait

import torch

from sofa_kernels import triton_support
from sofa_kernels.attention.gpu import tiles as table
from sofa_kernels.attention.gpu.launch import launch
from sofa_kernels.attention.gpu.tiles import Tiles
from sofa_kernels.attention.problem import Problem
from sofa_kernels.bench import attention, harness, layouts
from sofa_kernels.environment import best_device


def candidates_for(head_dim: int) -> list[Tiles]:
    """Tiles whose operands fit in shared memory, and whose sums leave each thread some of its 255 registers."""
    kib = table.SHARED_MEMORY_KIB[table.family(triton_support.architecture(best_device())) or "sm_86"]
    return [
        Tiles(queries, keys, warps, stages)
        for queries, warps in ((64, 4), (64, 8), (128, 4), (128, 8))
        for keys in (32, 64, 128)
        for stages in (2, 3)
        if (queries + 2 * stages * keys) * head_dim * 2 <= kib * 1024
        and queries * (head_dim + keys) <= 192 * 32 * warps
        and ((queries, warps) != (64, 8) or head_dim == 256)
    ]


def measure(layout: layouts.Layout, head_dim: int, candidates: list[Tiles], heads: int) -> list[harness.Result]:
    device = best_device()
    work = attention.workload(layout, (1, heads, layout.length, head_dim), torch.float16, device)
    sigma = torch.tensor([work.sigma], device=device)
    problem = Problem(work.q, work.k, work.v, sigma, layout.spans(device).plan, None, None, None)

    def contender(tiles: Tiles) -> harness.Contender:
        # With the table's entry as the peer, each speed-up reads as the gain from changing that entry.
        listed = tiles == table.choose(triton_support.architecture(device), torch.float16, head_dim)
        return harness.Contender(str(tiles), "peer" if listed else "ours", lambda: lambda: launch(problem, tiles)[0])

    case = harness.Case(
        f"tiles {layout.name}, D{head_dim}",
        lambda: [contender(tiles) for tiles in candidates],
        verify=lambda out: attention.verify(work, out),
        flops=4 * heads * head_dim * layout.visible_pairs(),
        dtype=torch.float16,
    )
    return harness.measure(case, harness.Settings(device, quick=True))


def show(results: list[harness.Result]) -> None:
    for result in results:
        print(json.dumps(vars(result)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two shapes on a short prompt; runs in the interpreter")
    if parser.parse_args().quick:
        return show(measure(layouts.SHORT, 64, [Tiles(128, 64, 1, 1), Tiles(64, 64, 4, 2)], 1))
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 14), multiprocessing.get_context("spawn")) as pool:
        for head_dim in (128, 64, 256):
            # One binary serves every length, so short runs side by side fill Triton's cache for the timed ones.
            candidates = candidates_for(head_dim)
            wait([pool.submit(measure, layouts.SHORT, head_dim, [tiles], 1) for tiles in candidates])
            show(measure(layouts.LONG, head_dim, candidates, 32))


if __name__ == "__main__":
    main()
