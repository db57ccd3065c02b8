"""`enable_vdd`: visual debiasing decoding inside the stock `generate` loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from ..checks import PerRow, check_number, check_per_row, check_values
from ..decoding import vdd_logits
from .attachment import Handle
from .attention import PREFIX
from .families import family_of
from .finders import Prompt
from .inputs import cache_in, cached_length, padding_mask, sequence_in, setting, unseen_length
from .linear import share_weight_reads
from .parts import decoder_of, generator_of, unwrap
from .references import TEXT_REFERENCES, Reference
from .streams import Stream, merge_steps, open_stream, prefill, takes_lanes

# Loops that do not take one token a step from one forward pass, or that rewrite the prompt.
_OTHER_LOOPS = (
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "custom_generate"),
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "diversity_penalty", "token_healing"),
)
# What `generate` takes that is neither a generation setting nor a model input.
_LOOP_ARGUMENTS = {
    *("generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus"),
    *("streamer", "negative_prompt_ids", "negative_prompt_attention_mask", "tokenizer", "trust_remote_code"),
    *_OTHER_LOOPS,
}


def enable_vdd(
    model: Any,
    reference: str = "none",
    alpha: PerRow = 1.0,
    beta: PerRow = 0.1,
    processor: Any = None,
    vcd_step: int = 500,
    unk_token_id: int | None = None,
) -> "VddHandle":
    """Make `generate` contrast each step's logits with those of a reference that lacks the images.

    `reference` is "none", "unk", "both", "vcd", "noise", "zeros" or "ones"; a call may pass `reference_ids=` instead.
    `alpha` and `beta` are those of `vdd_logits`. The unk token comes from `processor`, or else from the tokenizer
    saved with the model.
    """
    model = unwrap(model)
    if not isinstance(generator_of(model), GenerationMixin):
        raise TypeError(f"VDD changes generate, which a {type(model).__name__} lacks; load the model with its head")
    return VddHandle(model, Reference.checked(model, reference, processor, vcd_step, unk_token_id), alpha, beta)


class VddHandle(Handle):
    """VDD on one model. Set `alpha` and `beta` between calls; `remove()` or leaving a `with` block restores it."""

    method = "vdd"

    def __init__(self, model: Any, reference: Reference, alpha: PerRow, beta: PerRow) -> None:
        self.alpha, self.beta, self._reference = alpha, beta, reference
        self._check_strengths()
        plain = model.config.get_text_config() is model.config
        self._shares_passes = takes_lanes(decoder_of(model).config) and (plain or family_of(model.config) is not None)
        super().__init__(model, needs_attention=self._shares_passes)
        if self._shares_passes:
            share_weight_reads(self._undo, generator_of(model), self._in_shared_step)

    def begin(self, call: dict[str, Any]) -> "Contrast | None":
        """Check a `generate` call and build its references. The call loses the arguments that are ours."""
        if call.get("custom_generate") is open_stream:
            return None
        for name in _OTHER_LOOPS:
            if setting(self.model, call, name):
                raise ValueError(f"VDD works with greedy search, sampling and beam search, not with {name}; unset it")
        if setting(self.model, call, "cache_implementation") == "paged":
            raise ValueError("VDD does not work with cache_implementation='paged'; unset it")
        settings = {*vars(self.model.generation_config), *vars(GenerationConfig()), *_LOOP_ARGUMENTS}
        inputs = {name: value for name, value in call.items() if name not in settings}
        if inputs.get("reference_ids") is None and inputs.get("input_ids") is not None:
            self._check_cached_prompt(inputs)
            inputs["attention_mask"] = padding_mask(self.model, call)
        references = self._reference.inputs(inputs)
        rows = len(references[0]["input_ids"])
        if (prompt := sequence_in(inputs)) is not None and len(prompt) != rows:
            raise ValueError(f"reference_ids must have one row for each of the {len(prompt)} prompts, got {rows}")
        self._check_strengths(rows)
        call.pop("reference_ids", None)
        if setting(self.model, call, "use_cache") is False:
            call["use_cache"] = True  # The result is the same, and the references need their caches.
        return Contrast(self.model, references, self.alpha, self.beta, self._shares_passes)

    def _in_shared_step(self) -> bool:
        _, contrast = self._attachment.current
        return contrast is not None and contrast.merged

    def _check_cached_prompt(self, inputs: dict[str, Any]) -> None:
        if unseen_length(inputs):
            raise ValueError(
                "VDD builds its reference from the whole conversation; pass all input_ids, or reference_ids="
            )
        cached = Prompt(inputs["input_ids"][:, : cached_length(inputs)].tolist(), inputs, self.model)
        if self._reference.kind not in TEXT_REFERENCES and any(cached.runs()):
            raise ValueError(
                f"reference={self._reference.kind!r} needs the pixels of the cached images; "
                "pass the whole conversation, with all its images, and no cache"
            )

    def _check_strengths(self, rows: int | None = None) -> None:
        for name, value, high in (("alpha", self.alpha, float("inf")), ("beta", self.beta, 1)):
            if isinstance(value, Tensor):
                check_per_row(name, value, rows or value.numel())
                check_values(name, value.cpu(), 0, high)
            else:
                check_number(name, value, 0, high)


class Contrast:
    """The reference streams of one `generate` call, stepped beside its main stream."""

    def __init__(self, model: Any, references: list[dict], alpha: PerRow, beta: PerRow, shares_passes: bool) -> None:
        self._model, self._references, self._strengths = model, references, [alpha, beta]
        self._decoder = decoder_of(model)
        self._shares_passes = shares_passes and self._decoder.config._attn_implementation.startswith(PREFIX)
        self._streams: list[Stream] = []
        self.merged = self._stepped = False
        self._room = 0
        self._fallback = Fallback()

    @property
    def started(self) -> bool:
        return bool(self._streams)

    def build_rules(self, stock: Callable, /, **arguments: Any) -> LogitsProcessorList:
        """`generate`'s logits processors, with the fallback around those that can ban tokens."""
        self._room = arguments["generation_config"].max_length - arguments["input_ids_seq_length"]
        last = self._fallback.after_rules
        rules = stock(**arguments | {"logits_processor": LogitsProcessorList([*arguments["logits_processor"], last])})
        return LogitsProcessorList(rules[1:] if rules[0] is last else [self._fallback.before_rules, *rules])

    def before_step(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Add the references' rows to a decode step, or step them separately where that cannot be done."""
        if not self._streams:
            return inputs
        self._stepped = True
        tokens = inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"]
        wants_more = inputs.get("output_attentions") or inputs.get("output_hidden_states")
        self.merged = self._shares_passes and not wants_more and "position_ids" in inputs
        if self.merged:
            return merge_steps(self._decoder, [inputs, *(stream.start_step(tokens) for stream in self._streams)])
        for stream in self._streams:
            stream.step(tokens)
        return inputs

    def after_step(self, stock: Callable, /, outputs: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Replace the step's logits with their contrast, before the loop reads them."""
        logits = outputs.logits[:, -1]
        if not self._streams:
            logits = logits.clone()  # The references' passes may replay a CUDA graph over it.
            self._start(len(logits), cache_in(state), logits.device)
        elif not self._stepped:
            raise ValueError(
                "VDD cannot step its references: prepare_inputs_for_generation was replaced after enable_vdd, "
                "as PEFT's prompt tuning does"
            )
        elif self.merged:
            logits, *shares = logits.chunk(1 + len(self._streams))
            for stream, share in zip(self._streams, shares, strict=True):
                stream.finish_step(outputs, share)
        self._stepped = False
        alpha, beta = self._strengths
        contrast = vdd_logits(logits, [stream.logits for stream in self._streams], alpha, beta)
        if (broken := contrast[:, 0].isnan()).any():
            raise ValueError(
                f"the logits of rows {broken.nonzero().flatten().tolist()} are not finite in {logits.dtype}; "
                "if that is float16, load the model in bfloat16 or float32"
            )
        self._fallback.logits = logits
        outputs.logits = contrast[:, None]
        return stock(outputs, state, *args, **kwargs)

    def reorder(self, stock: Callable, /, cache: Any, beams: Tensor) -> Any:
        for stream in self._streams:
            stock(stream.cache, beams)
        return stock(cache, beams)

    def finish_beams(self, stock: Callable, /, **arguments: Any) -> tuple[Tensor, ...]:
        """Where the cutoff leaves fewer answers than beams, repeat the best one.

        Beam search fills the spare places with empty answers or ones that go on past their end, at a sum of -1e9.
        """
        sequences, scores, indices, finished = stock(**arguments)
        real = finished & (scores * (indices >= 0).sum(2).float() ** arguments["length_penalty"] > -1e6)
        spare = (~real & real[:, :1])[..., None]
        return sequences[:, :1].where(spare, sequences), scores, indices[:, :1].where(spare, indices), finished

    def _start(self, rows: int, cache: Any, device: torch.device) -> None:
        copies = rows // len(self._references[0]["input_ids"])
        room = self._room if getattr(cache, "is_compileable", False) else None
        if self._shares_passes:
            self._shares_passes = takes_lanes(self._decoder.config, int(cache.get_seq_length()) + self._room)
        self._streams = [prefill(self._model, inputs, copies, room) for inputs in self._references]
        for index, value in enumerate(self._strengths):
            if isinstance(value, Tensor):
                self._strengths[index] = value.to(device).flatten().repeat_interleave(rows // value.numel())


class Fallback:
    """If rules such as min_new_tokens or a grammar ban every token that the cutoff kept, take the best they allow.

    A cut token goes through the rules as a very low but finite score, so that a ban on it still shows. Some rules ban
    with -1e9 in place of -inf. The token that is taken scores its plain log-probability, so a beam pays for it.
    """

    CUT, BANNED = -1e6, -1e8
    logits: Tensor
    _cut: Tensor

    def before_rules(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._cut = scores.isneginf()
        return scores.masked_fill(self._cut, self.CUT)

    def after_rules(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        allowed = scores > self.BANNED
        log_probs = self.logits.to(scores.device, torch.float32).log_softmax(1)
        log_prob, best = log_probs.masked_fill(~allowed, -torch.inf).max(1, keepdim=True)
        stranded = ~(allowed & ~self._cut).any(1, keepdim=True) & log_prob.isfinite()
        scores = scores.masked_fill(self._cut, -torch.inf)
        return scores.scatter(1, best, log_prob.where(stranded, scores.gather(1, best)))
