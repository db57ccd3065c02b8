"""Engines that differ from the shared ones, and those that must not start."""

import pytest
import torch
from vllm import EngineArgs
from vllm.compilation.counter import compilation_counter
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.sched.scheduler import Scheduler

from sofa_kernels.vllm.worker import SofaLayers

from . import cpu_kernels
from .engines import RIG, SOFA, assert_matches, engine, generate, sampling, scheduler_of
from .models import Reference, ask, save_tiny_llava

MIXED = [ask("AB"), ask(""), ask("C"), ask("CDA", "Once upon a time. " * 30)]


def test_installed_but_not_opted_in(tiny):
    with engine(tiny.name) as llm:
        assert type(scheduler_of(llm)) is Scheduler
        assert not llm.llm_engine.vllm_config.parallel_config.worker_extension_cls
        assert_matches(llm, tiny, MIXED, sigma=0)


def test_settings_priorities_and_no_prefix_cache(tiny):
    sofa = {"sigma": 0.75, "layers": [1, 2], "blend": "outputs", "backend": "portable"}
    options = {"enable_prefix_caching": False, "scheduling_policy": "priority", "long_prefill_token_threshold": 300}
    with engine(tiny.name, additional_config={"sofa": sofa}, **options, **SOFA) as llm:
        assert_matches(llm, tiny, MIXED, **sofa)
        assert "long_prefill_token_threshold (now 300)" in generate(llm, [ask("ABCD")])[0].outputs[0].stop_reason


def test_opted_in_but_not_loaded(tiny, monkeypatch):
    monkeypatch.setattr(EngineArgs, "create_engine_config", EngineArgs.create_engine_config.__wrapped__)
    with pytest.raises(RuntimeError, match="did not run the sofa_kernels plugin"), engine(tiny.name, **SOFA):
        pass


def test_float16_is_as_close_with_sofa_as_without(tiny):
    prompts = [prompt for prompt in MIXED if len(prompt.photos) > 1]

    def error(sigma):
        outputs = generate(llm, prompts, sampling(1, sigma, prompt_logprobs=5))
        return max(tiny.error(prompt, output, sigma=sigma) for prompt, output in zip(prompts, outputs, strict=True))

    with engine(tiny.name, dtype="float16", **SOFA) as llm:
        plain, sofa = error(0), error(0.5)
    print(f"float16 error {sofa:.1e}, and {plain:.1e} without SoFA")
    assert sofa < 2 * plain


def test_tensor_parallel(tiny):
    with engine(tiny.name, tensor_parallel_size=2, **SOFA) as llm:
        assert_matches(llm, tiny, MIXED)
        assert assert_matches(llm, tiny, MIXED[:1])[0].num_cached_tokens > 0


def test_pipeline_parallel(tmp_path):
    llava = Reference(save_tiny_llava(tmp_path))  # vLLM cannot split SmolVLM this way
    sofa = {"layers": [1, 2]}  # the last of one worker, and the first of the other
    with engine(llava.name, 2, pipeline_parallel_size=2, additional_config={"sofa": sofa}, **SOFA) as llm:
        assert_matches(llm, llava, MIXED, **sofa)


def test_vllms_own_triton_back_end(tiny, monkeypatch):
    """Its real metadata, cache writer and kernel, and our Triton kernel, all interpreted."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    monkeypatch.setattr(cpu_kernels, "PagedBackend", TritonAttentionBackend)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))  # it picks a tile size
    with engine(tiny.name, 2, additional_config={"sofa": {"backend": "triton"}}, **SOFA) as llm:
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        assert {layer.attn_backend for layer in layers} == {TritonAttentionBackend}
        assert_matches(llm, tiny, [ask("AB"), ask("")], sampling(2))


def test_a_cache_in_another_order_is_refused(tiny, monkeypatch):
    write = cpu_kernels.PagedAttention.do_kv_cache_update
    monkeypatch.setattr(
        cpu_kernels.PagedAttention,
        "do_kv_cache_update",
        lambda self, layer, k, v, *rest: write(self, layer, v, k, *rest),
    )
    with pytest.raises(ValueError, match="cannot read the cache of vLLM's CPU_ATTN"), engine(tiny.name, **SOFA):
        pass


def test_workers_refuse_graphs_that_hide_attention_and_quantized_caches(tiny):
    with engine(tiny.name, **SOFA) as llm:
        config, groups = llm.llm_engine.vllm_config, scheduler_of(llm).kv_cache_config.kv_cache_groups
        llm.llm_engine.add_request("0", ask("AB").for_vllm(), sampling())
        with pytest.raises(RuntimeError, match="without calling SoFA's attention layers"):
            SofaLayers(config, groups).execute(lambda step: "replayed from a graph", scheduler_of(llm).schedule())

        # The CPU platform overrides each of these settings, so they are made by hand.
        compilation = config.compilation_config
        layer = compilation.static_forward_context[groups[0].layer_names[0]]
        layer.kv_cache, layer.kv_cache_dtype = layer.kv_cache.to(torch.uint8), "fp8"
        with pytest.raises(ValueError, match="cache of type fp8: set kv_cache_dtype"):
            SofaLayers(config, groups)
        compilation.mode, compilation.cudagraph_mode = CompilationMode.VLLM_COMPILE, CUDAGraphMode.PIECEWISE
        with pytest.raises(ValueError, match="splitting_ops"):
            SofaLayers(config, groups)
        compilation.cudagraph_mode = CUDAGraphMode.FULL
        with pytest.raises(ValueError, match="cudagraph_mode FULL"):
            SofaLayers(config, groups)


def test_the_default_step_has_room_for_tiled_photos(tiny):
    def step_tokens(**options):
        args = EngineArgs(tiny.name, **RIG | {"max_num_batched_tokens": None} | options)
        return args.create_engine_config(UsageContext.OPENAI_API_SERVER).scheduler_config.max_num_batched_tokens

    assert (step_tokens(**SOFA), step_tokens(), step_tokens(max_num_batched_tokens=99, **SOFA)) == (8192, 2048, 99)


def test_a_compiled_model(tiny, monkeypatch):
    """As on a GPU, attention is an opaque op in a graph that was traced before any SoFA request came."""
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # skips a warm-up whose sampler the interpreter cannot run
    compilation = {"custom_ops": ["none"], "mode": CompilationMode.DYNAMO_TRACE_ONCE, "backend": "eager"}
    traced = compilation_counter.num_models_seen
    with engine(tiny.name, enforce_eager=False, compilation_config=compilation, **SOFA) as llm:
        assert compilation_counter.num_models_seen > traced
        assert_matches(llm, tiny, MIXED[1:2])
        assert_matches(llm, tiny, MIXED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative_config"),
        ({"kv_offloading_size": 1}, "kv_offloading_size"),
        ({"hf_overrides": {"is_mm_prefix_lm": True}}, "already masks"),
        ({"model_impl": "transformers"}, "transformers back end"),
        ({"worker_extension_cls": "builtins.object"}, "derive it from sofa_kernels.vllm.worker.SofaWorkerExtension"),
        ({"additional_config": {"sofa": {"layers": [9]}}}, "layers"),
        ({"additional_config": {"sofa": {}}, "scheduler_cls": None}, "SoFA is off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_exact_is_refused_before_loading(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        EngineArgs(tiny.name, **RIG | SOFA | options).create_engine_config()
