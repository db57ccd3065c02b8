"""The public VDD calls."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import PerRow
from ..dispatch import needs_dispatcher
from . import backends, ops
from .arguments import as_rows, checked_logits, checked_parameter


def vdd_logits(
    logits: Tensor,
    ref_logits: Tensor | Sequence[Tensor],
    alpha: PerRow = 1.0,
    beta: PerRow = 0.1,
    backend: str = "auto",
) -> Tensor:
    """Contrast logits with those of the same prompt without its images.

    A token whose logit `l` reaches `max(l) + log(beta)` gets `(1 + alpha) * l - alpha * r`, where `r` is the mean of
    the references; where `r` is not finite it keeps `l`. Any other token gets -inf. A row with a NaN, a +inf or no
    finite logit becomes NaN.

    Args:
        logits: [batch, vocab], of any floating-point type.
        ref_logits: a tensor of the same shape, or a list of them.
        alpha: the strength of the contrast, 0 or more. A number, or a tensor with one value a row.
        beta: the cutoff, from 0 (keep all) to 1 (keep the best). A number, or a tensor with one value a row.
        backend: "auto", "native", "triton" or "portable".

    Returns:
        [batch, vocab] in float32.
    """
    logits, references = checked_logits(logits, ref_logits)
    alpha, beta = checked_parameter("alpha", alpha, logits), checked_parameter("beta", beta, logits)
    if needs_dispatcher(logits, *references, alpha, beta):
        return ops.contrast(logits, references, as_rows(alpha, logits), as_rows(beta, logits), backend)
    return backends.module(logits.device, backend).contrast(logits, references, alpha, beta)


def vdd_sample(
    logits: Tensor,
    ref_logits: Tensor | Sequence[Tensor],
    alpha: PerRow = 1.0,
    beta: PerRow = 0.1,
    temperature: PerRow = 1.0,
    top_k: int | Tensor = 0,
    top_p: PerRow = 1.0,
    generator: torch.Generator | None = None,
    backend: str = "auto",
) -> Tensor:
    """Draw one token a row from `vdd_logits`, after temperature, top-k and top-p as transformers defines them.

    Args:
        logits, ref_logits, alpha, beta, backend: as for `vdd_logits`.
        temperature: 0 or more. 0 takes the best token, and the lowest index on a tie.
        top_k: keep this many of the best tokens, and any that tie with the last. 0 keeps all.
        top_p: then keep the fewest best tokens whose probability reaches this, lowest indices first on a tie.
        generator: where the one uniform number a row comes from.

    Returns:
        [batch] in int64, with -1 for a row that `vdd_logits` makes NaN.
    """
    logits, references = checked_logits(logits, ref_logits)
    parameters = (
        checked_parameter("alpha", alpha, logits),
        checked_parameter("beta", beta, logits),
        checked_parameter("temperature", temperature, logits),
        checked_parameter("top_k", top_k, logits),
        checked_parameter("top_p", top_p, logits),
    )
    device = logits.device
    if generator is None:  # torch.compile cannot trace the overload that takes one.
        uniform = torch.rand(logits.shape[0], dtype=torch.float32, device=device)
    else:
        uniform = torch.rand(logits.shape[0], dtype=torch.float32, device=device, generator=generator)
    if needs_dispatcher(logits, *references, *parameters):
        return ops.sample(logits, references, *[as_rows(x, logits) for x in parameters], uniform, backend)
    return backends.module(device, backend).sample(logits, references, *parameters, uniform)
