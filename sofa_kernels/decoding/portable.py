"""VDD in plain PyTorch, for any device and with no host sync. It follows csrc/vdd/rules.h step for step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import PerRow
from .arguments import UPPER_BOUNDS, as_rows, check_row_values, mean_reference

_LARGEST = torch.finfo(torch.float32).max
_BEST_MASS = 2.0**39
_FRACTION_BITS = 24


def unavailable(device: torch.device, by_name: bool) -> None:
    return None


def contrast(logits: Tensor, references: Sequence[Tensor], alpha: PerRow, beta: PerRow) -> Tensor:
    check_row_values(alpha=alpha, beta=beta)
    logits = logits.float()
    peak = logits.amax(1, keepdim=True)
    valid = peak.isfinite() & _in_range(alpha=alpha, beta=beta)
    log_beta = _column(beta, logits).to(torch.float32 if logits.is_mps else torch.float64).log().float()
    scores = (logits - mean_reference(references)).mul_(_column(alpha, logits)).add_(logits)
    scores = torch.where(scores.abs() < math.inf, scores, logits)
    kept = (logits >= peak + log_beta).logical_and_(valid)
    return torch.where(kept, scores, torch.full_like(peak, math.nan).masked_fill_(valid, -math.inf)).contiguous()


def sample(logits: Tensor, references: Sequence[Tensor], alpha: PerRow, beta: PerRow, *sampling: PerRow) -> Tensor:
    return draw(contrast(logits, references, alpha, beta), *sampling)  # type: ignore[arg-type]


def draw(scores: Tensor, temperature: PerRow, top_k: PerRow, top_p: PerRow, uniform: Tensor) -> Tensor:
    """A token for each row of contrasted logits."""
    check_row_values(temperature=temperature, top_k=top_k, top_p=top_p)
    drawable = (uniform >= 0) & (uniform < 1)
    if uniform.is_cpu and not drawable.all():
        raise ValueError(f"uniform must be in [0, 1), got {uniform[~drawable][0]}")
    best, greedy = scores.max(1, keepdim=True)
    valid = best.isfinite() & drawable[:, None] & _in_range(temperature=temperature, top_k=top_k, top_p=top_p)
    tokens = greedy
    if isinstance(temperature, Tensor) or temperature > 0:
        temperature = _column(temperature, scores)
        scale = (torch.full_like(temperature, 4 * math.log2(math.e)) / temperature).clamp(max=_LARGEST)
        weights = torch.add(best / -4, scores, alpha=0.25).mul_(scale).exp2_()  # In quarters, no gap overflows.
        mass = weights.nan_to_num_(0, 0).mul_(_BEST_MASS).long()  # Whole numbers add up alike in any order.
        if isinstance(top_k, Tensor) or 0 < top_k < scores.shape[1]:
            mass.masked_fill_(scores < _kth_best(scores, top_k), 0)
        if isinstance(top_p, Tensor) or top_p < 1:
            mass.masked_fill_(_beyond_top_p(scores, mass, _column(top_p, scores)), 0)
        running = mass.cumsum(1)
        drawn = (running <= _share(running[:, -1:], uniform[:, None])).sum(1, keepdim=True)
        tokens = torch.where(temperature > 0, drawn, greedy)
    return torch.where(valid, tokens, -1).squeeze(1)


def _kth_best(scores: Tensor, top_k: PerRow) -> Tensor:
    if not isinstance(top_k, Tensor):
        return scores.topk(int(top_k)).values[:, -1:]
    vocab = scores.shape[1]
    count = torch.where(top_k > 0, top_k.clamp(max=vocab), vocab)
    return scores.sort(descending=True).values.gather(1, count[:, None] - 1)


def _beyond_top_p(scores: Tensor, mass: Tensor, top_p: Tensor) -> Tensor:
    order = (scores + 0.0).argsort(descending=True, stable=True)  # Adding 0 makes -0 tie with 0 in a radix sort.
    ranked = mass.gather(1, order)
    running = ranked.cumsum(1)
    beyond = (running - ranked > _share(running[:, -1:], top_p - 2.0**-_FRACTION_BITS)) & (top_p < 1)
    return torch.empty_like(beyond).scatter_(1, order, beyond)


def _share(total: Tensor, fraction: Tensor) -> Tensor:
    """floor(total * fraction), in two halves so that int64 holds the products."""
    parts = (fraction.clamp(min=0) * 2**_FRACTION_BITS).long()
    return (total >> _FRACTION_BITS) * parts + ((total & 2**_FRACTION_BITS - 1) * parts >> _FRACTION_BITS)


def _column(value: PerRow, logits: Tensor) -> Tensor:
    return as_rows(value, logits)[:, None]


def _in_range(**parameters: PerRow) -> Tensor | bool:
    valid: Tensor | bool = True
    for name, value in parameters.items():
        if isinstance(value, Tensor):
            valid = ((value >= 0) & (value <= UPPER_BOUNDS[name]))[:, None] & valid
    return valid
