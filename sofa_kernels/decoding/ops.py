"""`torch.ops.sofa_kernels.vdd_logits` and `vdd_sample`: the ops, their fake implementations and gradients."""

from typing import Any

import torch
from torch import Tensor

from ..checks import check_device
from . import backends
from .arguments import UPPER_BOUNDS, checked_logits, checked_parameter, mean_reference

_CONTRAST = "Tensor logits, Tensor[] ref_logits, Tensor alpha, Tensor beta"
_SAMPLING = "Tensor temperature, Tensor top_k, Tensor top_p, Tensor uniform"

_library = torch.library.Library("sofa_kernels", "FRAGMENT")
_library.define(f'vdd_logits({_CONTRAST}, str backend="auto") -> Tensor', tags=torch.Tag.pt2_compliant_tag)
_library.define(f'vdd_sample({_CONTRAST}, {_SAMPLING}, str backend="auto") -> Tensor', tags=torch.Tag.pt2_compliant_tag)
contrast = torch.ops.sofa_kernels.vdd_logits.default
sample = torch.ops.sofa_kernels.vdd_sample.default


def _checked(logits: Tensor, ref_logits: list[Tensor], *parameters: Tensor) -> tuple[Any, ...]:
    logits, references = checked_logits(logits, ref_logits)
    return (
        logits,
        references,
        *[checked_parameter(*pair, logits) for pair in zip(UPPER_BOUNDS, parameters, strict=False)],
    )


def _checked_uniform(uniform: Tensor, logits: Tensor) -> Tensor:
    check_device("uniform", uniform, "logits", logits.device)
    if uniform.dtype != torch.float32 or uniform.shape != logits.shape[:1]:
        raise ValueError(
            f"uniform must be float32 with shape [{logits.shape[0]}], got {uniform.dtype} {list(uniform.shape)}"
        )
    return uniform.contiguous()


def _contrast(logits: Tensor, ref_logits: list[Tensor], alpha: Tensor, beta: Tensor, backend: str = "auto") -> Tensor:
    return backends.module(logits.device, backend).contrast(*_checked(logits, ref_logits, alpha, beta))


def _sample(
    logits: Tensor,
    ref_logits: list[Tensor],
    alpha: Tensor,
    beta: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    uniform: Tensor,
    backend: str = "auto",
) -> Tensor:
    arguments = _checked(logits, ref_logits, alpha, beta, temperature, top_k, top_p)
    return backends.module(logits.device, backend).sample(*arguments, _checked_uniform(uniform, logits))


def _fake_contrast(logits: Tensor, ref_logits: list[Tensor], *_: Any) -> Tensor:
    checked_logits(logits, ref_logits)
    return logits.new_empty(logits.shape, dtype=torch.float32)


def _fake_sample(logits: Tensor, ref_logits: list[Tensor], *_: Any) -> Tensor:
    checked_logits(logits, ref_logits)
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, references, alpha = inputs[:3]
    ctx.save_for_backward(output.isfinite(), logits, alpha, *references)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """The cutoff is a step, so only kept tokens pass a gradient, and beta gets none."""
    kept, logits, alpha, *references = ctx.saved_tensors
    strength, gap = alpha.to(grad).reshape(-1, 1), logits.float() - mean_reference(references)
    contrasted = kept & (logits.float() + strength * gap).isfinite()
    grad_gap = torch.where(contrasted, grad * strength, 0)
    grad_references = [(-grad_gap / len(references)).to(reference.dtype) for reference in references]
    grad_alpha = (torch.where(contrasted, grad, 0) * torch.where(contrasted, gap, 0)).sum(1).sum_to_size(alpha.shape)
    grads = (torch.where(kept, grad, 0) + grad_gap).to(logits.dtype), grad_references, grad_alpha.to(alpha), None, None
    return grads[: len(ctx.needs_input_grad)]


# After a graph break Dynamo would trace into these, and could free a tensor whose address the library holds.
_library.impl("vdd_logits", torch._disable_dynamo(_contrast), "CompositeExplicitAutograd")
_library.impl("vdd_sample", torch._disable_dynamo(_sample), "CompositeExplicitAutograd")
_library.impl("vdd_sample", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(contrast, _fake_contrast, lib=_library)
torch.library.register_fake(sample, _fake_sample, lib=_library)
torch.library.register_autograd(contrast, _backward, setup_context=_save, lib=_library)
