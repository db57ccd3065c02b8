"""`sofa_attention`: the public call."""

from typing import Any

import torch
from torch import Tensor

from ..checks import PerRow, check_choice, check_tensor
from ..spans import ImageSpans
from . import backends, op
from .arguments import autocast, plan_of, sigma_tensor
from .problem import WITHIN, Problem, check_numbers
from .values import sigma_in_range

BLENDS = ("weights", "outputs")


def sofa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: ImageSpans | None,
    sigma: PerRow = 0.5,
    scale: float | None = None,
    within: str = "causal",
    blend: str = "weights",
    isolate: bool = False,
    key_mask: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Causal attention in which each image also sees later images, with weight `sigma`.

    Args:
        q: [batch, heads, queries, head_dim], any strides. The queries are the last positions.
        k, v: [batch, kv_heads, keys, head_dim], where `kv_heads` divides `heads`.
        spans: The images, in key positions. One row serves a whole batch. None is plain causal attention.
        sigma: In [0, 1]: a number, or a tensor with one value a row.
        scale: The factor on the scores; 1 / sqrt(head_dim) by default.
        within: The weight of later tokens of the same image: "causal" 0, "soft" sigma or "full" 1.
        blend: "weights" puts sigma inside the softmax. "outputs" mixes the results for sigma 0 and 1.
        isolate: Let an image see no other image, earlier or later.
        key_mask: [batch, keys] bool, True for a real token.
        window: Look back at most this many keys, the query's own included.
        softcap: Squash the scaled scores with `softcap * tanh(scores / softcap)`.
        return_lse: Also return each row's log-sum-exp, as float32 [batch, heads, queries].
        backend: "auto", "triton", "cpu" or "portable". One asked for by name never falls back.

    Returns:
        A tensor shaped like q, or with `return_lse` a pair of that and the log-sum-exp.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, "batch, heads, length, head_dim")
    if key_mask is not None:
        check_tensor("key_mask", key_mask, "batch, keys")
    check_choice("within", within, WITHIN)
    check_choice("blend", blend, BLENDS)
    check_choice("backend", backend, backends.NAMES)
    check_numbers(scale, window, softcap)
    q, k, v = autocast(q, k, v)
    problem = Problem(
        q,
        k,
        v,
        sigma_tensor(sigma, q.shape[0], q.device),
        plan_of(spans, q.device),
        key_mask,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        scale=scale,
        within=within,
        isolate=isolate,
        window=window,
        softcap=softcap,
        return_lse=return_lse,
    )
    if blend == "outputs":
        return _blend_outputs(problem, backend)
    out, lse = op.attention(problem, backend)
    return (out, lse) if return_lse else out


def _blend_outputs(problem: Problem, backend: str) -> Tensor:
    if problem.return_lse:
        raise ValueError("return_lse=True needs blend='weights': blend='outputs' mixes two softmaxes")
    sigma = problem.sigma
    # A sigma out of range is passed on as it is, for the op to refuse.
    ends = [torch.where(sigma_in_range(sigma), end, sigma.detach()) for end in (0.0, 1.0)]
    causal, mutual = (op.attention(problem._replace(sigma=end), backend)[0] for end in ends)
    share = sigma[:, None, None, None]
    return (causal + share * (mutual.to(torch.promote_types(mutual.dtype, share.dtype)) - causal)).to(causal.dtype)
