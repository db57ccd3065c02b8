"""`torch.ops.sofa_kernels.attention`: the op, its fake implementation and its gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from ..dispatch import needs_dispatcher
from . import backends, portable, values
from .problem import Problem

_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor sigma, Tensor? plan, Tensor? key_mask, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, float? scale, str within, bool isolate, bool causal, SymInt? window, float? softcap, "
    "bool return_lse"
)

_library = torch.library.Library("sofa_kernels", "FRAGMENT")
_library.define(
    f"attention({_PROBLEM}, str backend) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def attention(problem: Problem, backend: str) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp, which means nothing unless the problem asks for it."""
    if needs_dispatcher(*problem.tensors):
        return torch.ops.sofa_kernels.attention.default(*problem, backend)
    return _attend(problem, backend)


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = _attend(problem := Problem(*arguments[:-1]), arguments[-1])
    return out, lse if problem.return_lse else lse.new_empty(0)


def _attend(problem: Problem, backend: str) -> tuple[Tensor, Tensor]:
    problem.check()
    name, _ = backends.choose(problem, backend)
    problem = _screened(problem)
    if problem.q.numel() and problem.k.numel() and problem.rows:
        return backends.MODULES[name].attend(problem)
    out, lse = problem.new_outputs()
    return out.zero_(), lse.fill_(-math.inf)


def _screened(problem: Problem) -> Problem:
    if problem.q.is_cpu:
        values.raise_if_invalid(problem)
        return problem
    return values.with_safe_packing(problem)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments[:-1])
    problem.check()
    out, lse = problem.new_outputs()
    return out, lse if problem.return_lse else lse.new_empty(0)


# An op of its own, so that the compiler does not unroll the loop over blocks for one length.
@torch.library.custom_op(
    "sofa_kernels::attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor? grad_lse, bool of_sigma, {_PROBLEM}) -> Tensor[]",
)
def _gradients(grad_out: Tensor, grad_lse: Tensor | None, of_sigma: bool, *arguments: Any) -> list[Tensor]:
    return portable.gradients(_screened(Problem(*arguments)), grad_out, grad_lse, of_sigma)


@_gradients.register_fake
def _fake_gradients(grad_out: Tensor, grad_lse: Tensor | None, of_sigma: bool, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    problem = Problem(*inputs[:-1])
    ctx.save_for_backward(*problem.tensors)
    ctx.options = problem.options


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    problem = Problem(*ctx.saved_tensors, *ctx.options)
    grads = _gradients(grad_out, grad_lse if problem.return_lse else None, ctx.needs_input_grad[3], *problem)
    return *grads, *[None] * (len(problem) + 1 - len(grads))


_library.impl("attention", torch._disable_dynamo(_run), "CompositeExplicitAutograd")
torch.library.register_fake("sofa_kernels::attention", _fake, lib=_library)
torch.library.register_autograd("sofa_kernels::attention", _backward, setup_context=_save, lib=_library)
