"""Runs SoFA inside vLLM's workers, beside whichever attention back end and model runner vLLM chose."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationConfig, CompilationMode, CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from ..hf.layers import sofa_layers
from .images import Images
from .paged import Chunk, ChunkAttention, read_cache
from .settings import Settings

logger = init_logger("vllm.sofa_kernels")

_ATTENTION_OP = "vllm::unified_attention_with_output"


class SofaWorkerExtension:
    """vLLM mixes this into its worker class."""

    def init_worker_extension(self: Any) -> None:
        warm_up, execute_model = self.compile_or_warm_up_model, self.execute_model

        def attach_and_warm_up() -> Any:  # by now the model is loaded and its cache exists
            layers = SofaLayers(self.vllm_config, self.model_runner.kv_cache_config.kv_cache_groups)
            self.execute_model = functools.partial(layers.execute, execute_model)
            return warm_up()

        self.compile_or_warm_up_model = attach_and_warm_up


class SofaLayers:
    """This worker's SoFA layers. They are hooked only for the length of a step that has a SoFA chunk."""

    def __init__(self, config: VllmConfig, cache_groups: list[Any]) -> None:
        _check_graph_mode(config.compilation_config)
        self._settings = Settings.from_config(config.additional_config)
        chosen = sofa_layers(config.model_config.hf_text_config, self._settings.layers)
        modules = config.compilation_config.static_forward_context
        self._groups = {
            modules[name]: (index, group.kv_cache_spec.block_size)
            for index, group in enumerate(cache_groups)
            for name in group.layer_names
            if extract_layer_index(name) in chosen
        }
        for layer in self._groups:
            self._probe(layer)
        logger.info_once("SoFA is on, with sigma %s in layers %s", self._settings.sigma, str(sorted(chosen)))

    def execute(self, execute_model: Callable[[Any], Any], step: Any) -> Any:
        chunks: list[Chunk] | None = getattr(step, "sofa_chunks", None)
        if not chunks:
            return execute_model(step)

        # Where the step is nothing but such chunks, and mostly images, vLLM's causal pass would only be overwritten.
        image_rows = sum(chunk.images.end - max(chunk.images.start, chunk.start) for chunk in chunks)
        whole = len(chunks) == len(step.num_scheduled_tokens) and 2 * image_rows >= step.total_num_scheduled_tokens
        plans: dict[tuple[int, int | None], list[ChunkAttention]] = {}
        pending = set(self._groups)

        def forward(
            layer: Attention, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, *args: Any, **kwargs: Any
        ) -> Tensor:
            if not whole:
                type(layer.impl).forward(layer.impl, layer, query, key, value, cache, *args, **kwargs)
            (group, block_size), window = self._groups[layer], layer.sliding_window
            if (group, window) not in plans:
                slots = get_forward_context().slot_mapping[layer.layer_name]
                plans[group, window] = [ChunkAttention(c, group, block_size, window, slots, whole) for c in chunks]
            for attend in plans[group, window]:
                attend(query, cache, kwargs["output"], **self._options(layer))
            pending.discard(layer)
            return kwargs["output"]

        for layer in self._groups:
            layer.impl.forward = forward
        try:
            result = execute_model(step)
        finally:
            for layer in self._groups:
                del layer.impl.forward
        if pending:
            raise RuntimeError("vLLM ran a prefill without calling SoFA's attention layers. Set enforce_eager=True.")
        return result

    def _options(self, layer: Attention) -> dict[str, Any]:
        impl = layer.impl.get_impl_variants()[0]
        return {
            "scale": impl.scale,
            "softcap": impl.logits_soft_cap or None,
            "blend": self._settings.blend,
            "backend": self._settings.backend,
        }

    @torch.inference_mode()
    def _probe(self, layer: Attention) -> None:
        """Raise unless SoFA can read back what this layer's back end writes, and run on it."""
        impl = layer.impl.get_impl_variants()[0]
        if type(layer) is not Attention or layer.has_sink or getattr(impl, "alibi_slopes", None) is not None:
            raise ValueError(f"SoFA cannot run in {layer.layer_name}, which is not plain softmax attention")
        if layer.kv_cache.dtype != layer.dtype:
            dtype = str(layer.dtype).removeprefix("torch.")
            raise ValueError(f"SoFA cannot read a cache of type {layer.kv_cache_dtype}: set kv_cache_dtype to {dtype}")
        unreadable = ValueError(
            f"SoFA cannot read the cache of vLLM's {layer.attn_backend.get_name()} attention back end: "
            "set attention_backend to FLASH_ATTN, FLASHINFER or TRITON_ATTN"
        )
        cache = torch.zeros_like(layer.kv_cache[:2])
        expected = cache.ndim == 4 and cache.shape[1::2] == (layer.num_kv_heads, 2 * layer.head_size)
        if not expected or layer.attn_backend.forward_includes_kv_cache_update:
            raise unreadable

        length = 2 * cache.shape[2]
        slots = torch.arange(length, device=cache.device)
        noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        key, value = noise(2, length, layer.num_kv_heads, layer.head_size).to(cache)
        layer.impl.do_kv_cache_update(layer, key, value, cache, slots)
        if not all(map(torch.equal, read_cache(cache, slots), (key, value))):
            raise unreadable

        # A small call finds bad settings and compiles the kernel now, not in the first request.
        query = noise(length, layer.num_heads, layer.head_size).to(cache)
        chunk = Chunk(Images(0.5, ((0, 1, 0), (1, length, 1)), 0, 1, length), 0, length, ([0, 1],))
        attend = ChunkAttention(chunk, 0, cache.shape[2], layer.sliding_window, slots, whole=True)
        attend(query, cache, torch.empty_like(query), **self._options(layer))


def _check_graph_mode(compilation: CompilationConfig) -> None:
    """Prefill attention must be called from Python, not replayed from a CUDA graph."""
    mode = compilation.cudagraph_mode
    if mode.mixed_mode() == CUDAGraphMode.FULL:
        raise ValueError(
            f"SoFA cannot run with cudagraph_mode {mode}, which replays prefill attention from a graph: "
            "use FULL_AND_PIECEWISE (the default), PIECEWISE or FULL_DECODE_ONLY"
        )
    compiled = compilation.mode == CompilationMode.VLLM_COMPILE
    if compiled and mode.mixed_mode() == CUDAGraphMode.PIECEWISE and _ATTENTION_OP not in compilation.splitting_ops:
        raise ValueError(f"SoFA needs attention outside the CUDA graphs: add {_ATTENTION_OP} to splitting_ops")
