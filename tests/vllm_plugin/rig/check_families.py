"""Other model families, with tiny random weights."""

import pytest

from .engines import SOFA, assert_matches, engine, sampling
from .models import TOLERANCE, Prompt, Reference, ask, save_tiny_llava, save_tiny_qwen


@pytest.mark.parametrize(
    ("save", "image"),
    [(save_tiny_llava, "<image>"), (save_tiny_qwen, "<|vision_start|><|image_pad|><|vision_end|>")],
    ids=["LLaVA with a sliding window", "Qwen2.5-VL"],
)
def test_family(tmp_path, save, image):
    reference = Reference(save(tmp_path))
    prompts = [ask("ABC", between=""), ask("D"), ask("CA", "Once upon a time. " * 70), ask("AD", between="")]
    prompts = [Prompt(prompt.text.replace("<image>", image), prompt.photos) for prompt in prompts]
    with engine(reference.name, **SOFA) as llm:
        assert_matches(llm, reference, prompts)
        assert all(output.num_cached_tokens for output in assert_matches(llm, reference, prompts))
        (output,) = assert_matches(llm, reference, prompts[:1], sampling(prompt_logprobs=2))
    assert reference.error(prompts[0], output, sigma=0) > 100 * TOLERANCE
