"""The parts of a transformers model that SoFA and VDD attach to."""

from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel


def unwrap(model: Any) -> Any:
    """The transformers model itself, out of a torch.compile, PEFT or data-parallel wrapper."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model must be a transformers model (for a pipeline, its .model), got {type(model).__name__}")


def decoder_of(model: Any) -> Any:
    """The stack of language-model layers."""
    inner = model.get_decoder()
    if inner is model or not isinstance(inner, PreTrainedModel):
        return model
    return decoder_of(inner)


def generator_of(model: Any) -> Any:
    """The module that runs the decoding loop. InstructBLIP's `generate` hands over to its language model's."""
    inner = getattr(model, "language_model", None)
    hands_over = getattr(type(model), "generate", None) is not GenerationMixin.generate
    return inner if hands_over and isinstance(inner, GenerationMixin) else model
