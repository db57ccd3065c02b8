"""Which decode steps run on the CPU attention kernel, and that they give what SDPA does."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import sofa_kernels as sk
from sofa_kernels import native
from sofa_kernels.hf import attention, enable_sofa, enable_vdd

from .oracle import assert_close, contrast, generate, step_logits, text_inputs
from .tiny import IMAGE, tiny_example, tiny_model

pytestmark = [
    pytest.mark.skipif(not native.has_wide_vectors(), reason="SDPA serves this CPU"),
    pytest.mark.usefixtures("no_grad"),
]
TEXT_ONLY = {"eos_token_id": None, "suppress_tokens": [IMAGE]}


@pytest.fixture
def lengths(monkeypatch):
    """The key counts of the one-token calls that reach the kernel."""
    seen = set()

    def spy(query, key, *args, **options):
        seen.update([key.shape[2]] if query.shape[2] == 1 else [])
        return sk.sofa_attention(query, key, *args, **options)

    monkeypatch.setattr(attention, "sofa_attention", spy)
    return seen


@pytest.mark.parametrize("rows", [(1021,), (1021, 700)], ids=["single", "padded"])
def test_float32_steps_move_to_the_kernel_as_the_cache_grows(lengths, level, rows):
    model, inputs = tiny_model("llava"), text_inputs([torch.randint(4, 100, (row,)).tolist() for row in rows])
    with enable_sofa(model):
        tokens, logits = generate(model, inputs, 5, **TEXT_ONLY)
    assert lengths == (set() if level == "generic" else {1024, 1025})
    assert_close(logits, step_logits("llava", inputs, tokens))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_padding_empty_slots_and_windows_stay_hidden(monkeypatch, lengths, family, cache):
    monkeypatch.setattr(attention, "_LONG_CACHE", 0)
    model, example = tiny_model(family), tiny_example(family)
    with enable_sofa(model):
        tokens, logits = generate(model, example.inputs, cache_implementation=cache, **TEXT_ONLY)
    assert lengths
    assert_close(logits, step_logits(family, example.inputs, tokens, example.image_ids, 0.5))


def test_each_stream_of_a_padded_vdd_step_keeps_its_own_mask(monkeypatch, lengths):
    monkeypatch.setattr(attention, "_LONG_CACHE", 0)
    model, inputs = tiny_model("llava"), tiny_example("llava").inputs
    with enable_vdd(model):
        tokens, logits = generate(model, inputs, **TEXT_ONLY)
    real = inputs["attention_mask"].bool() & (inputs["input_ids"] != IMAGE)
    reference = text_inputs([row[kept].tolist() for row, kept in zip(inputs["input_ids"], real, strict=True)])
    assert len(lengths) == 6
    assert_close(logits, contrast(step_logits("llava", inputs, tokens), [step_logits("llava", reference, tokens)]))


@pytest.mark.parametrize("extra", ["additive mask", "mask by head", "position bias"])
def test_what_the_kernel_cannot_express_stays_on_sdpa(lengths, extra):
    q, k, v = (torch.randn(1, 2, length, 16).bfloat16() for length in (1, 9, 9))
    bias = torch.randn(1, 2, 1, 9).bfloat16()
    mask = {"additive mask": bias[:, :1], "mask by head": bias > -0.5}.get(extra)
    options = {"position_bias": bias} if mask is None else {}
    ours = AttentionInterface()[attention.register(tiny_model("llava").get_decoder(), "sdpa", sofa=True)]
    outputs = [each(SimpleNamespace(), q, k, v, mask, **options)[0] for each in (ours, sdpa_attention_forward)]
    assert torch.equal(*outputs) and not lengths
