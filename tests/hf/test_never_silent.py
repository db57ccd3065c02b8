"""The calls in which a naive hook is silently wrong. Each is exact, or an error that says what to do."""

import copy

import pytest
import torch

import sofa_kernels as sk
from sofa_kernels.hf import enable_sofa, enable_vdd
from sofa_kernels.hf.inputs import CACHE

from .oracle import assert_close, extended, generate, step_logits
from .tiny import ENCODES_FIRST, IMAGE, tiny_example, tiny_model

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def model():
    return tiny_model("llava")


@pytest.fixture
def example():
    """BOS and two words, images at [3, 7), [7, 11) and [12, 16), then three words."""
    return tiny_example("llava", (3,))


def part(example, start, end):
    """The forward arguments of positions [start, end), with the images that lie there."""
    numbers = example.image_ids[0, start:end].unique()
    pixels = {"pixel_values": example.inputs["pixel_values"][numbers[numbers >= 0]]} if numbers.max() >= 0 else {}
    return {"input_ids": example.inputs["input_ids"][:, start:end], **pixels}


def cache_of(model, inputs):
    return {CACHE: model(**inputs, use_cache=True)[CACHE]}


@pytest.mark.parametrize("family", ["llava", "llava_next", "gemma3", "qwen3_5"])
def test_cached_text_prefix_is_exact(family):
    model, example = tiny_model(family), tiny_example(family, (3,))
    cache = cache_of(model, {"input_ids": example.inputs["input_ids"][:, :3]})
    with enable_sofa(model):
        tokens, logits = generate(model, example.inputs | cache)
    assert_close(logits, step_logits(family, example.inputs, tokens, example.image_ids, 0.5))


def test_text_images_and_text_in_three_forward_calls_is_exact(model, example):
    with enable_sofa(model):
        whole = model(**example.inputs).logits
        cache = cache_of(model, part(example, 0, 3))
        rest = [model(**part(example, *ends), **cache).logits for ends in ((3, 16), (16, 19))]
    assert_close(torch.cat(rest, 1), whole[:, 3:])


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl"])
@pytest.mark.parametrize("vdd", [False, True])
def test_a_text_turn_after_cached_images_is_exact(family, vdd):
    model, inputs = tiny_model(family), tiny_example(family, (3,)).inputs
    enable_sofa(model)
    if vdd:
        enable_vdd(model)
    first = model.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True)
    second = extended(inputs, torch.cat([first.sequences[:, -2:], torch.tensor([[7, 8, 9]])], 1))
    tokens_only = {name: second[name] for name in ("input_ids", "attention_mask")}
    assert_close(generate(model, tokens_only | {CACHE: first[CACHE]})[1], generate(model, second)[1])


def test_a_new_image_after_a_cached_one_is_refused(model, example):
    with enable_sofa(model) as handle:
        cache = cache_of(model, part(example, 0, 7))
        with pytest.raises(ValueError, match=r"new image.*whole conversation"):
            model(**part(example, 7, 19), **copy.deepcopy(cache))
        for pixels in (part(example, 7, 19), example.inputs):
            with pytest.raises(ValueError, match=r"new image.*whole conversation"):
                generate(model, example.inputs | cache | {"pixel_values": pixels["pixel_values"]})
        assert cache[CACHE].get_seq_length() == 7

        handle.sigma = 0
        rest = model(**part(example, 7, 19), **copy.deepcopy(cache)).logits
        assert_close(rest, model(**example.inputs).logits[:, 7:])

        handle.sigma = 0.5
        cache[CACHE].crop(-4)  # Back to the text before the first image.
        assert_close(generate(model, example.inputs | cache)[1], generate(model, example.inputs)[1])


def test_a_cache_from_other_settings_is_refused(model, example):
    stock = cache_of(model, part(example, 0, 16))
    with enable_sofa(model) as handle:
        earlier = cache_of(model, part(example, 0, 16))
        handle.sigma = 0.25
        for cache in (stock, earlier):
            with pytest.raises(ValueError, match="without SoFA, or with another sigma"):
                model(**part(example, 16, 19), **cache)


def test_a_cache_cropped_among_its_images_is_refused(model, example):
    with enable_sofa(model):
        cache = cache_of(model, part(example, 0, 16))
        cache[CACHE].crop(-5)
        with pytest.raises(ValueError, match="cropped"):
            model(**part(example, 16, 19), **cache)


