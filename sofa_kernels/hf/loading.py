"""Loading a model, images and chat prompts with defaults that are right for most users."""

import importlib.util
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

from ..checks import check_choice
from ..environment import best_device

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SAMPLE_PHOTOS = {"chelsea": "chelsea.png", "coffee": "coffee.png", "astronaut": "astronaut.png", "rocket": "rocket.jpg"}
IMAGE_MARK = "<image>"


def load_model(
    name: str = DEFAULT_MODEL, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None
) -> tuple[Any, Any]:
    """The model and its processor, from the Hugging Face Hub or a folder.

    By default it goes on the best device in the checkpoint's own dtype: float16 overflows on some bfloat16 models.
    """
    device = best_device(device)
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype or "auto", device_map=device)
    processor.tokenizer.padding_side = "left"
    return model.eval(), processor


def open_image(path: str | PathLike) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, with white behind any transparency."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise OSError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from error
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips 16-bit greys to white.
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"the image {path} has values outside 0 to {white}; save it with 8 or 16 bits a channel")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def sample_photo(name: str) -> Path:
    """One of the public-domain and CC0 photos that scikit-image installs."""
    check_choice("the sample photo", name, SAMPLE_PHOTOS)
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise ImportError("the sample photos come with scikit-image: pip install scikit-image")
    return Path(package.origin).parent / "data" / SAMPLE_PHOTOS[name]


def chat_inputs(
    model: Any, processor: Any, prompts: str | Sequence[str], images: Sequence[Any], **processor_kwargs: Any
) -> Any:
    """Inputs for one user turn with its images, or for a left-padded batch of turns with a list of images each.

    Images go before the text, or where it has one "<image>" mark for each.
    """
    turns = [(prompts, images)] if isinstance(prompts, str) else list(zip(prompts, images, strict=True))
    chats = [[{"role": "user", "content": chat_content(prompt, shown)}] for prompt, shown in turns]
    options = {"padding": True, "padding_side": "left", **processor_kwargs}
    if processor.chat_template is None:
        # PaliGemma and InstructBLIP take bare text, and put the images before it themselves.
        texts = [prompt.replace(IMAGE_MARK, "") for prompt, _ in turns]
        inputs = processor(text=texts, images=[list(shown) for _, shown in turns], return_tensors="pt", **options)
    else:
        inputs = processor.apply_chat_template(
            chats,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )
    return inputs.to(model.device, dtype=model.dtype)


def chat_content(prompt: str, images: Sequence[Any]) -> list[dict[str, Any]]:
    """The parts of one chat message."""
    texts = prompt.split(IMAGE_MARK) if IMAGE_MARK in prompt else [""] * len(images) + [prompt]
    if len(texts) != len(images) + 1:
        raise ValueError(f"the prompt has {len(texts) - 1} {IMAGE_MARK} marks for {len(images)} images")
    content = [{"type": "text", "text": texts[0]}]
    for image, text in zip(images, texts[1:], strict=True):
        content += [{"type": "image", "image": image}, {"type": "text", "text": text}]
    return [part for part in content if part.get("text") != ""]
