import pytest

from sofa_kernels import hf

from .oracle import assert_close, generate
from .tiny import tiny_example, tiny_model

FAMILIES = ["llava", "llava_next", "llava_onevision", "pixtral", "mistral3", "idefics2", "smolvlm", "internvl"]


@pytest.mark.parametrize("family", [*FAMILIES, "qwen2_5_vl", "qwen3_vl", "gemma3", "instructblip"])
def test_reused_images_give_the_same_logits(family):
    model, inputs = tiny_model(family), tiny_example(family, (1, 1 if family == "instructblip" else 2)).inputs
    expected = generate(model, inputs, 2)[1]
    with hf.reuse_images(model) as cache:
        assert_close(generate(model, inputs, 2)[1], expected)
    encoded = cache.encoded
    with hf.reuse_images(model, cache), hf.reuse_images(model, cache):
        assert_close(generate(model, inputs, 2)[1], expected)
    assert cache.encoded == encoded >= 2
    assert "get_image_features" not in vars(model) | vars(model.base_model)


def test_a_new_order_encodes_nothing_and_a_full_cache_forgets():
    model, inputs = tiny_model("llava"), tiny_example("llava", (3,)).inputs
    reordered = inputs | {"pixel_values": inputs["pixel_values"].flip(0)}
    expected = generate(model, reordered)[1]
    for max_bytes, encoded in ((2**20, 3), (4 * 32 * 4, 5), (0, 6)):
        with hf.reuse_images(model, hf.ImageCache(max_bytes)) as cache:
            generate(model, inputs)
            assert_close(generate(model, reordered)[1], expected)
        assert cache.encoded == encoded


def test_a_cache_serves_one_model():
    with hf.reuse_images(tiny_model("llava")) as cache:
        pass
    with pytest.raises(ValueError, match="another model"), hf.reuse_images(tiny_model("llava"), cache):
        pass
