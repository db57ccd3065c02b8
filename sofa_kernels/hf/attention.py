"""The attention function that the decoder calls while SoFA or VDD is on. The vision tower keeps its own."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from .. import native
from ..attention import sofa_attention
from .inputs import refuse_packing
from .masks import Visibility, lean_mask
from .plans import Plan

PREFIX = "sofa_kernels_"
_LONG_CACHE = 1024  # In float32, SDPA's lower cost a call wins below this many keys.
Output = tuple[Tensor, Tensor | None]


@dataclass
class Lane:
    """One stream's share of a decode step that several streams take together: its own cache, and its mask."""

    cache: Any
    mask: Tensor | dict[str, Tensor | None] | None


def register(decoder: Any, stock: str, sofa: bool) -> str:
    """Register our functions over the stock ones that suit this decoder, and return their name.

    Under SoFA, and in place of flash or flex attention, prompts run on our kernels with no dense mask.
    """
    softcap = getattr(decoder.config, "attn_logit_softcapping", None)
    eager = stock == "eager" or (stock != "sdpa" and (softcap is not None or not decoder._supports_sdpa))
    lean = sofa or stock not in ("eager", "sdpa")
    # Compiled graphs are guarded on this name, and transformers acts on words such as "flash" in it.
    name = f"{PREFIX}{'sofa' if sofa else 'lean' if lean else 'vdd'}_{'eager' if eager else 'sdpa'}"
    mask = eager_mask if eager else sdpa_mask
    AttentionInterface.register(name, _OVER_EAGER if eager else _OVER_FASTEST if lean else _OVER_SDPA)
    AttentionMaskInterface.register(name, functools.partial(lean_mask, mask) if lean else mask)
    return name


def _attend(
    stock: Callable[..., Output],
    in_lanes: Callable[..., Output],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    sofa_plan: Plan | None = None,
    lanes: list[Lane] | None = None,
    **options: Any,
) -> Output:
    if lanes is not None:
        return _attend_by_lane(in_lanes, module, query, key, value, lanes, options), None
    if sofa_plan is not None:
        sofa_plan.delivered = True
    if isinstance(attention_mask, Visibility):
        if stock is not _eager:
            options.pop("softcap", None)  # A model on SDPA runs uncapped, and its prompts must match its steps.
        return _attend_lean(module, query, key, value, attention_mask, sofa_plan, options), None
    if sofa_plan is not None and sofa_plan.active:
        raise ValueError(
            "SoFA cannot be combined with a 4D attention_mask or a mask rule other than causal, padding and sliding "
            "window; pass the 2D padding mask instead"
        )
    return stock(module, query, key, value, attention_mask, **options)


def _attend_lean(
    module: Any, query: Tensor, key: Tensor, value: Tensor, seen: Visibility, plan: Plan | None, options: dict[str, Any]
) -> Tensor:
    for name in ("dropout", "output_attentions", "s_aux", "position_bias", "cu_seq_lens_q"):
        if isinstance(options.get(name), Tensor) or options.get(name):
            raise ValueError(f"the fused attention does not support {_UNSUPPORTED[name]}")
    if plan is None and seen.key_mask is None and module.layer_idx == 0:
        refuse_packing(options.get("position_ids"))
    device = query.device
    # A static cache hands over its empty slots too.
    key, value = key[:, :, : seen.end - seen.start], value[:, :, : seen.end - seen.start]
    spans = seen.blocks
    rule: dict[str, Any] = {"sigma": 0.0, "within": "causal" if spans is None else "full"}
    if plan is not None and spans is not None and seen.end > query.shape[2]:
        # After a cached prefix, transformers can place Gemma 3's image blocks as if there were none.
        spans = seen.images(plan.image_ids)
    if plan is not None and module.layer_idx in plan.settings.layers:
        rule["backend"] = plan.settings.backend
        if plan.active:
            spans = seen.images(plan.image_ids)
            rule |= plan.settings.rule(seen.batch, device, rule["within"])
    output = sofa_attention(
        query,
        key,
        value,
        spans,
        scale=options.get("scaling"),
        key_mask=None if seen.key_mask is None else seen.key_mask.to(device),
        window=seen.window,
        softcap=options.get("softcap"),
        **rule,
    )
    return output.transpose(1, 2).contiguous()


def _attend_by_lane(
    stock: Callable[..., Output],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lanes: list[Lane],
    options: dict[str, Any],
) -> Tensor:
    """The streams share every matrix product; only here do they part, each to a cache of its own length."""
    outputs = []
    for lane, q, k, v in zip(lanes, *(tensor.chunk(len(lanes)) for tensor in (query, key, value)), strict=True):
        mask = lane.mask[module.config.layer_types[module.layer_idx]] if isinstance(lane.mask, dict) else lane.mask
        k, v = lane.cache.update(k, v, module.layer_idx)
        outputs.append(stock(module, q, k, v, None if mask is None else mask.to(q.device), **options)[0])
    return torch.cat(outputs)


def _eager(module: Any, *args: Any, **options: Any) -> Output:
    """Each model file has an eager attention of its own."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


def _fastest(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Output:
    """SDPA, but for the decode steps on a CPU where our kernel is the quicker."""
    plain = options.get("position_bias") is None and not options.get("dropout")
    if not (plain and _kernel_is_quicker(query, key) and _hides_only_keys(mask, key)):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    key_mask = None if mask is None else mask[:, 0, 0]
    output = sofa_attention(query, key, value, None, scale=options.get("scaling"), key_mask=key_mask)
    return output.transpose(1, 2).contiguous(), None


def _kernel_is_quicker(query: Tensor, key: Tensor) -> bool:
    if torch.compiler.is_compiling() or not query.is_cpu or query.shape[2] != 1 or not native.has_wide_vectors():
        return False
    return query.element_size() == 2 or (query.dtype == torch.float32 and key.shape[2] >= _LONG_CACHE)


def _hides_only_keys(mask: Tensor | None, key: Tensor) -> bool:
    return mask is None or (mask.dtype == torch.bool and mask.shape[1:] == (1, 1, key.shape[2]))


_OVER_EAGER = functools.partial(_attend, _eager, _eager)
_OVER_SDPA = functools.partial(_attend, sdpa_attention_forward, _fastest)
_OVER_FASTEST = functools.partial(_attend, _fastest, _fastest)
_UNSUPPORTED = {
    "dropout": "attention dropout; call model.eval()",
    "output_attentions": "output_attentions=True over a prompt, because it never forms the weights",
    "s_aux": "this model's attention sinks",
    "position_bias": "this model's position bias",
    "cu_seq_lens_q": "packed sequences inside a model; pad the batch instead",
}
