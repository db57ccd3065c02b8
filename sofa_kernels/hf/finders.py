"""Ways to tell a prompt's images apart. The family table picks one for each model.

A run is an unbroken stretch of one placeholder token. It is not an image: two images that touch make one run, and a
tiled image makes several.
"""

import itertools
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..spans import equal_runs

Run = tuple[int, int]
Image = list[Run]
Rows = list[list[Image]]


@dataclass(frozen=True)
class Prompt:
    """A batch of token rows, with everything else that can say where its images are."""

    tokens: list[list[int]]
    inputs: Mapping[str, Any]
    model: Any
    processor: Any = None

    @property
    def config(self) -> Any:
        return self.model.config

    def runs(self, *modalities: str) -> list[list[Run]]:
        """Each row's runs of the "image" or "video" placeholder; of both by default."""
        wanted = {getattr(self.config, f"{modality}_token_id", None) for modality in modalities or ("image", "video")}
        return [[run for token, run in equal_runs(row) if token in wanted] for row in self.tokens]

    def features(self, modality: str) -> Any:
        """The encoder's features, one entry an image or video, if the caller passed them in place of pixels."""
        encoded = (self.inputs.get("mm_encoder_outputs") or {}).get(modality)
        return None if encoded is None else encoded.pooler_output

    def need(self, name: str) -> Any:
        if self.inputs.get(name) is None:
            raise ValueError(f"the prompt has image tokens but no {name} to tell its images apart; pass image_spans=")
        return self.inputs[name]


def each_run(prompt: Prompt) -> Rows:
    """For models that wrap every image and frame in tokens of its own."""
    return [[[run] for run in row] for row in prompt.runs()]


