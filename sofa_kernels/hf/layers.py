"""Which decoder layers run SoFA."""

from collections.abc import Iterable
from typing import Any, Literal

from ..checks import check_integer

Layers = Iterable[int] | Literal["all"] | None


def sofa_layers(text_config: Any, layers: Layers = None) -> frozenset[int]:
    """Indices of the decoder layers that run SoFA: by default every second softmax-attention layer, from the first."""
    kinds = getattr(text_config, "layer_types", None) or ["full_attention"] * text_config.num_hidden_layers
    softmax = [index for index, kind in enumerate(kinds) if kind.endswith("attention") and kind != "linear_attention"]
    if layers is None:
        return frozenset(softmax[::2])
    if isinstance(layers, str) and layers == "all":
        return frozenset(softmax)
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TypeError(f"layers must be None, 'all' or a list of decoder layer indices, got {layers!r}")
    chosen = list(layers)
    for index in chosen:
        check_integer("each of layers", index, 0, len(kinds) - 1)
        if index not in softmax:
            raise ValueError(f"layers has {index}, a {kinds[index]} layer; the softmax-attention layers are {softmax}")
    return frozenset(chosen)
