"""Turns SoFA on in an engine's config, or says why this engine cannot be exact."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.import_utils import resolve_obj_by_qualname

from ..hf.layers import sofa_layers
from .settings import Settings

# Named, not imported: the front end has no use for vLLM's layers, and must not start CUDA before it forks.
_SCHEDULER = "sofa_kernels.vllm.scheduler.SofaScheduler"
_ASYNC_SCHEDULER = "sofa_kernels.vllm.scheduler.AsyncSofaScheduler"
_WORKER_EXTENSION = "sofa_kernels.vllm.worker.SofaWorkerExtension"

_DEFAULT_STEP_TOKENS = 8192


@contextlib.contextmanager
def room_for_images(args: EngineArgs) -> Iterator[None]:
    """Raise the default of max_num_batched_tokens, which on most GPUs is too small for two tiled photos."""

    def get_batch_defaults(world_size: int) -> Any:
        tokens, requests = type(args).get_batch_defaults(world_size)
        return {usage: max(tokens.get(usage, 0), _DEFAULT_STEP_TOKENS) for usage in [None, *UsageContext]}, requests

    args.get_batch_defaults = get_batch_defaults
    try:
        yield
    finally:
        del args.get_batch_defaults


def configure(config: VllmConfig) -> VllmConfig:
    if obstacles := list(_obstacles(config)):
        raise ValueError("SoFA cannot run exactly with " + "; nor with ".join(obstacles))
    # Bad settings fail here, before the weights load.
    sofa_layers(config.model_config.hf_text_config, Settings.from_config(config.additional_config).layers)
    scheduler, parallel = config.scheduler_config, config.parallel_config
    scheduler.scheduler_cls = _ASYNC_SCHEDULER if scheduler.async_scheduling else _SCHEDULER
    parallel.worker_extension_cls = parallel.worker_extension_cls or _WORKER_EXTENSION
    return config


def _obstacles(config: VllmConfig) -> Iterator[str]:
    model, parallel = config.model_config, config.parallel_config
    name = f"{model.model} ({model.hf_config.model_type})"
    if not model.is_multimodal_model or model.is_encoder_decoder:
        yield f"{name}, which has no image tokens in its self-attention"
    elif model.is_mm_prefix_lm:
        yield f"{name}, whose images vLLM already masks in its own way"
    elif model.is_hybrid or model.use_mla:
        yield f"{name}, which has linear-attention or latent-attention layers"
    elif model.using_transformers_backend():
        yield "vLLM's transformers back end (set model_impl to vllm)"
    if model.runner_type != "generate":
        yield f"the {model.runner_type} runner (set runner to generate)"

    for setting, is_set in {
        "speculative_config": config.speculative_config is not None,
        "kv_transfer_config or kv_offloading_size": config.kv_transfer_config is not None,
        "ec_transfer_config": config.ec_transfer_config is not None,
        "ec_manager_config": config.ec_manager_config.encoder_cache_manager_cls is not None,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "decode_context_parallel_size": parallel.decode_context_parallel_size > 1,
        "prefill_context_parallel_size": parallel.prefill_context_parallel_size > 1,
        "enable_dbo or ubatch_size": parallel.use_ubatching,
        "pass_config.fuse_attn_quant": config.compilation_config.pass_config.fuse_attn_quant,
    }.items():
        if is_set:
            yield f"{setting} (leave it unset)"

    extension = parallel.worker_extension_cls
    if extension and not issubclass(resolve_obj_by_qualname(extension), resolve_obj_by_qualname(_WORKER_EXTENSION)):
        yield f"worker_extension_cls={extension} (derive it from {_WORKER_EXTENSION})"
