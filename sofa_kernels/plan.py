"""The plan: what the kernels need to know about one batch's images, worked out once for all layers.

Think of the image tokens as packed together in order. Then "the keys of later images" is a suffix of that packed
order, and every SoFA mask is one threshold a row:

    token        T  A  A  T  B  B  T
    IMAGE       -1  0  0 -1  1  1 -1    which image, in order of appearance
    RANK         0  1  2  2  3  4  4    image tokens up to and including this one
    IMAGE_END   -1  2  2 -1  4  4 -1    packed index at which this token's image ends
    POSITION     1  2  4  5  .  .  .    where each packed token came from

A plan is int32 [batch, FIELDS, length]. Building one never syncs and never indexes out of range: an invalid row
becomes INVALID throughout, and the kernels answer it with NaN.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

IMAGE, RANK, IMAGE_END, POSITION = range(4)
FIELDS = 4
TEXT = -1
INVALID = -2
MAX_LENGTH = 2**30  # Positions are int32, with room for a window and a tile on top.


def table_to_image_ids(table: Tensor, length: int) -> Tensor:
    """Label each token from [batch, spans, 3] rows of (start, end, image). A bad row becomes INVALID."""
    start, end, image = table.long().unbind(-1)
    used = start != end
    malformed = used & ((start < 0) | (start > end) | (end > length) | (image < 0))

    def paint(values: Tensor) -> Tensor:
        steps = values.new_zeros(table.shape[0], length + 1)
        steps.scatter_add_(1, start.clamp(0, length), values)
        steps.scatter_add_(1, end.clamp(0, length), -values)
        return steps.cumsum(1)[:, :length]

    cover = paint(torch.ones_like(start))
    invalid = malformed.any(1, keepdim=True) | (cover > 1).any(1, keepdim=True)
    return torch.where(invalid, INVALID, torch.where(cover == 1, paint(image), TEXT))


def build(image_ids: Tensor) -> Tensor:
    """Plan [batch, length] labels: TEXT, or any non-negative integer that names an image."""
    ids = image_ids.long()
    length = ids.shape[1]
    index = torch.arange(length, device=ids.device).expand_as(ids)
    is_image = ids >= 0
    rank = is_image.cumsum(1)

    # A permutation that puts image tokens first, so that every array keeps a fixed size.
    slot = torch.where(is_image, rank - 1, rank[:, -1:] + index - rank)
    position = torch.empty_like(slot).scatter_(1, slot, index)
    packed = ids.gather(1, position)

    closes = (packed >= 0) & (packed != pad(packed, (0, 1), value=TEXT)[:, 1:])
    image = closes.cumsum(1) - closes.long()
    image_end = torch.where(closes, index + 1, length).flip(1).cummin(1).values.flip(1)

    # An image that closes twice has another image inside it.
    closed = torch.where(closes, packed, TEXT).sort(1).values
    interleaved = (closed >= 0) & (closed == pad(closed, (0, 1), value=TEXT)[:, 1:])
    invalid = (interleaved | (ids < TEXT)).any(1)

    image, image_end = (torch.where(is_image, field.gather(1, slot), TEXT) for field in (image, image_end))
    fields = torch.stack([image, rank, image_end, position], 1)
    return fields.masked_fill(invalid[:, None, None], INVALID).int()


def invalid_rows(plan: Tensor) -> Tensor:
    return (plan[:, RANK, :1] < 0).any(1)
