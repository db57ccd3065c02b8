"""`vdd_logits` in one Triton launch.

At a small batch several programs share a row. Each finds the row's maximum for itself, from the L2 cache, so none
waits for another, and then writes its own blocks.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..checks import PerRow

_BLOCK_TOKENS = 8192
_WARPS = 16
_PROGRAMS_WANTED = 128  # About one for each multiprocessor of a large GPU.
_MAX_PROGRAMS_A_ROW = 16


def launch(out: Tensor, logits: Tensor, references: Sequence[Tensor], alpha: PerRow, beta: PerRow) -> Any:
    batch, vocab = logits.shape
    programs_a_row = max(1, min(_PROGRAMS_WANTED // batch, _MAX_PROGRAMS_A_ROW, triton.cdiv(vocab, _BLOCK_TOKENS)))
    first, last = references[0], references[-1]
    return contrast_kernel[batch, programs_a_row](
        out, logits, first, last, logits.stride(0), first.stride(0), last.stride(0), vocab, alpha, beta,
        TWO_REFERENCES=len(references) == 2,
        ALPHA_PER_ROW=isinstance(alpha, Tensor),
        BETA_PER_ROW=isinstance(beta, Tensor),
        BLOCK=_BLOCK_TOKENS,
        num_warps=_WARPS,
        enable_fp_fusion=False,  # Every back end rounds the product, so all give the same bits.
    )  # fmt: skip


@triton.jit
def contrast_kernel(  # type: ignore[no-untyped-def]
    out, logits, first, last, logits_stride, first_stride, last_stride, vocab, alpha, beta,
    TWO_REFERENCES: tl.constexpr, ALPHA_PER_ROW: tl.constexpr, BETA_PER_ROW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    row_alpha = tl.load(alpha + row) if ALPHA_PER_ROW else tl.full((), alpha, tl.float32)
    row_beta = tl.load(beta + row) if BETA_PER_ROW else tl.full((), beta, tl.float32)
    infinity = float("inf")

    peaks = tl.full((BLOCK,), -infinity, tl.float32)
    for start in range(0, vocab, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logit = tl.load(logits + tokens, tokens < vocab, -infinity).to(tl.float32)
        peaks = tl.maximum(peaks, tl.where(logit == logit, logit, infinity))
    peak = tl.max(peaks)
    valid = (tl.abs(peak) < infinity) & (row_alpha >= 0) & (row_alpha < infinity) & (row_beta >= 0) & (row_beta <= 1)
    cutoff = peak + tl.log(row_beta.to(tl.float64)).to(tl.float32)

    for start in range(tl.program_id(1) * BLOCK, vocab, tl.num_programs(1) * BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        inside = tokens < vocab
        logit = tl.load(logits + tokens, inside, 0.0).to(tl.float32)
        reference = tl.load(first + row * first_stride + tokens, inside, 0.0).to(tl.float32)
        if TWO_REFERENCES:
            reference = (reference + tl.load(last + row * last_stride + tokens, inside, 0.0).to(tl.float32)) * 0.5
        score = logit + row_alpha * (logit - reference)
        score = tl.where(logit >= cutoff, tl.where(tl.abs(score) < infinity, score, logit), -infinity)
        tl.store(out + row * vocab + tokens, tl.where(valid, score, float("nan")), inside)
