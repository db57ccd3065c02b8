"""flash-attn's two forward functions, with its signatures and layouts, plus `spans` and `sigma`."""

from typing import Any

from torch import Tensor

from ..checks import PerRow, check_integer, check_tensor
from ..spans import ImageSpans
from . import op
from .arguments import autocast, plan_of, sigma_tensor
from .problem import Problem, check_numbers


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    spans: ImageSpans | None = None,
    sigma: PerRow = 0.5,
    within: str = "causal",
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention on [batch, length, heads, head_dim] tensors. `spans` needs `causal=True`.

    `return_attn_probs` gives (out, log-sum-exp, an empty tensor), as flash-attn does without dropout. Results are
    always deterministic.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, "batch, length, heads, head_dim")
    _refuse(dropout_p, alibi_slopes=alibi_slopes)
    q, k, v = (x.transpose(1, 2) for x in autocast(q, k, v))
    problem = Problem(
        *(q, k, v, sigma_tensor(sigma, q.shape[0], q.device), plan_of(spans, q.device), None, None, None),
        within=within,
        return_lse=return_attn_probs,
        **_options(softmax_scale, causal, window_size, softcap, spans),
    )
    out, lse = op.attention(problem, backend)
    out = out.transpose(1, 2).contiguous()
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    spans: ImageSpans | None = None,
    sigma: PerRow = 0.5,
    within: str = "causal",
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention on packed [tokens, heads, head_dim] tensors, cut into sequences by int32 offsets.

    `spans` has one row a sequence, in that sequence's own positions, and at least the longest one's length.
    The kernels find their work from the offsets alone, so `max_seqlen_q` and `max_seqlen_k` are not read.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, "tokens, heads, head_dim")
    for name, tensor in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        check_tensor(name, tensor, "sequences + 1")
    _refuse(dropout_p, alibi_slopes=alibi_slopes, block_table=block_table)
    q, k, v = (x.transpose(0, 1)[None] for x in autocast(q, k, v))
    sigma = sigma_tensor(sigma, cu_seqlens_q.shape[0] - 1, q.device)
    problem = Problem(
        *(q, k, v, sigma, plan_of(spans, q.device), None, cu_seqlens_q, cu_seqlens_k),
        within=within,
        return_lse=return_attn_probs,
        **_options(softmax_scale, causal, window_size, softcap, spans),
    )
    out, lse = op.attention(problem, backend)
    out = out[0].transpose(0, 1).contiguous()
    return (out, lse[0], out.new_empty(0)) if return_attn_probs else out


def _refuse(dropout_p: float, **tensors: Tensor | None) -> None:
    if dropout_p != 0:
        raise ValueError(f"dropout_p must be 0, since these are inference kernels, got {dropout_p}")
    for name, value in tensors.items():
        if value is not None:
            raise ValueError(f"{name} is not supported and must be None, got a {type(value).__name__}")


def _options(
    scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, spans: ImageSpans | None
) -> dict[str, Any]:
    if spans is not None and not causal:
        raise ValueError("spans need causal=True, got causal=False")
    left, right = window_size
    check_integer("window_size[0]", left, -1)
    check_integer("window_size[1]", right, -1)
    causal = bool(causal) or right == 0
    if not causal and (left, right) != (-1, -1):
        raise ValueError(f"window_size can only look back: pass causal=True or (left, 0), got {window_size}")
    window, cap = None if left == -1 else left + 1, None if softcap == 0 else softcap
    check_numbers(scale, window, cap)
    return {"scale": scale, "causal": causal, "window": window, "softcap": cap}
