"""When a public call may skip torch's dispatcher, which costs more than a small kernel does."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def needs_dispatcher(*arguments: Tensor | float | None) -> bool:
    """Whether a tracer, a transform or autograd must see the call. If not, the op would only add its overhead."""
    if forward_ad._current_level >= 0:
        _refuse_tangents(arguments)
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    # After giving up on one frame, Dynamo still traces those that it calls, and must not reach raw pointers.
    if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
        return True
    for value in arguments:
        kind = type(value)
        if kind is Tensor:
            if value.requires_grad or value.is_meta:  # type: ignore[union-attr]
                return True
        elif value is not None and kind is not float and kind is not int:
            return True
    return torch._C._are_functorch_transforms_active()


def _refuse_tangents(arguments: tuple[Tensor | float | None, ...]) -> None:
    """A custom op drops them without a word."""
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments):
        raise NotImplementedError("sofa_kernels has no forward-mode derivatives; use reverse mode")
