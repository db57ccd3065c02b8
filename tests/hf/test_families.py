"""Every family against the oracle: finding images, SoFA, references and VDD."""

import pytest
import torch

from sofa_kernels.hf import enable_sofa, enable_vdd, find_spans, reference_inputs

from .oracle import assert_close, contrast, dense_sofa, generate, step_logits, text_inputs
from .tiny import CONFIGS, SOFA_FAMILIES, UNK, VDD_ONLY, tiny_example, tiny_model

VIDEO_FAMILIES = ["llava_onevision", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
LAYOUTS = [(family, False) for family in SOFA_FAMILIES] + [(family, True) for family in VIDEO_FAMILIES]


def example_of(family, video=False):
    return tiny_example(family, (1, 1) if family in VDD_ONLY else (2, 0, 1, 3), video)


@pytest.mark.parametrize(("family", "video"), LAYOUTS)
def test_images_and_references_are_found(family, video):
    model, example = tiny_model(family), example_of(family, video)
    assert find_spans(model, example.inputs).image_ids.tolist() == example.image_ids.tolist()
    references = reference_inputs(model, example.inputs, "both", unk_token_id=UNK)
    for found, expected in zip(references, (example.none, example.unk), strict=True):
        rows = [
            ids[real.bool()].tolist() for ids, real in zip(found["input_ids"], found["attention_mask"], strict=True)
        ]
        assert rows == expected
        assert found["input_ids"].shape[1] == max(map(len, expected))


@pytest.mark.parametrize(("family", "video"), LAYOUTS)
@torch.no_grad()
def test_forward_equals_a_dense_mask(family, video):
    model, eager, example = tiny_model(family), tiny_model(family, "eager"), example_of(family, video)
    real = example.inputs["attention_mask"].bool()
    stock = model(**example.inputs).logits
    with dense_sofa(eager, example.image_ids, real, 0.5):
        expected = eager(**example.inputs).logits
    assert (expected - stock)[real].abs().max() > 0.02

    with enable_sofa(model) as handle:
        assert_close(model(**example.inputs).logits[real], expected[real])
        handle.sigma = 0
        assert_close(model(**example.inputs).logits[real], stock[real])
    assert torch.equal(model(**example.inputs).logits, stock)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize(("family", "video"), LAYOUTS)
def test_generate_equals_uncached_passes(family, video, cache):
    model, example = tiny_model(family), example_of(family, video)
    with enable_sofa(model, sigma=0.75):
        tokens, logits = generate(model, example.inputs, cache_implementation=cache)
    assert_close(logits, step_logits(family, example.inputs, tokens, example.image_ids, 0.75))


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", CONFIGS)
def test_vdd_equals_uncached_passes(family, cache):
    model, example = tiny_model(family), example_of(family)
    with enable_vdd(model, "both", unk_token_id=UNK):
        tokens, logits = generate(model, example.inputs, cache_implementation=cache)
    references = [step_logits(family, text_inputs(rows), tokens) for rows in (example.none, example.unk)]
    assert_close(logits, contrast(step_logits(family, example.inputs, tokens), references))
    assert torch.equal(tokens, logits.argmax(-1))


@pytest.mark.parametrize("family", CONFIGS)
def test_pixel_reference_with_sofa_equals_uncached_passes(family):
    model, example = tiny_model(family), example_of(family)
    sofa = {} if family in VDD_ONLY else {"image_ids": example.image_ids, "sigma": 0.5}
    if sofa:
        enable_sofa(model)
    enable_vdd(model, "ones", alpha=0.5)
    tokens, logits = generate(model, example.inputs)
    blank = example.inputs | {"pixel_values": (example.inputs["pixel_values"] != 0).float()}
    main, reference = (step_logits(family, inputs, tokens, **sofa) for inputs in (example.inputs, blank))
    assert (main - reference).abs().max() > 0.01
    assert_close(logits, contrast(main, [reference], alpha=0.5))
