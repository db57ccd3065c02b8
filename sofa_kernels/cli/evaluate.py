"""`sofa-kernels tune`, `robustness`, `pqa`, `pope` and `sweep`: thin commands over `sofa_kernels.evaluation`."""

import argparse
import functools
import inspect
from pathlib import Path
from typing import Any

from . import model_options, plots

_REFERENCES = "none, unk, both, vcd, noise, zeros or ones"


def register(commands: Any) -> None:
    tune = _command(commands, "tune", "pick sigma on a validation set", "examples (default: 32)")
    tune.add_argument("--sigmas", type=float, nargs="+", metavar="SIGMA", help="default: 0 0.25 0.5 0.75 1")

    robustness = _command(commands, "robustness", "accuracy under several image orders")
    robustness.add_argument("--sigmas", type=float, nargs="+", metavar="SIGMA", help="default: 0 0.5")
    robustness.add_argument("--orders", type=int, help="the file's own order and shuffled ones (default: 6)")

    pqa = _command(commands, "pqa", "accuracy and attention by image position", "groups of each size (default: all)")
    pqa.add_argument("--sizes", type=int, nargs="+", metavar="N", help="images in a prompt (default: 5 10 15 20)")
    pqa.add_argument("--sigma", type=float, help="default: 0.5")
    pqa.add_argument("--shuffles", type=int, help="further orders of each prompt (default: 4)")
    pqa.add_argument("--one-at-a-time", action="store_true", help="ask about each position in turn, not for a list")

    pope = _command(commands, "pope", "hallucination under plain decoding, VCD, VDD and calibration")
    pope.add_argument("--reference", help=f"for VDD and calibration: {_REFERENCES} (default: none)", default="none")
    pope.add_argument("--temperature", type=float, help="for every method alike (default: 0, greedy)")
    pope.add_argument("--prior-questions", type=int, metavar="N", help="questions to ask with no image (default: 8)")
    model_options.add_vdd_options(pope)

    sweep = _command(commands, "sweep", "choose among 49 decoding settings")
    sweep.add_argument("--vdd", dest="reference", metavar="REFERENCE", help=f"decode under VDD: {_REFERENCES}")
    model_options.add_vdd_options(sweep)


def _command(commands: Any, name: str, purpose: str, limited: str = "examples (default: all)") -> Any:
    parser = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
    parser.add_argument("examples", type=Path, help="JSON Lines: images, question, answer, and optional choices")
    parser.add_argument("--image-root", type=Path, metavar="DIR", help="where image paths start (default: by the file)")
    parser.add_argument("--limit", type=int, metavar="N", help=f"use a random N {limited}")
    parser.add_argument("--seed", type=int, help="default: 0")
    parser.add_argument("--json", action="store_true", help="print JSON, with every prediction, in place of tables")
    plots.add_option(parser)
    parser.add_argument(
        "--store",
        type=Path,
        default="sofa-results.sqlite",
        metavar="FILE",
        help="finished results, from which a run resumes (default: %(default)s)",
    )
    parser.add_argument(
        "--instruction", metavar="TEXT", help="follows each question (default: asks for a short answer)"
    )
    if name != "pope":
        parser.add_argument("--max-new-tokens", type=int, metavar="N", help="for each answer (default: 16)")
    model_options.add_model_options(parser)
    parser.set_defaults(run=functools.partial(_run, name))
    return parser


def _run(name: str, arguments: argparse.Namespace) -> None:
    from .. import evaluation

    def given(function: Any) -> dict[str, Any]:
        """The options that `function` takes by these names. One left out keeps the function's default."""
        names = inspect.signature(function).parameters.keys() - {"examples", "model"}
        return {key: value for key, value in vars(arguments).items() if key in names and value is not None}

    plots.check(arguments.plot)
    measure = getattr(evaluation, name)
    options = given(measure)
    if getattr(arguments, "reference", None) is not None:
        options["contrast"] = evaluation.Contrast(**given(evaluation.Contrast))
    elif name == "sweep" and evaluation.Contrast(**given(evaluation.Contrast)) != evaluation.Contrast():
        raise ValueError("--alpha, --beta, --vcd-step and --unk-token-id act only with --vdd")
    examples = evaluation.read_examples(arguments.examples, arguments.image_root)
    runner = evaluation.Runner(lambda: model_options.load(arguments), **given(evaluation.Runner))
    report = measure(runner, examples, **options)
    print(report.to_json() if arguments.json else report)
    if arguments.plot:
        report.plot(arguments.plot)
