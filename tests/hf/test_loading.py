"""Images as people save them, and chat prompts."""

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from sofa_kernels import hf

from .tiny import tiny_model

GREYS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
UPRIGHT = np.stack([GREYS] * 3, -1)


def rotated():
    image = Image.fromarray(np.rot90(UPRIGHT))
    exif = image.getexif()
    exif[0x0112] = 6
    return image, {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("clean.png", Image.fromarray(UPRIGHT), {}),
        ("grey.png", Image.fromarray(GREYS), {}),
        ("16 bit.png", Image.fromarray(GREYS.astype(np.uint16) * 257), {}),
        ("16 bit.tiff", Image.fromarray(GREYS.astype(np.uint16) * 257), {}),
        ("float.tiff", Image.fromarray(GREYS.astype(np.float32) / 255), {}),
        ("opaque.png", Image.fromarray(UPRIGHT).convert("RGBA"), {}),
        ("palette.gif", Image.fromarray(GREYS).convert("P"), {}),
        ("cmyk.tiff", Image.fromarray(UPRIGHT).convert("CMYK"), {}),
        ("rotated.png", *rotated()),
    ],
)
def test_every_way_of_saving_gives_the_same_picture(tmp_path, name, image, options):
    image.save(tmp_path / name, **options)
    assert np.array_equal(hf.open_image(tmp_path / name), UPRIGHT)


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})])
def test_transparency_is_white(tmp_path, mode, options):
    Image.new(mode, (2, 2)).save(tmp_path / "clear.png", **options)
    assert (np.asarray(hf.open_image(tmp_path / "clear.png")) == 255).all()


def test_unreadable_files_are_named(tmp_path, photos):
    (tmp_path / "text.jpg").write_text("not an image")
    (tmp_path / "cut.png").write_bytes(photos["chelsea"].read_bytes()[:20_000])
    for name in ("text.jpg", "cut.png", "absent.png"):
        with pytest.raises(OSError, match=name):
            hf.open_image(tmp_path / name)
    Image.fromarray(GREYS.astype(np.float32)).save(tmp_path / "depth.tiff")
    with pytest.raises(ValueError, match=r"depth\.tiff has values outside"):
        hf.open_image(tmp_path / "depth.tiff")


def test_sample_photos_are_installed(photos):
    assert {name: hf.sample_photo(name) for name in hf.SAMPLE_PHOTOS} == photos
    assert all(min(hf.open_image(path).size) >= 300 for path in photos.values())


def test_chat_inputs_of_a_tiled_padded_batch(smolvlm, photos):
    model, processor = smolvlm
    cat, cup = (hf.open_image(photos[name]) for name in ("chelsea", "coffee"))
    inputs = hf.chat_inputs(model, processor, ["What?", "Is <image> like <image>?"], [[cat], [cat, cup]])
    assert inputs["attention_mask"][:, -1].all()
    assert processor.decode(inputs["input_ids"][1]).startswith("<|im_start|>User: Is <fake_token_around_image>")
    image_ids = hf.find_spans(model, inputs).image_ids
    assert [row[row >= 0].bincount().tolist() for row in image_ids] == [[20], [20, 20]]
    with pytest.raises(ValueError, match="1 <image> marks for 2 images"):
        hf.chat_inputs(model, processor, "Is <image> a cat?", [cat, cup])


def test_chat_inputs_without_a_chat_template(photos):
    images = tf.SiglipImageProcessor(size={"height": 8, "width": 8})
    images.image_seq_length = 4
    processor = tf.PaliGemmaProcessor(images, tf.AutoTokenizer.from_pretrained(hf.DEFAULT_MODEL), chat_template=None)
    inputs = hf.chat_inputs(tiny_model("paligemma"), processor, "caption", [hf.open_image(photos["chelsea"])])
    assert processor.decode(inputs["input_ids"][0]) == "<image>" * 4 + "<|im_start|>caption\n"


def test_the_checkpoint_keeps_its_dtype(smolvlm, tmp_path):
    model, processor = hf.load_model(smolvlm[0].name_or_path, "cpu", "bfloat16")
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    assert hf.load_model(str(tmp_path))[0].dtype == torch.bfloat16
