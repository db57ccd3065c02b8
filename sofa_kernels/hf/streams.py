"""A stream is one batch of prompts being continued token by token, with its own cache."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache
from transformers.masking_utils import create_masks_for_generate

from ..checks import check_integer
from .attention import Lane
from .inputs import CACHE, TOKEN_TYPES, cache_in, cached_length, left_padded, may_hold_images
from .parts import generator_of, unwrap

# Decoders whose layers keep nothing between steps but their own keys and values, and mask them the standard way.
LANE_DECODERS = {
    *("llama", "mistral", "ministral3", "gemma", "gemma2", "gemma3_text", "qwen2", "qwen3", "qwen3_moe"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"),
}


class Stream:
    """`logits` [batch, vocab] are for the next token. Positions and masks advance as they would in `generate`."""

    logits: Tensor

    def __init__(self, generator: Any, state: dict[str, Any], outputs: Any) -> None:
        self._generator, self._state = generator, state
        self.attentions: tuple[Tensor, ...] | None = None
        self._take(outputs)

    @property
    def cache(self) -> Any:
        return cache_in(self._state)

    @torch.no_grad()
    def step(self, tokens: Tensor, output_attentions: bool = False) -> Tensor:
        """Append text tokens, [batch] or [batch, count], and return the new logits.

        `output_attentions` fills `attentions`. It needs one token a row, and a model loaded with eager attention.
        """
        extra = {"output_attentions": True} if output_attentions else {}
        outputs = self._generator(**self.start_step(tokens) | extra, return_dict=True)
        self._take(outputs)
        self.attentions = outputs.get("attentions")
        return self.logits

    def fork(self, copies: int = 1) -> "Stream":
        """An independent stream that has each of these rows `copies` times."""
        check_integer("copies", copies, 1)
        forked = copy.copy(self)
        forked._state = self._state | {CACHE: copy.deepcopy(self.cache)}
        if copies > 1:
            forked.select(torch.arange(len(self.logits)).repeat_interleave(copies))
        return forked

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. A row may appear several times, or not at all."""
        self.cache.reorder_cache(rows)
        self.logits = self.logits[rows.to(self.logits.device)]
        for name in ("attention_mask", "position_ids", *TOKEN_TYPES):
            if (value := self._state.get(name)) is not None:
                self._state[name] = value.index_select(-2, rows.to(value.device))
        if (encoded := self._state.get("encoder_outputs")) is not None:
            hidden = encoded.last_hidden_state
            self._state["encoder_outputs"] = type(encoded)(last_hidden_state=hidden[rows.to(hidden.device)])

    # These go to the class, past the wrappers that enable_vdd puts on the instance.
    def start_step(self, tokens: Tensor) -> dict[str, Any]:
        if self._generator.training and not cached_length(self._state):
            raise ValueError("the model keeps no cache while it trains with gradient checkpointing; call model.eval()")
        tokens = tokens.reshape(len(self.logits), -1)
        if tokens.shape[1] > 1:
            self._make_room({}, tokens.shape[1] - 1)
        prepare = type(self._generator).prepare_inputs_for_generation
        return prepare(self._generator, tokens, next_sequence_length=tokens.shape[1], **self._state)

    def finish_step(self, outputs: Any, logits: Tensor) -> None:
        self._make_room(outputs, 1)
        self.logits = logits

    def _take(self, outputs: Any) -> None:
        # A forward that replays a CUDA graph overwrites its outputs the next time it runs, for whichever stream.
        self.finish_step(outputs, outputs.logits[:, -1].clone())

    def _make_room(self, outputs: Any, tokens: int) -> None:
        update = type(self._generator)._update_model_kwargs_for_generation
        self._state = update(self._generator, outputs, self._state, self._generator.config.is_encoder_decoder, tokens)


def prefill(model: Any, inputs: Mapping[str, Any], copies: int = 1, static_room: int | None = None) -> Stream:
    """Run the prompts, each `copies` times, under SoFA if it is on but without VDD.

    With `static_room` the cache is a static one, with room for that many more tokens.
    """
    model = unwrap(model)
    call = left_padded(inputs)
    if static_room is not None and not generator_of(model).config.is_encoder_decoder:
        length = call["input_ids"].shape[1] + static_room
        call[CACHE] = StaticCache(config=model.config.get_text_config(decoder=True), max_cache_len=length)
    entry = model if may_hold_images(call) else generator_of(model)
    # Qwen keeps the last prompt's position offsets on the model, for a later turn to use.
    kept = {name: value for name, value in vars(model.base_model).items() if name == "rope_deltas"}
    try:
        return entry.generate(**call, num_beams=copies, **_PREFILL_ONLY, custom_generate=open_stream)
    finally:
        vars(model.base_model).update(kept)


def open_stream(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **state: Any
) -> Stream:
    """Stands in for the decoding loop, so that `generate` prepares the prompt exactly as it does for itself."""
    return Stream(model, state, model._prefill(input_ids, generation_config, state))


def takes_lanes(config: Any, longest: int = 0) -> bool:
    """Whether streams of different lengths, up to `longest`, can share this decoder's forward pass."""
    # LongRoPE picks its frequencies by the longest row of the batch, and so does dynamic RoPE past the trained length.
    rope = str(getattr(config, "rope_parameters", None))
    by_longest = "longrope" in rope or ("dynamic" in rope and longest > config.max_position_embeddings)
    return config.model_type in LANE_DECODERS and not by_longest


def merge_steps(decoder: Any, steps: list[dict[str, Any]]) -> dict[str, Any]:
    """One forward call for the one-token steps of several streams. Each keeps its cache, in a lane."""
    tokens = steps[0]["input_ids"]
    rows = len(tokens)
    no_embeddings = tokens.new_empty((rows, 1, 0), dtype=decoder.dtype)
    lanes = []
    for step in steps:
        cache, mask = cache_in(step), step.get("attention_mask")
        if not isinstance(mask, dict):
            mask = create_masks_for_generate(decoder.config, no_embeddings, mask, cache, None)
        lanes.append(Lane(cache, mask))
    positions = torch.broadcast_tensors(tokens, *(step["position_ids"] for step in steps))[1:]
    return {
        "input_ids": tokens.repeat(len(steps), 1),
        "position_ids": torch.cat(positions, -2),
        # A 4D mask and no cache: the model builds no mask and stores nothing, and leaves both to the lanes.
        "attention_mask": tokens.new_ones((rows * len(steps), 1, 1, 1), dtype=torch.bool),
        "use_cache": False,
        "lanes": lanes,
    }


_PREFILL_ONLY = {
    "max_new_tokens": 1,
    "max_length": None,
    "min_new_tokens": None,
    "min_length": 0,
    "stop_strings": None,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": None,
}
