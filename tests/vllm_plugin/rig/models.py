"""The rig's checkpoints and photos, and the transformers side of each comparison."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from PIL import ImageOps
from safetensors.torch import load_file, save_file

from sofa_kernels.hf import enable_sofa, open_image, sample_photo

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOLERANCE = 1e-4
PHOTOS = {"A": "chelsea", "B": "coffee", "C": "astronaut", "D": "rocket"}


def photo(letter):
    """A lower-case letter is the mirror image."""
    image = open_image(sample_photo(PHOTOS[letter.upper()]))
    return ImageOps.mirror(image) if letter.islower() else image


@dataclass(frozen=True)
class Prompt:
    """Text with one `<image>` for each letter of `photos`."""

    text: str
    photos: str = ""

    def for_vllm(self):
        images = {"multi_modal_data": {"image": [photo(letter) for letter in self.photos]}} if self.photos else {}
        return {"prompt": self.text, **images}


def ask(photos, before="Look.", between=" and ", after=" What differs?"):
    return Prompt(before + between.join(["<image>"] * len(photos)) + after, photos)


TINY_TEXT = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "pad_token_id": 2,
}
TINY_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def _tiny_tokenizer():
    """SmolVLM's special tokens and few others, since interpreted kernels are slow over a large vocabulary."""
    words = ["Once upon a time. Once more. Look. A and B or C What differs? Which is larger?\n\n"] * 2
    return transformers.AutoTokenizer.from_pretrained(SMOLVLM).train_new_from_iterator(words, 480, show_progress=False)


def save_tiny_smolvlm(folder):
    """Random weights under SmolVLM's processor. A photo is four tiles and an overview of 16 tokens each."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, image_seq_len=16)
    processor = type(processor)(processor.image_processor, _tiny_tokenizer(), image_seq_len=16)
    processor.image_processor.size["longest_edge"] = 128
    processor.image_processor.max_image_size = {"longest_edge": 64}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **TINY_TEXT},
        vision_config={"image_size": 64, "patch_size": 8, **TINY_VISION},
        image_token_id=processor.image_token_id,
        scale_factor=2,
        pad_token_id=2,
    )
    return _save(folder, config, processor)


def save_tiny_llava(folder):
    """Images with no token between them, and a sliding window shorter than two of them."""
    tokenizer = _tiny_tokenizer()
    sizes = {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 48}}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(**sizes),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    config = transformers.LlavaConfig(
        text_config={"model_type": "mistral", "sliding_window": 50, **TINY_TEXT},
        vision_config={
            "model_type": "clip_vision_model",
            "hidden_act": "gelu",
            "image_size": 48,
            "patch_size": 8,
            **TINY_VISION,
        },
        image_token_index=processor.image_token_id,
        image_seq_length=36,
    )
    _save(folder, config, processor)
    # vLLM expects the vision weights under the names that the published checkpoints use.
    weights = load_file(file := Path(folder, "model.safetensors"))
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): w.clone() for name, w in weights.items()}
    save_file(renamed, file, metadata={"format": "pt"})
    return str(folder)


def save_tiny_qwen(folder):
    """Images of different lengths, with positions in three dimensions."""
    tokenizer = _tiny_tokenizer()
    names = ("image_pad", "video_pad", "vision_start", "vision_end")
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    ids = {f"{name.removesuffix('_pad')}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in names}
    size = {"shortest_edge": 56 * 56, "longest_edge": 168 * 168}
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(size=size), tokenizer, transformers.Qwen2VLVideoProcessor(size=size)
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TINY_TEXT | {"hidden_size": 128, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128},
        **ids,
    )
    return _save(folder, config, processor)


def _save(folder, config, processor):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.dim() > 1:  # large enough that every layer moves the result
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


class Reference:
    """A checkpoint on transformers, with `enable_sofa`."""

    def __init__(self, name, **processor_options):
        self.name = name
        self.processor_options = processor_options
        self.processor = transformers.AutoProcessor.from_pretrained(name)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).eval()

    @torch.no_grad()
    def log_probs(self, prompt, tokens, **sofa):
        """One row for each of `tokens` but the first. They are the prompt's, then those that vLLM generated."""
        images = [[photo(letter) for letter in prompt.photos]] if prompt.photos else None
        inputs = self.processor(text=[prompt.text], images=images, return_tensors="pt", **self.processor_options)
        length = inputs["input_ids"].shape[1]
        assert inputs["input_ids"][0].tolist() == tokens[:length]
        inputs["input_ids"] = torch.tensor([tokens[:-1]])
        del inputs["attention_mask"]
        if "mm_token_type_ids" in inputs:
            padding = (0, len(tokens) - 1 - length)
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], padding)
        with enable_sofa(self.model, processor=self.processor, **sofa):
            return self.model(**inputs).logits[0].log_softmax(-1)

    def error(self, prompt, output, **sofa):
        """The largest difference in any log-probability of vLLM's `output`."""
        completion = output.outputs[0]
        assert completion.finish_reason == "length", completion.stop_reason
        expected = self.log_probs(prompt, [*output.prompt_token_ids, *completion.token_ids], **sofa)
        rows = [*(output.prompt_logprobs or [])[1:], *completion.logprobs]
        return max(
            abs(entry.logprob - float(row[token]))
            for row, entries in zip(expected[-len(rows) :], rows, strict=True)
            for token, entry in entries.items()
        )
