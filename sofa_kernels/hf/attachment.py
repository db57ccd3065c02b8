"""Everything that is changed on a model while SoFA or VDD is on, and how it is put back.

The two methods share one set of changes, so they can be enabled and removed in any order.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar, NoReturn, Self

from transformers import GenerationMixin

from . import attention
from .inputs import by_name, has_pixels, sequence_in, setting
from .parts import decoder_of, generator_of, unwrap

_LOCK = threading.RLock()
# By id of a decoder config, which models can share: its stock attention, and the handles that need ours.
_SWITCHED: dict[int, tuple[str, list["Handle"]]] = {}


def is_enabled(model: Any) -> bool:
    """Whether SoFA or VDD is on for this model."""
    return "_sofa_kernels" in vars(unwrap(model))


def patch(undo: ExitStack, owner: Any, name: str, replacement: Callable) -> None:
    """Shadow a method on one object. `replacement` gets the former method first, and keeps its signature."""
    former, shadowed = getattr(owner, name, None), name in vars(owner)
    wrapper = functools.partial(replacement, former)
    setattr(owner, name, wrapper if former is None else functools.update_wrapper(wrapper, former))

    @undo.callback
    def restore() -> None:
        if vars(owner).get(name) is not wrapper:
            return  # Someone, such as accelerate, has wrapped it since. Theirs stays, and ours passes calls through.
        if shadowed:
            setattr(owner, name, former)
        else:
            delattr(owner, name)


class Handle:
    """One method, switched on for one model."""

    method: ClassVar[str]

    def __init__(self, model: Any, needs_attention: bool = True) -> None:
        self.model = model
        self._undo = ExitStack()
        with _LOCK:
            attachment = vars(model).get("_sofa_kernels") or Attachment(model)
            if self.method in attachment.handles:
                raise ValueError(f"enable_{self.method} is already on for this model; remove() its handle first")
            attachment.handles[self.method] = self
            self._attachment = attachment
            self._undo.callback(attachment.release, self.method)
            if needs_attention:
                self._switch_attention(on=True)
                self._undo.callback(self._switch_attention, on=False)

    def remove(self) -> None:
        """Restore the model. Calling it again does nothing."""
        with _LOCK:
            self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"a model cannot be copied or pickled under enable_{self.method}; remove() its handle first")

    def _switch_attention(self, on: bool) -> None:
        decoder = decoder_of(self.model)
        config = decoder.config
        stock, users = _SWITCHED.pop(id(config), (config._attn_implementation, []))
        if not str(config._attn_implementation).startswith(attention.PREFIX):
            stock = config._attn_implementation
        users = [*users, self] if on else [user for user in users if user is not self]
        name = stock
        if users:
            _SWITCHED[id(config)] = stock, users
            name = attention.register(decoder, stock, sofa=any(user.method == "sofa" for user in users))
        config._attn_implementation_internal = name


class Attachment:
    """Wraps `generate` and the steps of its loop. Each thread's call has its own plan and reference streams."""

    def __init__(self, model: Any) -> None:
        self.handles: dict[str, Any] = {}
        self._model, self._current, self._undo = model, threading.local(), ExitStack()
        model._sofa_kernels = self
        self._undo.callback(delattr, model, "_sofa_kernels")
        generator = generator_of(model)
        if isinstance(generator, GenerationMixin):
            patch(self._undo, model, "generate", self._generate)
            patch(self._undo, generator, "prepare_inputs_for_generation", self._prepare)
            for name, step in _VDD_STEPS.items():
                patch(self._undo, generator, name, functools.partial(self._vdd_step, step))

    @property
    def current(self) -> tuple[Any, Any]:
        """The SoFA plan and the VDD contrast of this thread's `generate` call, or None for each."""
        return getattr(self._current, "call", None) or (None, None)

    def release(self, method: str) -> None:
        del self.handles[method]
        if not self.handles:
            self._undo.close()

    def _generate(self, stock: Callable, /, *args: Any, **kwargs: Any) -> Any:
        call = by_name(stock, args, kwargs)
        if self._model.main_input_name == "input_ids" and call.get("inputs") is not None and "input_ids" not in call:
            call["input_ids"] = call.pop("inputs")
        _refuse_stock_faults(self._model, call)
        sofa, vdd = self.handles.get("sofa"), self.handles.get("vdd")
        contrast = vdd and vdd.begin(call)
        plan = sofa and sofa.plan_generation(call)
        call.pop("image_spans", None)
        outer = getattr(self._current, "call", None)
        self._current.call = plan, contrast
        try:
            output = stock(**call)
        finally:
            self._current.call = outer
        if contrast is not None and not contrast.started:
            raise ValueError(
                f"VDD did not run: this {type(self._model).__name__}'s generate has a loop of its own. "
                "If it hands over to a language model, enable VDD on that and pass reference_ids="
            )
        return output

    def _prepare(self, stock: Callable, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = stock(*args, **kwargs)
        plan, contrast = self.current
        if plan is not None and sequence_in(inputs).shape[1] > 1:
            inputs["sofa_plan"] = plan
        return inputs if contrast is None else contrast.before_step(inputs)

    def _vdd_step(self, step: str, stock: Callable | None, /, *args: Any, **kwargs: Any) -> Any:
        outside = getattr(self._current, "call", None) is None
        if outside and "vdd" in self.handles and generator_of(self._model) is self._model:
            raise ValueError("VDD would not run in this call; use model.generate, and look it up after enable_vdd")
        _, contrast = self.current
        stock = stock or _reorder_cache
        return stock(*args, **kwargs) if contrast is None else getattr(contrast, step)(stock, *args, **kwargs)


_VDD_STEPS = {
    "_get_logits_processor": "build_rules",
    "_update_model_kwargs_for_generation": "after_step",
    "_reorder_cache": "reorder",
    "_update_finished_beams": "finish_beams",
}


def _reorder_cache(cache: Any, beams: Any) -> Any:
    """What beam search does for a model with no `_reorder_cache` of its own."""
    cache.reorder_cache(beams)
    return cache


def _refuse_stock_faults(model: Any, call: dict[str, Any]) -> None:
    """Versions of `generate` that do not encode images first lose or misplace them in two cases, with no error."""
    if not has_pixels(call) or "mm_encoder_outputs" in inspect.signature(model.forward).parameters:
        return
    if generator_of(model) is not model or (prompt := sequence_in(call)) is None:
        return
    if setting(model, call, "prefill_chunk_size"):
        raise ValueError("this version of transformers drops the images under prefill_chunk_size; upgrade, or unset it")
    copies = max(setting(model, call, name) or 1 for name in ("num_beams", "num_return_sequences"))
    by_row = type(model)._expand_inputs_for_generation is GenerationMixin._expand_inputs_for_generation
    if copies > 1 and by_row and len(call.get("pixel_values", prompt)) not in (1, len(prompt)):
        raise ValueError(
            "this version of transformers mixes up a prompt's images under num_beams or num_return_sequences; "
            "upgrade it, or set both to 1"
        )
