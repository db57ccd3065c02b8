"""Starting vLLM on the rig, and asking it for log-probabilities."""

import contextlib
import gc

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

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
}


@contextlib.contextmanager
def engine(model, **options):
    llm = LLM(model, **RIG | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
        gc.collect()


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
