"""One attention call, as the op and every back end see it."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import plan as planning
from ..checks import check_choice, check_device, check_integer, check_number, check_per_row, check_tensor

WITHIN = ("causal", "soft", "full")
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
KERNEL_MAX_HEAD_DIM = 256
ALIGNED_ELEMENTS = 8


class Problem(NamedTuple):
    """The op's arguments, in its order.

    Packed sequences lie end to end in a batch of one, cut by `cu_seqlens_q` and `cu_seqlens_k`. `plan` and `sigma`
    then have a row for each sequence, and the plan may be longer than a sequence.
    """

    q: Tensor  # [batch, heads, queries, head_dim], any strides
    k: Tensor  # [batch, kv_heads, keys, head_dim]
    v: Tensor
    sigma: Tensor  # float32 [rows or 1]
    plan: Tensor | None  # int32 [rows or 1, FIELDS, keys]
    key_mask: Tensor | None  # bool [batch or 1, keys]
    cu_seqlens_q: Tensor | None  # int32 [rows + 1]
    cu_seqlens_k: Tensor | None
    scale: float | None = None
    within: str = "causal"
    isolate: bool = False
    causal: bool = True  # False puts every query at the last position; it goes with no plan and no window.
    window: int | None = None
    softcap: float | None = None
    return_lse: bool = False

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:8]

    @property
    def options(self) -> tuple[Any, ...]:
        return self[8:]

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def rows(self) -> int:
        """The number of independent sequences."""
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        """Room for the output, with heads and tokens ordered as in q, and for the contiguous log-sum-exp.

        Packed tokens after the last sequence belong to no row, so they start as rows that see no key.
        """
        q = self.q
        batch, heads, queries, head_dim = q.shape
        _, head_stride, token_stride, _ = q.stride()
        inner = (head_dim, heads * head_dim) if head_stride < token_stride else (queries * head_dim, head_dim)
        out = q.new_empty_strided((batch, heads, queries, head_dim), (heads * queries * head_dim, *inner, 1))
        lse = q.new_empty(batch, heads, queries, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)
        return (out.zero_(), lse.fill_(-math.inf)) if self.packed else (out, lse)

    def sequences(self) -> Iterator[tuple["Problem", slice, slice, slice]]:
        """Split into unpacked problems, each with its slices of the rows, queries and keys. Syncs if packed."""
        if self.cu_seqlens_q is None or self.cu_seqlens_k is None:
            yield self, slice(None), slice(None), slice(None)
            return
        sigma = self.sigma.expand(self.rows)
        plan = None if self.plan is None else self.plan.expand(self.rows, -1, -1)
        bounds = zip(pairwise(self.cu_seqlens_q.tolist()), pairwise(self.cu_seqlens_k.tolist()), strict=True)
        for index, (query_bounds, key_bounds) in enumerate(bounds):
            row, queries, keys = slice(index, index + 1), slice(*query_bounds), slice(*key_bounds)
            q, k, v = self.q[:, :, queries], self.k[:, :, keys], self.v[:, :, keys]
            row_plan = None if plan is None else plan[row, :, : k.shape[2]]
            yield Problem(q, k, v, sigma[row], row_plan, None, None, None, *self.options), row, queries, keys

    def beyond_kernels(self) -> str | None:
        """Why only the portable back end can serve this call, or None."""
        if self.isolate:
            return "isolate=True runs only on the portable back end"
        if self.q.dtype not in KERNEL_DTYPES:
            return f"the kernels take float16, bfloat16 and float32, got {self.q.dtype}"
        if self.q.shape[3] > KERNEL_MAX_HEAD_DIM:
            return f"the kernels take head dims up to {KERNEL_MAX_HEAD_DIM}, got {self.q.shape[3]}"
        return None

    def check(self) -> None:
        """Raise unless shapes, dtypes, devices and options agree. Reads no tensor's values."""
        check_qkv(self.q, self.k, self.v)
        self._check_options()
        if self.cu_seqlens_q is not None or self.cu_seqlens_k is not None:
            self._check_packing()
        device, rows, keys = self.q.device, self.rows, self.k.shape[2]
        _check_side_input("sigma", self.sigma, "rows", torch.float32, device)
        check_per_row("sigma", self.sigma, rows)
        if self.plan is not None:
            _check_side_input("spans", self.plan, "batch, fields, length", torch.int32, device)
            batch, fields, length = self.plan.shape
            if (batch != rows and batch != 1) or fields != planning.FIELDS:
                raise ValueError(f"spans has {batch} rows, but there are {rows} sequences")
            if length != keys and (not self.packed or length == 0):
                raise ValueError(f"spans has length {length}, but k has {keys} keys")
        if self.key_mask is not None:
            _check_side_input("key_mask", self.key_mask, "batch, keys", torch.bool, device)
            if self.key_mask.shape[1] != keys or (self.key_mask.shape[0] != rows and self.key_mask.shape[0] != 1):
                raise ValueError(f"key_mask must have shape [{rows}, {keys}], got {list(self.key_mask.shape)}")

    def _check_options(self) -> None:
        check_choice("within", self.within, WITHIN)
        check_numbers(self.scale, self.window, self.softcap)
        if not self.causal and (self.plan is not None or self.window is not None):
            raise ValueError("spans and window need causal=True, got causal=False")

    def _check_packing(self) -> None:
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            _check_side_input(name, getattr(self, name), "sequences + 1", torch.int32, self.q.device)
        assert self.cu_seqlens_q is not None and self.cu_seqlens_k is not None
        sizes = self.cu_seqlens_q.shape[0], self.cu_seqlens_k.shape[0]
        if sizes[0] != sizes[1] or sizes[0] == 0:
            raise ValueError(f"cu_seqlens_q and cu_seqlens_k must both have sequences + 1 entries, got {sizes}")
        if self.q.shape[0] != 1 or self.key_mask is not None:
            raise ValueError(f"packed sequences take a batch of 1 and no key_mask, got q of {list(self.q.shape)}")