def equal_lengths(prompt: Prompt) -> Rows:
    """LLaVA: every image has the same number of tokens."""
    features = prompt.features("image")
    count = len(prompt.need("pixel_values") if features is None else features)
    return _cut(prompt, "image", [_placeholders(prompt, "image") // count] * count)


def patch_grids(prompt: Prompt) -> Rows:
    """Pixtral: one token a patch, in rows with a break token between them."""
    if (features := prompt.features("image")) is not None:
        return _cut(prompt, "image", map(len, features))
    side = prompt.config.vision_config.patch_size * getattr(prompt.config, "spatial_merge_size", 1)
    sizes = torch.as_tensor(prompt.need("image_sizes"))
    return _cut(prompt, "image", (sizes // side).prod(-1).tolist())


def any_resolution(prompt: Prompt) -> Rows:
    """LLaVA-NeXT and OneVision: the length follows from the image's size, and a video is one run of equal frames."""
    images = _cut(prompt, "image", _packed_lengths(prompt)) if any(prompt.runs("image")) else None
    frames = _cut(prompt, "video", _pooled_frame_lengths(prompt)) if any(prompt.runs("video")) else None
    return _merge(images, frames)


def runs_and_frames(prompt: Prompt) -> Rows:
    """Qwen2-VL: an image is a run, and a video is one run that holds all its frames."""
    images = [[[run] for run in row] for row in prompt.runs("image")]
    if not any(prompt.runs("video")):
        return images
    merged = prompt.config.vision_config.spatial_merge_size**2
    grids = prompt.need("video_grid_thw").tolist()
    lengths = [height * width // merged for frames, height, width in grids for _ in range(frames)]
    return _merge(images, _cut(prompt, "video", lengths))


def tiles_then_overview(prompt: Prompt) -> Rows:
    """Idefics3: an image's tiles come first and its overview last, so a row's last run shows what marks an overview."""
    rows: Rows = []
    for tokens, runs in zip(prompt.tokens, prompt.runs("image"), strict=True):
        tags = [tokens[opening + 1 : start] for opening, (start, _) in zip(openings(tokens, runs), runs, strict=True)]
        ends = [index + 1 for index, tag in enumerate(tags) if tag == tags[-1]]
        rows.append([runs[first:last] for first, last in itertools.pairwise([0, *ends])])
    return rows


def openings(tokens: list[int], runs: list[Run]) -> list[int]:
    """Where Idefics3's boundary token opens each run. The tag that follows it is several tokens in some tokenizers."""
    found = []
    for (_, previous_end), (start, _) in itertools.pairwise([(0, 0), *runs]):
        boundary = tokens[runs[-1][1] : runs[-1][1] + 1]
        places = [place for place in range(previous_end, start) if [tokens[place]] == boundary]
        if not places:
            raise ValueError(
                f"the image tokens at position {start} lack the boundary tokens that the processor writes around them; "
                "pass the whole prompt in one call, untruncated, or pass image_spans="
            )
        found.append(places[-1])
    return found


def one_or_five_runs(prompt: Prompt) -> Rows:
    """Idefics2: a split image is four crops and the whole, which look exactly like five unsplit images."""
    rows = prompt.runs("image")
    groups = [[runs[first : first + 5] for first in range(0, len(runs), 5)] for runs in rows]
    chained = (
        len(group) == 5 and all(after[0] - before[1] == 1 for before, after in itertools.pairwise(group))
        for row in groups
        for group in row
    )
    if not all(chained):
        return each_run(prompt)
    if prompt.processor is None:
        raise ValueError(
            "five runs of image tokens are either five images or one split image in Idefics2; pass processor= "
            "when enabling, so that its do_image_splitting can decide"
        )
    return groups if prompt.processor.image_processor.do_image_splitting else each_run(prompt)


def _packed_lengths(prompt: Prompt) -> Iterable[int]:
    """Put one-channel stand-ins through the model's own packing, which costs nothing next to its vision tower."""
    if (features := prompt.features("image")) is not None:
        return map(len, features)
    base, config, sizes = prompt.model.base_model, prompt.config, prompt.need("image_sizes")
    count_tiles = sys.modules[type(base).__module__].image_size_to_num_patches
    tiles = [count_tiles(size, config.image_grid_pinpoints, config.vision_config.image_size) for size in sizes]
    if (per_row := prompt.inputs.get("batch_num_images")) is not None:
        alone = [count == 1 for count in map(int, per_row) for _ in range(count)]
        tiles = [count if tiled else 1 for count, tiled in zip(tiles, alone, strict=True)]
    option = "vision_aspect_ratio" if hasattr(config, "vision_aspect_ratio") else "vision_feature_select_strategy"
    stand_ins = [torch.zeros(count, _patches_a_side(config) ** 2, 1) for count in tiles]
    options = {option: prompt.inputs.get(option) or getattr(config, option)}
    return base.pack_image_features(stand_ins, sizes, image_newline=torch.zeros(1), **options)[1].tolist()


def _pooled_frame_lengths(prompt: Prompt) -> list[int]:
    """OneVision pools each frame by two a side, and ends a video with a newline token, counted to its last frame."""
    features = prompt.features("video")
    videos = len(prompt.need("pixel_values_videos") if features is None else features)
    frame = math.ceil(_patches_a_side(prompt.config) / 2) ** 2
    frames = (_placeholders(prompt, "video") // videos - 1) // frame
    return ([frame] * (frames - 1) + [frame + 1]) * videos


def _patches_a_side(config: Any) -> int:
    return config.vision_config.image_size // config.vision_config.patch_size


def _placeholders(prompt: Prompt, modality: str) -> int:
    return sum(end - start for row in prompt.runs(modality) for start, end in row)


def _cut(prompt: Prompt, modality: str, lengths: Iterable[int]) -> Rows:
    """Deal the placeholder tokens out, in reading order, to images of the given lengths."""
    lengths = list(lengths)
    if sum(lengths) != (found := _placeholders(prompt, modality)):
        raise ValueError(f"the prompt has {found} {modality} tokens, but its {modality} inputs make {sum(lengths)}")
    upcoming = iter(lengths)
    rows: Rows = []
    for runs in prompt.runs(modality):
        images: list[Image] = []
        missing = 0
        for start, end in runs:
            while start < end:
                if not missing:
                    missing = next(upcoming)
                    images.append([])
                taken = min(missing, end - start)
                images[-1].append((start, start + taken))
                start, missing = start + taken, missing - taken
        if missing:
            raise ValueError(f"row {len(rows)} of the prompt ends {missing} tokens short of a whole {modality}")
        rows.append(images)
    return rows


def _merge(*found: Rows | None) -> Rows:
    return [sorted(itertools.chain(*parts)) for parts in zip(*filter(None, found), strict=True)]
