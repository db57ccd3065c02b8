"""The attention suite: SoFA beside the other ways to compute it."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from ..attention import sofa_attention
from ..attention.reference import dense_attention
from . import attention_peers as peers
from . import layouts
from .attention_peers import Workload
from .harness import Case, Contender, Settings
from .layouts import Layout
from .meters import Call, Replay

_CHECKED_ROWS = 48


def cases(settings: Settings) -> Iterator[Case]:
    """Every layout at head dim 128 in the device's usual dtype, and a few layouts in the other shapes and dtypes."""
    on_cpu = settings.device.type == "cpu"
    usual = settings.dtype or (torch.float32 if on_cpu else torch.float16)
    if settings.quick:
        chosen = [(layouts.SHORT, usual, 64), (layouts.prompt("padded 3+2 tiled", [3, 2], 64, tiles=3), usual, 64)]
    else:
        chosen = [(layout, usual, 128) for layout in layouts.COMMON + ([] if on_cpu else layouts.GPU_ONLY)]
        dtypes = [usual] if settings.dtype else dict.fromkeys([usual, torch.bfloat16, torch.float16])
        varied = (layouts.SHORT, layouts.MEDIUM, layouts.TYPICAL) if on_cpu else (layouts.SHORT, layouts.LONG)
        others = [(layout, dtype, head_dim) for layout in varied for dtype in dtypes for head_dim in (64, 128)]
        chosen += [other for other in others if other not in chosen]
    if not on_cpu:  # The targets are for long prompts, so a run that is cut short should have those.
        chosen.sort(key=lambda entry: not 8000 < entry[0].length < 40_000)
    for layout, dtype, head_dim in chosen:
        yield case(layout, dtype, head_dim, settings)


def case(layout: Layout, dtype: torch.dtype, head_dim: int, settings: Settings) -> Case:
    # Few heads keep the long CPU cases to seconds. The work of each is the same.
    heads = 32 if settings.device.type != "cpu" else 2 if layout.length > 2000 else 8
    flops_a_pair = 4 * heads * head_dim

    def contenders() -> list[Contender]:
        work = workload(layout, (len(layout.rows), heads, layout.length, head_dim), dtype, settings.device)
        check = partial(verify, work)
        ranked = [Contender("sofa_attention", "ours", partial(_ours, work), check)]
        ranked += [Contender(name, "peer", prepare, check) for name, prepare in _peers(work, settings.quick).items()]
        causal = partial(scaled_dot_product_attention, work.q, work.k, work.v, is_causal=True)
        causal_flops = flops_a_pair * len(layout.rows) * layout.length * (layout.length + 1) / 2
        everyone = [*ranked, Contender("plain causal SDPA", "scale", lambda: causal, flops=causal_flops)]
        if settings.device.type != "cuda":
            return everyone
        # Replayed graphs compare kernels, and forgive the peers that need many launches.
        graphs = [dataclasses.replace(one, prepare=partial(Replay, one.prepare)) for one in everyone]
        return [*graphs, dataclasses.replace(ranked[0], name="sofa_attention, eager")]

    name = f"attention {layout.name}, {layout.length} tokens, {heads} heads, D{head_dim}, {str(dtype)[6:]}"
    return Case(name, contenders, flops=flops_a_pair * layout.visible_pairs(), dtype=dtype)


def workload(layout: Layout, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Workload:
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = (torch.randn(shape, dtype=dtype, device=device, generator=generator) for _ in range(3))
    return Workload(layout, q, k, v)


def verify(work: Workload, out: Tensor) -> None:
    """Compare a spread of real rows, in the last head, with the float64 reference."""
    rows = torch.linspace(0, work.layout.length - 1, _CHECKED_ROWS, device=out.device).long()
    mask = work.mask_rows(rows, work.layout.spans(out.device).image_ids)
    expected, _ = dense_attention(work.q[:, -1:, rows].double(), work.k[:, -1:].double(), work.v[:, -1:].double(), mask)
    errors = (out[:, -1:, rows] - expected).norm(dim=-1) / expected.norm(dim=-1)
    error = errors[mask.any(-1)].max().item()
    if not error <= 4 * torch.finfo(out.dtype).eps + 1e-5:
        raise AssertionError(f"a row is off by {error:.1e} of its size")


def _ours(work: Workload) -> Call:
    spans, key_mask = work.layout.spans(work.q.device), work.layout.key_mask(work.q.device)
    return lambda: sofa_attention(work.q, work.k, work.v, spans, work.sigma, key_mask=key_mask)


def _peers(work: Workload, quick: bool) -> dict[str, Callable[[], Call]]:
    on_gpu = work.q.is_cuda
    two_call = partial(peers.two_call, work, compile_merge=on_gpu and not quick)
    found: dict[str, Callable[[], Call]] = {"two-call, torch flash": partial(two_call, peers.torch_flash)}
    if on_gpu:
        found["two-call, torch varlen flash"] = partial(two_call, peers.torch_flash, one_launch=True)
        found["two-call, cuDNN"] = partial(two_call, peers.cudnn)
        found["two-call, flash-attn 2"] = lambda: two_call(peers.flash_attn("flash_attn"))
        found["two-call, flash-attn 3"] = lambda: two_call(peers.flash_attn("flash_attn_interface"))
    fused = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION] if on_gpu else [SDPBackend.FLASH_ATTENTION]
    for backend in (*fused, SDPBackend.MATH):
        found[f"dense bias, SDPA {backend.name.split('_')[0].lower()}"] = partial(peers.dense_bias, work, backend)
    if not quick:
        torch.compiler.reset()  # Each case compiles for its own shape.
        found["FlexAttention, compiled"] = partial(peers.flex, work)
    return found