def is_aligned(x: Tensor) -> bool:
    """Whether every token of every head starts on a 16-byte boundary, as a GPU's wide loads need."""
    batch, head, token, dim = x.stride()
    return dim == 1 and (batch | head | token) % ALIGNED_ELEMENTS == 0 and x.data_ptr() % 16 == 0


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, "batch, heads, length, head_dim")
    if q.dtype not in KERNEL_DTYPES and q.dtype != torch.float64:
        raise TypeError(f"q must be float16, bfloat16, float32 or float64, got {q.dtype}")
    for name, tensor in (("k", k), ("v", v)):
        check_device(name, tensor, "q", q.device)
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype} but q is {q.dtype}")
    (batch, heads, queries, head_dim), (k_batch, kv_heads, keys, k_head_dim) = q.shape, k.shape
    if v.shape != k.shape:
        raise ValueError(f"v must have k's shape {list(k.shape)}, got {list(v.shape)}")
    if k_batch != batch or k_head_dim != head_dim or head_dim == 0:
        raise ValueError(f"q and k must share a batch size and a head dim, got {list(q.shape)} and {list(k.shape)}")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q's {heads} heads must be a multiple of k's {kv_heads}")
    # A symbolic length is left alone, since an exported program would have to declare the bound. The op checks again.
    if any(type(length) is int and length > planning.MAX_LENGTH for length in (queries, keys)):
        raise ValueError(f"q and k may have up to {planning.MAX_LENGTH} tokens, got {queries} and {keys}")


def check_numbers(scale: float | None, window: int | None, softcap: float | None) -> None:
    largest = torch.finfo(torch.float32).max / 2  # The kernels hold these in float32, times log2(e).
    if scale is not None:
        check_number("scale", scale, -largest, largest)
    if window is not None:
        check_integer("window", window, 1)
    if softcap is not None:
        check_number("softcap", softcap, high=largest)
        if softcap <= 0:
            raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")


def _check_side_input(name: str, tensor: Tensor, layout: str, dtype: torch.dtype, device: torch.device) -> None:
    check_tensor(name, tensor, layout)
    check_device(name, tensor, "q", device)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")
