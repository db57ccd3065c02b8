"""The definition of SoFA, with a dense mask. Every back end is tested against this."""

import torch
from torch import Tensor

from ..checks import PerRow
from ..spans import ImageSpans


def mask_weights(
    i: Tensor,
    j: Tensor,
    image_i: Tensor,
    image_j: Tensor,
    sigma: PerRow,
    within: str = "causal",
    isolate: bool = False,
    window: int | None = None,
) -> Tensor:
    """M[i, j] for a query at position i and a key at j, given their images (-1 for text). All broadcast."""
    both_images = (image_i >= 0) & (image_j >= 0)
    same_image = image_i == image_j
    inside = {"causal": 0.0, "soft": sigma, "full": 1.0}[within]
    weights = torch.where(j <= i, 1.0, torch.where(same_image, inside, sigma) * both_images)
    if isolate:
        weights = weights.masked_fill(both_images & ~same_image, 0)
    if window is not None:
        weights = weights.masked_fill(i - j >= window, 0)
    return weights


def dense_mask(
    spans: ImageSpans,
    sigma: PerRow = 0.5,
    *,
    queries: int | None = None,
    within: str = "causal",
    isolate: bool = False,
    key_mask: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """M as float64 [batch, 1, queries, keys]. Its `.log()` is the additive mask that stock attention takes."""
    keys, device = spans.length, spans.device
    queries = keys if queries is None else queries
    i, j = torch.arange(keys - queries, keys, device=device), torch.arange(keys, device=device)
    image_j = spans.image_ids
    image_i = torch.nn.functional.pad(image_j, (queries - keys, 0), value=-1)
    sigma = torch.as_tensor(sigma, dtype=torch.float64, device=device).reshape(-1, 1, 1)
    weights = mask_weights(i[:, None], j, image_i[:, :, None], image_j[:, None], sigma, within, isolate, window)
    return (weights if key_mask is None else weights * key_mask[:, None])[:, None]


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None = None, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """`softmax(scale * Q K^T + log M) V` and its log-sum-exp, in the inputs' dtype."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    hidden = mask == 0  # Filled in apart, since log(0) would make sigma's gradient NaN.
    scores = (scores + mask.masked_fill(hidden, 1).log().to(scores.dtype)).masked_fill(hidden, -torch.inf)
    blind = hidden.all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ v, scores.logsumexp(-1)


def error_and_bound(actual: Tensor, plain: Tensor, exact: Tensor) -> tuple[float, float]:
    """A result's largest error, and what is allowed: twice plain PyTorch's in the inputs' dtype, plus rounding."""
    error, plain_error = ((x.double() - exact).abs().max().item() for x in (actual, plain))
    roundings = 4 if actual.dtype == torch.float32 else 1  # Only in float32 do the sums' own roundings show.
    return error, 2 * plain_error + roundings * torch.finfo(actual.dtype).eps * max(1, exact.abs().max().item())
