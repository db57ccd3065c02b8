"""The few parts of vLLM's requests that the rules read."""

import hashlib
import itertools
from types import SimpleNamespace

TILE, SEPARATOR = 7, 8


def make_request(*parts, resumable=False, prompt_embeds=None, extra_args=None):
    """Each part is a number of text tokens, a list of token ids, or (name, picture) with "#" for an embedded token.

    A name that starts with "video" or "audio" has that modality.
    """
    tokens, features = [], []
    for part in parts:
        if isinstance(part, tuple):
            features.append(_feature(*part, offset=len(tokens)))
            tokens += [TILE if mark == "#" else SEPARATOR for mark in part[1]]
        else:
            tokens += [1] * part if isinstance(part, int) else part
    return SimpleNamespace(
        prompt_token_ids=tokens,
        all_token_ids=list(tokens),
        mm_features=features,
        block_hashes=[],
        resumable=resumable,
        prompt_embeds=prompt_embeds,
        sampling_params=SimpleNamespace(extra_args=extra_args),
    )


def _feature(name, picture, offset):
    runs = [list(run) for mark, run in itertools.groupby(enumerate(picture, offset), lambda x: x[1]) if mark == "#"]
    inclusive = [(run[0][0], run[-1][0]) for run in runs]
    place = SimpleNamespace(offset=offset, length=len(picture), extract_embeds_range=lambda: inclusive)
    modality = name[:5] if name[:5] in ("video", "audio") else "image"
    return SimpleNamespace(modality=modality, identifier=name, mm_position=place)


def chained_hasher(block_size):
    """Like vLLM's: each new full block's hash covers the previous hash, its tokens and the items that overlap it."""

    def new_hashes(request):
        hashes = list(request.block_hashes)
        for start in range(len(hashes) * block_size, len(request.all_token_ids) - block_size + 1, block_size):
            items = [
                item.identifier
                for item in request.mm_features
                if start - item.mm_position.length < item.mm_position.offset < start + block_size
            ]
            content = hashes[-1:], request.all_token_ids[start : start + block_size], items
            hashes.append(hashlib.sha256(repr(content).encode()).digest())
        return hashes[len(request.block_hashes) :]

    return new_hashes