@pytest.mark.parametrize("chunk", [1, 8, 15, 16, 17])
def test_chunked_prefill(model, example, chunk):
    with enable_sofa(model):
        if ENCODES_FIRST and chunk >= 16:
            assert_close(
                generate(model, example.inputs, prefill_chunk_size=chunk)[1], generate(model, example.inputs)[1]
            )
        else:
            with pytest.raises(ValueError, match="prefill_chunk_size"):
                generate(model, example.inputs, prefill_chunk_size=chunk)


def test_embeddings_need_spans(model, example):
    input_ids, pixels = example.inputs["input_ids"], example.inputs["pixel_values"]
    inputs = {"inputs_embeds": model.get_input_embeddings()(input_ids), "pixel_values": pixels}
    with enable_sofa(model):
        for call in (model, model.generate):
            with pytest.raises(ValueError, match="image_spans="):
                call(**inputs)
        with pytest.raises(ValueError, match="image_spans="):
            model.get_decoder()(inputs_embeds=inputs["inputs_embeds"])
        with pytest.raises(ValueError, match="image_spans must cover 1 rows of 19 tokens"):
            model(**inputs, image_spans=sk.ImageSpans.from_lists([[(3, 7)]], 18))
        given = model(**inputs, image_spans=[[(3, 7), (7, 11), (12, 16)]]).logits
        assert torch.equal(given, model(**example.inputs).logits)


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_are_refused(model, example, use_cache):
    positions = torch.cat([torch.arange(11), torch.arange(8)])[None]
    with enable_sofa(model), pytest.raises(ValueError, match=r"packed.*pad the batch"):
        model(**part(example, 0, 19), position_ids=positions, use_cache=use_cache)


def test_a_4d_mask_is_refused_unless_sofa_changes_nothing(model, example):
    inputs = example.inputs | {"attention_mask": torch.ones(1, 1, 19, 19, dtype=torch.bool)}
    stock = model(**inputs).logits
    with enable_sofa(model) as handle:
        with pytest.raises(ValueError, match="4D attention_mask"):
            model(**inputs)
        handle.sigma = 0
        assert torch.equal(model(**inputs).logits, stock)


def test_attention_weights_are_refused(model, example):
    with enable_sofa(model), pytest.raises(ValueError, match="output_attentions"):
        model(**example.inputs, output_attentions=True)


def test_a_truncated_prompt_is_refused():
    model, inputs = tiny_model("idefics3"), tiny_example("idefics3", (2,)).inputs
    last = int((inputs["input_ids"][0] == IMAGE).nonzero()[-1])
    with enable_sofa(model), pytest.raises(ValueError, match="untruncated"):
        model(input_ids=inputs["input_ids"][:, : last + 1], pixel_values=inputs["pixel_values"])


def test_right_padding_is_exact():
    model, batch = tiny_model("idefics3"), tiny_example("idefics3").inputs
    pads = int((batch["attention_mask"][0] == 0).sum())
    moved = {
        name: torch.stack([batch[name][0].roll(-pads), batch[name][1]]) for name in ("input_ids", "attention_mask")
    }
    with enable_sofa(model):
        alone = model(input_ids=batch["input_ids"][:1, pads:], pixel_values=batch["pixel_values"][:1]).logits
        assert_close(model(**batch | moved).logits[:1, :-pads], alone)


@pytest.mark.skipif(not ENCODES_FIRST, reason="this version takes no encoded images")
@pytest.mark.parametrize("family", ["llava", "llava_next", "pixtral"])
def test_images_that_are_already_encoded(family):
    model, inputs = tiny_model(family), tiny_example(family).inputs
    text = {name: inputs.pop(name) for name in ("input_ids", "attention_mask")}
    with enable_sofa(model):
        encoded = {"mm_encoder_outputs": {"image": model.model.get_image_features(**inputs)}}
        assert torch.equal(generate(model, text | encoded)[1], generate(model, text | inputs)[1])


def test_spans_that_a_device_could_not_check_are_refused(monkeypatch):
    model, inputs = tiny_model("llava"), tiny_example("llava").inputs
    with monkeypatch.context() as as_on_a_gpu:
        as_on_a_gpu.setattr("sofa_kernels.spans.readable", lambda tensor: False)
        overlapping = sk.ImageSpans(torch.tensor([[(0, 3), (2, 5)]]), inputs["input_ids"].shape[1])
    with enable_sofa(model), pytest.raises(ValueError, match="image_spans of row 0"):
        model(**inputs, image_spans=overlapping)
