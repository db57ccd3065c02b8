"""The other exact ways to compute SoFA, each made as fast as we know how."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..attention.reference import mask_weights
from .harness import Missing
from .layouts import Layout
from .meters import Call

Kernel = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]

_MAX_DENSE_BYTES = {"cpu": 2**31, "cuda": 2**35}


@dataclass
class Workload:
    layout: Layout
    q: Tensor
    k: Tensor
    v: Tensor
    sigma: float = 0.5

    def mask_rows(self, rows: Tensor, image_ids: Tensor) -> Tensor:
        """M for some queries, as [batch, 1, rows, keys]."""
        keys = torch.arange(self.layout.length, device=rows.device)
        mask = mask_weights(rows[:, None], keys, image_ids[:, rows, None], image_ids[:, None], self.sigma)
        key_mask = self.layout.key_mask(rows.device)
        return (mask if key_mask is None else mask * key_mask[:, None])[:, None]


def dense_bias(work: Workload, backend: SDPBackend) -> Call:
    q, length = work.q, work.layout.length
    # The math back end also holds float32 scores and probabilities for every head.
    bytes_a_pair = q.element_size() + (12 * q.shape[1] if backend == SDPBackend.MATH else 0)
    if (needed := len(q) * length**2 * bytes_a_pair) > _MAX_DENSE_BYTES.get(q.device.type, 2**31):
        raise Missing(f"it would need {needed / 2**30:.0f} GiB")
    if length**2 >= 2**31:
        raise Missing("torch's kernels index a bias with 32 bits")
    # Aligned rows spare the memory-efficient kernel a padded copy on every call.
    bias = q.new_empty(len(q), 1, length, -(-length // 16) * 16 if q.is_cuda else length)[..., :length]
    image_ids = work.layout.spans(q.device).image_ids
    for start in range(0, length, 1024):
        rows = torch.arange(start, min(start + 1024, length), device=q.device)
        bias[:, :, start : start + 1024] = work.mask_rows(rows, image_ids).log()

    def call() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, work.k, work.v, bias)

    return call


def flex(work: Workload) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, length, log_sigma = work.q, work.layout.length, math.log(work.sigma)
    image_ids, pads = work.layout.spans(q.device).image_ids, torch.tensor(work.layout.pads, device=q.device)
    padded = any(work.layout.pads)

    def visible(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        seen = (j <= i) | ((image_ids[row, i] >= 0) & (image_ids[row, j] > image_ids[row, i]))
        return seen & (j >= pads[row]) if padded else seen

    def weigh(score: Tensor, row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return torch.where(j > i, score + log_sigma, score)

    # Uncompiled, the builder goes through a dense mask.
    build = _compiled(create_block_mask) if length > 2**14 else create_block_mask
    block_mask = build(visible, len(q), None, length, length, q.device)
    attend = _compiled(flex_attention)
    return lambda: attend(q, work.k, work.v, weigh, block_mask)


def two_call(work: Workload, kernel: Kernel, compile_merge: bool, one_launch: bool = False) -> Call:
    """Causal attention, then each image against the later image keys, merged through their log-sum-exps."""
    merge = torch.compile(_merge, dynamic=True) if compile_merge else _merge

    def prepare_row(row: int, image_ids: Tensor, pad: int) -> Call:
        packed = (image_ids[pad:] >= 0).nonzero().flatten()
        ends = image_ids[pad:][packed].bincount().cumsum(0).tolist()
        look_ahead = _all_images(ends, packed.device) if one_launch else partial(_each_image, kernel, ends)

        def call() -> Tensor:
            q, k, v = (x[row : row + 1, :, pad:] for x in (work.q, work.k, work.v))
            out, lse = kernel(q, k, v, True)
            looking = packed[: ends[-2]]
            later = look_ahead(q.index_select(2, looking), k.index_select(2, packed), v.index_select(2, packed))
            merge(out, lse, *later, looking, math.log(work.sigma))
            return torch.nn.functional.pad(out, (0, 0, pad, 0)) if pad else out

        return call

    image_ids = work.layout.spans(work.q.device).image_ids
    rows = [prepare_row(row, image_ids[row], pad) for row, pad in enumerate(work.layout.pads)]
    return rows[0] if len(rows) == 1 else lambda: torch.cat([call() for call in rows])


def _each_image(kernel: Kernel, ends: list[int], q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    parts = [kernel(q[:, :, a:b], k[:, :, b:], v[:, :, b:], False) for a, b in pairwise([0, *ends[:-1]])]
    return torch.cat([out for out, _ in parts], 2), torch.cat([lse for _, lse in parts], 2)


def _all_images(ends: list[int], device: torch.device) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
    """One launch of torch's variable-length flash kernel, whose key ranges may overlap. Small images need it."""
    q_starts, k_starts = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, *ends[:-1]], ends))
    k_lengths = ends[-1] - k_starts[:-1]
    longest = max(b - a for a, b in pairwise([0, *ends])), ends[-1] - ends[0]

    def look_ahead(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        out, lse = torch.ops.aten._flash_attention_forward(
            q, k, v, q_starts, k_starts, *longest, 0.0, False, False, seqused_k=k_lengths
        )[:2]
        return out.transpose(0, 1)[None], lse[None]

    return look_ahead


def torch_flash(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    aten = torch.ops.aten
    kernel = aten._scaled_dot_product_flash_attention_for_cpu if q.is_cpu else aten._scaled_dot_product_flash_attention
    return kernel(q, k, v, 0.0, causal)[:2]


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)[:2]
    return out, lse.reshape(out.shape[:3])


def flash_attn(module: str) -> Kernel:
    """The kernel of flash-attn 2 (`flash_attn`) or 3 (`flash_attn_interface`)."""
    function = __import__(module).flash_attn_func

    def kernel(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        out, lse = function(*(x.transpose(1, 2) for x in (q, k, v)), causal=causal, return_attn_probs=True)[:2]
        return out.transpose(1, 2), lse

    return kernel


def _merge(out: Tensor, lse: Tensor, later_out: Tensor, later_lse: Tensor, tokens: Tensor, log_sigma: float) -> None:
    share = torch.sigmoid(later_lse + log_sigma - lse.index_select(2, tokens))[..., None]
    out.index_copy_(2, tokens, out.index_select(2, tokens).lerp_(later_out, share.to(out.dtype)))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for one shape. With `fullgraph`, running out of recompiles is an error and not a slow fallback."""
    return torch.compile(function, dynamic=False, fullgraph=True)
