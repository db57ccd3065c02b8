"""`sofa-kernels bench`: time the kernels beside their peers."""

import argparse
import json
import re
from contextlib import ExitStack
from typing import Any

import torch

from .. import bench, native
from ..bench import harness, output
from ..checks import check_number
from ..environment import best_device, describe
from . import plots


def register(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time the kernels beside their peers")
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(bench.SUITES)} (default: the first two)"
    )
    parser.add_argument("--quick", action="store_true", help="a few small cases, and no peers that need compiling")
    parser.add_argument("--only", default="", metavar="TEXT", nargs="+", help="cases whose name has every TEXT")
    parser.add_argument("--device", help="default: the best one")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], help="default: the suite's own")
    parser.add_argument(
        "--cpu-level", choices=native.CPU_LEVELS, help="our kernels' instruction set; peers keep theirs"
    )
    parser.add_argument("--seconds", type=float, help="time to spend on each contender")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line in place of the tables")
    plots.add_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    with ExitStack() as stack:
        if arguments.cpu_level:
            try:
                stack.enter_context(native.forced_cpu_level(arguments.cpu_level))
            except RuntimeError as error:  # This CPU lacks the level, or the library is absent.
                raise ValueError(f"--cpu-level: {error}") from error
        return _run(arguments)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.seconds is not None:
        check_number("--seconds", arguments.seconds, 0)
    plots.check(arguments.plot)
    settings = harness.Settings(
        device=best_device(arguments.device),
        quick=arguments.quick,
        dtype=arguments.dtype and getattr(torch, arguments.dtype),
        seconds=arguments.seconds,
    )
    if settings.device.type == "cuda" and settings.device.index is not None:
        torch.cuda.set_device(settings.device)  # Graphs are captured on the current device.
    machine = describe(settings.device)
    if settings.device.type == "cpu":
        machine["cpu_level"] = "no C library" if native.unavailable_reason() else native.cpu_level()
    results: list[harness.Result] = []
    for case in bench.cases(arguments.suites or bench.DEFAULT_SUITES, settings):
        if all(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", case.name) for text in arguments.only):
            measured = harness.measure(case, settings)
            results += measured
            lines = [json.dumps(vars(result) | {"machine": machine}) for result in measured]
            print("\n".join(lines) if arguments.json else output.table(measured) + "\n", flush=True)
    if not results:
        raise ValueError(f"no case's name has all of --only {arguments.only}")
    if not arguments.json:
        print(", ".join(f"{key}: {value}" for key, value in machine.items()))
    if arguments.plot:
        output.plot(results, machine["device"], arguments.plot)
    return int(any(result.role == "ours" and result.status in ("wrong", "failed") for result in results))
