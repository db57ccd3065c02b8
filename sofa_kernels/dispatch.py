"""When a public call may skip torch's dispatcher, which costs more than a small kernel does."""

import torch
from torch import Tensor


def needs_dispatcher(*arguments: Tensor | float | None) -> bool:
    """Whether a tracer, a transform or autograd must see the call. If not, the op would only add its overhead."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for value in arguments:
        kind = type(value)
        if kind is Tensor:
            if value.requires_grad or value.is_meta:  # type: ignore[union-attr]
                return True
        elif value is not None and kind is not float and kind is not int:
            return True
    return torch._C._are_functorch_transforms_active()
