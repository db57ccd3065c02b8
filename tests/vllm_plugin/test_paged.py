"""The plugin's attention over a paged cache, against the op on the same keys laid out in order."""

import pytest
import torch

import sofa_kernels as sk
from sofa_kernels.vllm.images import Images
from sofa_kernels.vllm.paged import Chunk, ChunkAttention

IMAGES = Images(0.25, ((21, 30, 0), (32, 41, 0), (42, 60, 1)), start=20, last=42, end=61)
LENGTH, OTHER_ROWS, BLOCKS = 70, 3, [7, 2, 9, 4, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("start", "window"), [(0, None), (16, None), (32, None), (32, 12)])
@pytest.mark.parametrize("page", [16, 8], ids=["whole blocks", "blocks split for the kernel"])
def test_a_chunk_fills_its_own_rows(device, whole, start, window, page):
    q, k, v = (torch.randn(LENGTH, heads, 32, device=device) for heads in (4, 2, 2))
    slots = (torch.tensor(BLOCKS)[:, None] * 16 + torch.arange(16)).flatten()[:LENGTH].to(device)
    cache = torch.full((160 // page, page, 2, 64), torch.nan, device=device).transpose(1, 2)
    kept = slice(0 if window is None else 16, None)  # vLLM frees the blocks behind a window
    cache[slots[kept] // page, :, slots[kept] % page] = torch.cat([k, v], -1)[kept]

    query = torch.cat([q[:OTHER_ROWS], q[start:], q[:1]])
    slot_mapping = torch.cat([torch.arange(OTHER_ROWS).to(slots), slots[start:], slots.new_tensor([-1])])
    output = torch.zeros_like(query)
    ChunkAttention(Chunk(IMAGES, start, LENGTH, ([], BLOCKS)), 1, 16, window, slot_mapping, whole)(query, cache, output)

    spans = sk.ImageSpans.from_lists([IMAGES.spans], LENGTH)
    heads_first = (x.cpu().transpose(0, 1)[None] for x in (q, k, v))
    full = sk.sofa_attention(*heads_first, spans, sigma=0.25, window=window, backend="portable")[0].transpose(0, 1)
    first, last = (start, LENGTH) if whole else (max(start, 20), 61)
    expected = torch.zeros_like(query, device="cpu")
    expected[OTHER_ROWS + first - start : OTHER_ROWS + last - start] = full[first:last]
    torch.testing.assert_close(output.cpu(), expected)
