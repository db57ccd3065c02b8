"""`sofa-kernels run`: ask a model about some images, with SoFA and VDD."""

import argparse
import contextlib
import itertools
import json
import shutil
import sys
import textwrap
from typing import Any

import torch

from ..attention import backends
from ..checks import check_choice, check_integer, check_number
from . import model_options

SAMPLE = "sample:"


def register(commands: Any) -> None:
    parser = commands.add_parser("run", help="ask a model about some images, with SoFA and VDD")
    parser.add_argument("prompt", help="images go before it, or where it has one <image> mark for each")
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE", help=f"a file, or {SAMPLE}NAME for chelsea, coffee, astronaut or rocket"
    )
    parser.add_argument("--sigma", type=float, default=0.5, help="weight of later images; 0 is off (default: 0.5)")
    parser.add_argument("--backend", choices=backends.NAMES, default="auto", help="for the SoFA layers")
    parser.add_argument(
        "--vdd", metavar="REFERENCE", help="decode with VDD against none, unk, both, vcd, noise, zeros or ones"
    )
    parser.add_argument("--compare", action="store_true", help="show the plain model's answer beside it")
    parser.add_argument("--max-new-tokens", type=int, default=100, help="default: 100")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int, default=0, help="for sampling and noise (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the answers as JSON")
    model_options.add_model_options(parser)
    model_options.add_vdd_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from .. import hf

    _check(arguments)
    paths = [hf.sample_photo(name[len(SAMPLE) :]) if name.startswith(SAMPLE) else name for name in arguments.images]
    images = [hf.open_image(path) for path in paths]
    hf.loading.chat_content(arguments.prompt, images)  # Its error should not wait for the model to load.
    model, processor = model_options.load(arguments)
    inputs = hf.chat_inputs(model, processor, arguments.prompt, images)

    answers = {}
    with hf.reuse_images(model) if arguments.compare else contextlib.nullcontext():
        with contextlib.ExitStack() as methods:
            title = _enable(methods, model, processor, arguments)
            answer = _answer(model, processor, inputs, arguments)
        if arguments.compare:
            answers["plain"] = _answer(model, processor, inputs, arguments)
        answers[title] = answer
    if arguments.json:
        print(json.dumps(answers, indent=1))
    else:
        print(side_by_side(answers, shutil.get_terminal_size().columns) if arguments.compare else answer)


def side_by_side(answers: dict[str, str], width: int) -> str:
    each = max((width + 3) // len(answers) - 3, 20)
    columns = [
        [title, "-" * each, *(line for part in text.splitlines() for line in textwrap.wrap(part, each) or [""])]
        for title, text in answers.items()
    ]
    lines = itertools.zip_longest(*columns, fillvalue="")
    return "\n".join(" | ".join(cell.ljust(each) for cell in line).rstrip() for line in lines)


def _check(arguments: argparse.Namespace) -> None:
    from .. import hf

    check_number("--sigma", arguments.sigma, 0, 1)
    check_number("--alpha", arguments.alpha, 0)
    check_number("--beta", arguments.beta, 0, 1)
    check_number("--temperature", arguments.temperature, 0)
    check_integer("--max-new-tokens", arguments.max_new_tokens, 1)
    check_integer("--seed", arguments.seed, 0, 2**63 - 1)
    if arguments.vdd is not None:
        check_choice("--vdd", arguments.vdd, hf.REFERENCES)
    elif (arguments.alpha, arguments.beta, arguments.vcd_step, arguments.unk_token_id) != (1.0, 0.1, 500, None):
        raise ValueError("--alpha, --beta, --vcd-step and --unk-token-id need --vdd REFERENCE, such as --vdd none")


def _enable(methods: contextlib.ExitStack, model: Any, processor: Any, arguments: argparse.Namespace) -> str:
    """Switch on what was asked for, and name it. SoFA leaves a prompt with one image as it is."""
    from .. import hf

    names = []
    if arguments.sigma and len(arguments.images) > 1:
        methods.enter_context(hf.enable_sofa(model, arguments.sigma, processor=processor, backend=arguments.backend))
        names.append(f"SoFA {arguments.sigma:g}")
    if arguments.vdd:
        options = {name: getattr(arguments, name) for name in ("alpha", "beta", "vcd_step", "unk_token_id")}
        methods.enter_context(hf.enable_vdd(model, arguments.vdd, processor=processor, **options))
        names.append(f"VDD {arguments.vdd}")
    return " + ".join(names) or "SoFA (no effect here)"


def _answer(model: Any, processor: Any, inputs: Any, arguments: argparse.Namespace) -> str:
    torch.manual_seed(arguments.seed)
    options = (
        {"do_sample": True, "temperature": arguments.temperature} if arguments.temperature else {"do_sample": False}
    )

    def refuse_overflow(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.amax(-1).isfinite().all():
            raise ValueError(f"the model's logits are not finite in {model.dtype}; try --dtype bfloat16 or float32")
        return scores

    output = model.generate(
        **inputs, **options, max_new_tokens=arguments.max_new_tokens, logits_processor=[refuse_overflow]
    )
    repeats_prompt = not model.config.get_text_config().is_encoder_decoder
    tokens = output[0, inputs["input_ids"].shape[1] * repeats_prompt :]
    if len(tokens) >= arguments.max_new_tokens:
        print(f"sofa-kernels: the answer reached --max-new-tokens {arguments.max_new_tokens}", file=sys.stderr)
    return processor.decode(tokens, skip_special_tokens=True).strip()
