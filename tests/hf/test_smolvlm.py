"""The real SmolVLM-256M-Instruct on real photos. On a GPU the Triton kernel runs; elsewhere its interpreter does."""

import pytest
import torch

from sofa_kernels import hf

from .oracle import contrast, dense_sofa, extended, generate

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_grad")]


@pytest.fixture(scope="module")
def real(photos):
    model, processor = hf.load_model(dtype=torch.float32)
    model.set_attn_implementation({"text_config": "eager"})
    images = [hf.open_image(photos[name]) for name in ("chelsea", "coffee")]
    with hf.reuse_images(model):
        yield (
            model,
            processor,
            lambda prompt: hf.chat_inputs(model, processor, prompt, images, do_image_splitting=False),
        )


def two_images(model, inputs):
    placeholders = inputs["input_ids"] == model.config.image_token_id
    return torch.where(placeholders, (placeholders.cumsum(1) - 1) // 64, -1)


@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_logits_equal_stock_attention_with_a_dense_mask(real, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    model, _, ask = real
    inputs = ask("What do these photos show?")
    layers = [0, 14, 28] if backend == "triton" and model.device.type == "cpu" else None
    stock = model(**inputs).logits
    with dense_sofa(model, two_images(model, inputs), inputs["attention_mask"], 0.5, layers):
        expected = model(**inputs).logits
    with hf.enable_sofa(model, layers=layers, backend=backend):
        logits = model(**inputs).logits
    assert (expected - stock).abs().max() > 0.5
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


def test_vdd_with_sofa_equals_uncached_passes_and_sees_the_cat(real):
    model, processor, ask = real
    inputs = ask("Which animal is in the photos? Answer with one word.")
    with hf.enable_sofa(model), hf.enable_vdd(model):
        tokens, logits = generate(model, inputs, 2)
    assert "cat" in processor.decode(tokens[0]).lower()
    longer = extended(inputs, tokens[:, :-1])
    with dense_sofa(model, two_images(model, longer), longer["attention_mask"], 0.5):
        main = model(**longer).logits[:, -2:]
    text = "<|im_start|>User:Which animal is in the photos? Answer with one word.<end_of_utterance>\nAssistant:"
    prompt = processor.tokenizer(text, return_tensors="pt")["input_ids"].to(model.device)
    reference = model(input_ids=torch.cat([prompt, tokens[:, :-1]], 1)).logits[:, -2:]
    torch.testing.assert_close(logits, contrast(main, [reference]), atol=2e-3, rtol=0)


def test_calibrated_answer(real):
    model, processor, ask = real
    inputs = ask("Which animal is in the photos? Answer with one word.")
    result = hf.calibrate_labels(model, inputs, ["dog", "cat", "horse"], processor=processor)
    assert result.raw.argmax() == result.calibrated.argmax() == 1
    assert result.prior[0, 1] < result.raw[0, 1]
