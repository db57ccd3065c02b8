"""Time the Triton kernel with other tile shapes than its table's, and print one JSON line for each."""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from sofa_kernels import triton_support
from sofa_kernels.attention.gpu import tiles as table
from sofa_kernels.attention.gpu.launch import launch
from sofa_kernels.attention.gpu.tiles import Tiles
from sofa_kernels.attention.problem import Problem
from sofa_kernels.bench import attention, harness, layouts
from sofa_kernels.environment import best_device

CANDIDATES = [
    Tiles(queries, keys, warps, stages)
    for queries, warps in ((64, 4), (128, 4), (128, 8))
    for keys in (32, 64, 128)
    for stages in (2, 3)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two shapes on a short prompt; runs in the interpreter")
    if parser.parse_args().quick:
        runs = [(layouts.SHORT, 64, [Tiles(128, 64, 1, 1), Tiles(64, 64, 4, 2)], 1)]
    else:
        runs = [(layouts.LONG, head_dim, CANDIDATES, 32) for head_dim in (128, 64, 256)]
        # One binary serves every length, so short runs side by side fill Triton's cache for the timed ones.
        with ProcessPoolExecutor(min(os.cpu_count() or 1, 12), multiprocessing.get_context("spawn")) as pool:
            for _, head_dim, candidates, _ in runs:
                for tiles in candidates:
                    pool.submit(measure, layouts.SHORT, head_dim, [tiles], 1)
    for run in runs:
        for result in measure(*run):
            print(json.dumps(vars(result)), flush=True)


if __name__ == "__main__":
    main()
