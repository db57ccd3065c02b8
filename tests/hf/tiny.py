"""Tiny random models of every family, and prompts laid out as each family's processor lays them out.

A prompt is assembled from pieces, so the tests know where its images are without asking the code under test.
"""

import copy
import functools
from dataclasses import dataclass, field

import torch
import transformers as tf

from sofa_kernels.hf import DEFAULT_MODEL

VOCAB = 160
PAD, BOS, EOS, UNK = 0, 1, 2, 3
IMAGE, VIDEO, OPEN, CLOSE, BREAK, TILE, OVERVIEW, NEWLINE = range(140, 148)
GEMMA_BLANK_LINE = 108
# Newer versions of generate encode the images before the first forward pass.
ENCODES_FIRST = hasattr(tf.GenerationMixin, "_supports_mm_encoder_outputs")

TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,  # Large enough that a wrong mask moves the logits.
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
CLIP, SIGLIP = ({**VISION, "model_type": name} for name in ("clip_vision_model", "siglip_vision_model"))
PIXTRAL = {**VISION, "model_type": "pixtral", "image_size": 32, "head_dim": 16}
QWEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": OPEN,
    "vision_end_token_id": CLOSE,
}
QWEN_VISION = {
    "depth": 1,
    "num_heads": 2,
    "hidden_size": 32,
    "patch_size": 2,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
QWEN3_VISION = dict(QWEN_VISION, intermediate_size=32, out_hidden_size=32, num_position_embeddings=16)
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
LLAVA = {"image_token_index": IMAGE, "vision_feature_layer": -1}
GRIDS = [[8, 16], [16, 8], [16, 16]]
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
HYBRID = {
    "rope_parameters": {**MROPE, "partial_rotary_factor": 1.0},
    "layer_types": ["linear_attention", "full_attention", "full_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def text(model_type=None, **changes):
    return {**TEXT, **({"model_type": model_type} if model_type else {}), **changes}


def instructblip(text_config):
    qformer = dict(VISION, vocab_size=VOCAB, encoder_hidden_size=32, initializer_range=0.2)
    vision = dict(VISION, initializer_range=0.2)
    return tf.InstructBlipConfig(
        text_config=text_config,
        vision_config=vision,
        qformer_config=qformer,
        num_query_tokens=4,
        image_token_index=IMAGE,
    )


CONFIGS = {
    "llava": lambda: tf.LlavaConfig(text_config=text("llama"), vision_config=CLIP, **LLAVA),
    "llava_interleave": lambda: tf.LlavaConfig(
        text_config=text("qwen2"), vision_config=SIGLIP, vision_feature_select_strategy="full", **LLAVA
    ),
    "llava_next": lambda: tf.LlavaNextConfig(
        text_config=text("mistral", sliding_window=12), vision_config=CLIP, image_grid_pinpoints=GRIDS, **LLAVA
    ),
    "llava_onevision": lambda: tf.LlavaOnevisionConfig(
        text_config=text("qwen2"), vision_config=SIGLIP, image_grid_pinpoints=GRIDS, video_token_index=VIDEO, **LLAVA
    ),
    "pixtral": lambda: tf.LlavaConfig(
        text_config=text("mistral"), vision_config=PIXTRAL, vision_feature_select_strategy="full", **LLAVA
    ),
    "mistral3": lambda: tf.Mistral3Config(text_config=text("mistral"), vision_config=PIXTRAL, **LLAVA),
    "idefics2": lambda: tf.Idefics2Config(
        text_config=text("mistral"),
        vision_config=VISION,
        perceiver_config={
            "hidden_size": 32,
            "resampler_n_latents": 4,
            "resampler_depth": 1,
            "resampler_n_heads": 2,
            "resampler_head_dim": 16,
            "num_key_value_heads": 1,
        },
        image_token_id=IMAGE,
    ),
    "idefics3": lambda: tf.Idefics3Config(
        text_config=text("llama"), vision_config=VISION, scale_factor=1, image_token_id=IMAGE, pad_token_id=PAD
    ),
    "smolvlm": lambda: tf.SmolVLMConfig(
        text_config=text("llama"), vision_config=VISION, scale_factor=1, image_token_id=IMAGE, pad_token_id=PAD
    ),
    "internvl": lambda: tf.InternVLConfig(
        text_config=text("qwen2"),
        vision_config=dict(VISION, image_size=[8, 8], patch_size=[2, 2]),
        image_token_id=IMAGE,
    ),
    "qwen2_vl": lambda: tf.Qwen2VLConfig(
        text_config=text(rope_parameters=dict(MROPE)), vision_config=dict(QWEN_VISION, embed_dim=32), **QWEN_IDS
    ),
    "qwen2_5_vl": lambda: tf.Qwen2_5_VLConfig(
        text_config=text(rope_parameters=dict(MROPE)),
        vision_config=dict(QWEN_VISION, intermediate_size=32, out_hidden_size=32, fullatt_block_indexes=[0]),
        **QWEN_IDS,
    ),
    "qwen3_vl": lambda: tf.Qwen3VLConfig(
        text_config=text(rope_parameters=dict(MROPE)),
        vision_config=dict(QWEN3_VISION, deepstack_visual_indexes=[0]),
        **QWEN_IDS,
    ),
    "qwen3_vl_moe": lambda: tf.Qwen3VLMoeConfig(
        text_config=text(rope_parameters=dict(MROPE), **EXPERTS),
        vision_config=dict(QWEN3_VISION, deepstack_visual_indexes=[0]),
        **QWEN_IDS,
    ),
    "qwen3_5": lambda: tf.Qwen3_5Config(text_config=text(**HYBRID), vision_config=QWEN3_VISION, **QWEN_IDS),
    "qwen3_5_moe": lambda: tf.Qwen3_5MoeConfig(
        text_config=text(**HYBRID, **EXPERTS, shared_expert_intermediate_size=16),
        vision_config=QWEN3_VISION,
        **QWEN_IDS,
    ),
    "gemma3": lambda: tf.Gemma3Config(
        text_config=text(
            sliding_window=12,
            query_pre_attn_scalar=8,
            layer_types=["sliding_attention", "sliding_attention", "full_attention", "full_attention"],
        ),
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=OPEN,
        eoi_token_index=CLOSE,
    ),
    "paligemma": lambda: tf.PaliGemmaConfig(
        text_config=text("gemma"), vision_config=SIGLIP, image_token_index=IMAGE, projection_dim=32, hidden_size=32
    ),
    "instructblip": lambda: instructblip(text("llama")),
    "instructblip_t5": lambda: instructblip(
        {
            "model_type": "t5",
            "vocab_size": VOCAB,
            "d_model": 32,
            "d_kv": 16,
            "d_ff": 32,
            "num_layers": 1,
            "num_heads": 2,
        }
        | {"decoder_start_token_id": PAD, "bos_token_id": BOS}
    ),
    "llava_gemma2": lambda: tf.LlavaConfig(
        text_config=text("gemma2", sliding_window=12, attn_logit_softcapping=1.0, query_pre_attn_scalar=8),
        vision_config=CLIP,
        **LLAVA,
    ),
}
VDD_ONLY = ["paligemma", "instructblip", "instructblip_t5"]
SOFA_FAMILIES = [family for family in CONFIGS if family not in VDD_ONLY]


def tiny_model(family, attention=None):
    """A fresh float32 model, with the same weights each time. It never stops at an end token."""
    return copy.deepcopy(_built(family, "eager" if family == "llava_gemma2" else attention))


@functools.cache
def _built(family, attention):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = tf.AutoModelForImageTextToText.from_config(
            copy.deepcopy(CONFIGS[family]()), attn_implementation=attention
        )
        for name, weight in model.named_parameters():
            if any(part in name for part in ("project", "connector", "merger", "query_tokens")) and weight.dim() > 1:
                torch.nn.init.normal_(weight, std=0.2)  # Some start at zero, which would hide the images.
    for generator in (module for module in model.modules() if isinstance(module, tf.GenerationMixin)):
        generator.generation_config.eos_token_id = None
        generator.generation_config.pad_token_id = PAD
        generator.generation_config.suppress_tokens = None
    with torch.no_grad():  # Nor does it write a placeholder, which an uncached pass would take for an image.
        head = model.get_output_embeddings()
        head.weight[IMAGE] = head.weight[VIDEO] = 0
    return model.eval()


def tiny_smolvlm():
    """Random weights behind the real SmolVLM tokenizer and chat template, with 32-pixel tiles of 4 tokens."""
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = tf.AutoProcessor.from_pretrained(DEFAULT_MODEL, image_seq_len=4, **sizes)
    tokenizer = processor.tokenizer
    tokenizer.padding_side = "left"
    end = tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    config = tf.Idefics3Config(
        text_config=text("llama", vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, eos_token_id=end),
        vision_config=dict(VISION, image_size=32, patch_size=8),
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = tf.AutoModelForImageTextToText.from_config(config)
    return model.eval(), processor


@dataclass
class Piece:
    """The tokens of one image or video, the frame that each belongs to (-1 for none), and its other inputs."""

    tokens: list
    inputs: dict
    frames: list = None
    left_behind: list = field(default_factory=list)  # Text that stays when the image goes.

    def __post_init__(self):
        self.frames = self.frames or [0 if token == IMAGE else -1 for token in self.tokens]


@dataclass
class Example:
    inputs: dict
    image_ids: torch.Tensor
    none: list  # Each row's tokens under that reference, unpadded.
    unk: list


def image_piece(family, index, alone):
    """Odd images are larger or tiled, where the family allows it."""
    odd = index % 2
    run, pixels = [IMAGE] * 4, {"pixel_values": torch.randn(1, 3, 8, 8)}
    if family in ("llava_next", "llava_onevision"):
        # An overview, then rows of patches with a newline each; OneVision tiles only an image that is alone.
        size, tiles, length = ([16, 16], 5, 4 + 4 * 5) if odd else ([8, 16], 3, 4 + 2 * 5)
        if family == "llava_onevision" and not alone:
            tiles, length = 1, 5
        padded = torch.cat([torch.randn(1, tiles, 3, 8, 8), torch.zeros(1, 5 - tiles, 3, 8, 8)], 1)
        return Piece([IMAGE] * length, {"pixel_values": padded, "image_sizes": torch.tensor([size])})
    if family in ("pixtral", "mistral3"):
        side, rows = 8 if family == "mistral3" else 4, 2 + odd
        tokens = [*([IMAGE, IMAGE, BREAK] * rows)[:-1], CLOSE]
        sizes = torch.tensor([[rows * side, 2 * side]])
        return Piece(tokens, {"pixel_values": torch.randn(1, 3, 3 * side, 2 * side), "image_sizes": sizes})
    if family in ("idefics3", "smolvlm"):
        # Both tags end in the same token, as they do in the tokenizers that spell them out.
        tiles = [OPEN, TILE, CLOSE, *run, OPEN, TILE, CLOSE, *run, NEWLINE] if odd else []
        return Piece([*tiles, OPEN, OVERVIEW, CLOSE, *run, OPEN], {"pixel_values": torch.randn(1 + 2 * odd, 3, 8, 8)})
    if family == "idefics2":
        return Piece([OPEN, *run, OPEN], pixels)
    if family == "internvl":
        return Piece([OPEN, *run * (1 + odd), CLOSE], {"pixel_values": torch.randn(1 + odd, 3, 8, 8)})
    if family.startswith("qwen"):
        grid = torch.tensor([[1, 4, 4 + 2 * odd]])
        patches = torch.randn(grid.prod(), 24)
        return Piece([OPEN, *[IMAGE] * (4 + 2 * odd), CLOSE], {"pixel_values": patches, "image_grid_thw": grid})
    if family == "gemma3":
        return Piece([GEMMA_BLANK_LINE, OPEN, *run, CLOSE, GEMMA_BLANK_LINE], pixels)
    return Piece(run, pixels)


def video_piece(family):
    """Three frames."""
    if family == "llava_onevision":
        return Piece([VIDEO] * 4, {"pixel_values_videos": torch.randn(1, 3, 3, 8, 8)}, [0, 1, 2, 2])
    inputs = {"pixel_values_videos": torch.randn(24, 24), "video_grid_thw": torch.tensor([[3, 2, 4]])}
    if family.startswith("qwen2"):
        return Piece([OPEN, *[VIDEO] * 6, CLOSE], inputs, [-1, 0, 0, 1, 1, 2, 2, -1])
    frames = [number for frame in range(3) for number in (-1, -1, frame, frame, -1)]
    return Piece([NEWLINE, OPEN, VIDEO, VIDEO, CLOSE] * 3, inputs, frames, left_behind=[NEWLINE] * 3)


def tiny_example(family, images_per_row=(2, 3), video=False, seed=0):
    """A left-padded batch. The first two images of a row touch, and text follows each later one."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        pieces = [[image_piece(family, index, count == 1) for index in range(count)] for count in images_per_row]
        pieces[0] += [video_piece(family)] if video else []
        rows = [_row(family, row, 2 + index) for index, row in enumerate(pieces)]
    tokens, image_ids, none, unk = zip(*rows, strict=True)
    input_ids = pad_left(tokens, PAD)
    inputs = {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}
    for name in {name for row in pieces for piece in row for name in piece.inputs}:
        by_row = [[piece.inputs[name] for piece in row if name in piece.inputs] for row in pieces]
        if "idefics" in family or family == "smolvlm":
            tiles = [torch.cat([*row, torch.zeros(0, 3, 8, 8)]) for row in by_row]
            inputs[name] = torch.nn.utils.rnn.pad_sequence(tiles, batch_first=True)
        else:
            inputs[name] = torch.cat([part for row in by_row for part in row])
    if family == "llava_onevision" and "pixel_values" in inputs:
        inputs["batch_num_images"] = torch.tensor(images_per_row)
    if family.startswith("qwen"):
        inputs["mm_token_type_ids"] = (input_ids == IMAGE) + 2 * (input_ids == VIDEO).long()
    if family in ("gemma3", "paligemma"):
        inputs["token_type_ids"] = (input_ids == IMAGE).long() * (family == "gemma3")
    if family.startswith("instructblip"):
        inputs["qformer_input_ids"] = input_ids[:, -2:]
    return Example(inputs, pad_left(image_ids, -1), list(none), list(unk))


def tiny_inputs(family, images_per_row=(2, 3)):
    return tiny_example(family, images_per_row).inputs


def pad_left(rows, value):
    return torch.tensor([[value] * (max(map(len, rows)) - len(row)) + list(row) for row in rows])


def _row(family, pieces, closing_words):
    def words(count):
        return torch.randint(4, 100, (count,)).tolist()

    tokens = [] if family in VDD_ONLY else [BOS, *words(2)]
    image_ids, none, unk = [-1] * len(tokens), list(tokens), list(tokens)
    for index, piece in enumerate(pieces):
        after = words(1) if index else []
        first = max(image_ids, default=-1) + 1
        tokens += piece.tokens + after
        image_ids += [frame + first if frame >= 0 else -1 for frame in piece.frames] + [-1] * len(after)
        none += piece.left_behind + after
        for place, (token, frame) in enumerate(zip(piece.tokens, piece.frames, strict=True)):
            inside = (set(piece.frames[:place]) & set(piece.frames[place:])) - {-1}
            unk += [] if inside else [UNK if frame >= 0 else token]
        unk += after
    closing = words(closing_words)
    return tokens + closing, image_ids + [-1] * len(closing), none + closing, unk + closing
