"""`sofa-kernels check`: which back end each op takes on this machine, why, and whether it is right."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch

from .. import decoding, native
from ..attention import backends, sofa_attention
from ..attention.problem import KERNEL_DTYPES, Problem
from ..attention.reference import dense_attention, dense_mask, error_and_bound
from ..environment import best_device, describe
from ..spans import ImageSpans
from ..tables import format_table


def register(commands: Any) -> None:
    parser = commands.add_parser("check", help="show each op's back end, and compare it with the reference")
    parser.add_argument("--device", help="default: the best one")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    device = best_device(arguments.device)
    library = native.unavailable_reason() or f"{native.library_path()} ({native.cpu_level()})"
    for name, value in {**describe(device), "C library": library}.items():
        print(f"{name}: {value}")

    spans = ImageSpans.from_lists([[(5, 70), (72, 200, 1), (201, 290, 1)]], 300, device)
    q = torch.empty(1, 1, spans.length, 64, dtype=torch.float16, device=device)
    attention = backends.choose(Problem(q, q, q, q.new_ones(1), spans.plan, None, None, None), "auto")
    ops: dict[str, tuple[tuple[str, dict[str, str]], Callable[[torch.dtype], tuple[float, float]]]] = {
        "sofa_attention": (attention, lambda dtype: _attention_error(spans, dtype)),
        "vdd_logits": (decoding.choose_backend(device), lambda dtype: _contrast_error(device, dtype)),
        "vdd_sample": (decoding.choose_backend(device), lambda dtype: _sampling_error(device, dtype)),
    }
    print()
    for op, ((backend, passed_over), _) in ops.items():
        reasons = [f"not {name}: {reason}" for name, reason in passed_over.items() if name != "torch"]
        print(f"{op} uses {backend} ({'; '.join(reasons) or 'the first choice on this device'})")

    torch.manual_seed(0)
    rows = []
    for op, (_, measure) in ops.items():
        for dtype in KERNEL_DTYPES:
            error, allowed = measure(dtype)
            rows.append((op, str(dtype)[6:], f"{error:.1e}", f"{allowed:.1e}", "ok" if error <= allowed else "WRONG"))
    print("\n" + format_table(("op", "dtype", "error", "allowed", ""), rows))
    return int(any(row[-1] != "ok" for row in rows))


def _attention_error(spans: ImageSpans, dtype: torch.dtype) -> tuple[float, float]:
    q, k, v = (torch.randn(1, heads, spans.length, 64).to(dtype) for heads in (4, 2, 2))
    mask = dense_mask(spans.to("cpu"), 0.5)
    exact, plain = (dense_attention(q.to(kind), k.to(kind), v.to(kind), mask)[0] for kind in (torch.float64, dtype))
    q, k, v = (x.to(spans.device) for x in (q, k, v))
    return error_and_bound(sofa_attention(q, k, v, spans).cpu(), plain, exact)


def _contrast_error(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    logits, reference, exact = _contrast_example(4, dtype)
    actual = decoding.vdd_logits(logits.to(device), reference.to(device)).cpu()
    error = torch.where(actual == exact, 0, actual - exact).abs().max().item()
    return error, torch.finfo(torch.float32).eps * exact.max().item()


def _sampling_error(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The largest gap between the drawn and the exact cumulative distribution, and its one-in-a-million bound."""
    draws = 2000
    logits, reference, exact = _contrast_example(1, dtype)
    logits, reference = (x.to(device).expand(draws, -1) for x in (logits, reference))
    tokens = decoding.vdd_sample(logits, reference, temperature=4.0).cpu()
    if (tokens < 0).any() or exact[0, tokens].isinf().any():
        return math.inf, 0
    gaps = (tokens.bincount(minlength=exact.shape[1]) / draws - (exact[0] / 4).softmax(0)).cumsum(0)
    return gaps.abs().max().item(), math.sqrt(math.log(2e6) / (2 * draws))


def _contrast_example(rows: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    logits, reference = (2 * torch.randn(2, rows, 5003)).to(dtype)
    cut = logits.double() < logits.double().amax(1, keepdim=True) + math.log(0.1)
    return logits, reference, (2 * logits.double() - reference.double()).masked_fill(cut, -math.inf)
