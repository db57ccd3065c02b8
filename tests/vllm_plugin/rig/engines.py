"""Starting vLLM on the rig, and asking it for log-probabilities."""

import contextlib
import os
from unittest import mock

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.envs import disable_envs_cache
from vllm.v1.attention import selector

from .models import TOLERANCE

SOFA = {"scheduler_cls": "sofa_kernels.vllm.SoFA"}
RIG = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 2**26,
    "block_size": 16,
    "max_model_len": 1024,
    "max_num_batched_tokens": 384,
    "max_num_seqs": 32,
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
    "async_scheduling": False,
}


@contextlib.contextmanager
def engine(model, runner_version=1, **options):
    """Model runner 2 is vLLM's default on a GPU. It is slower here, as its kernels are interpreted."""
    with mock.patch.dict(os.environ, VLLM_USE_V2_MODEL_RUNNER=str(runner_version - 1)), contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        disable_envs_cache()
        selector._cached_get_attn_backend.cache_clear()
        llm = LLM(model, **RIG | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        assert scheduler_of(llm).use_v2_model_runner == (runner_version == 2)
        yield llm


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def sampling(tokens=3, sigma=None, **options):
    extra_args = None if sigma is None else {"sofa_sigma": sigma}
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=20, extra_args=extra_args, **options
    )


def generate(llm, prompts, params=None):
    return llm.generate([prompt.for_vllm() for prompt in prompts], params or sampling(), use_tqdm=False)


def assert_matches(llm, reference, prompts, params=None, **sofa):
    outputs = generate(llm, prompts, params)
    errors = [reference.error(prompt, output, **sofa) for prompt, output in zip(prompts, outputs, strict=True)]
    print(f"largest error {max(errors):.1e}")
    assert max(errors) < TOLERANCE, errors
    return outputs
