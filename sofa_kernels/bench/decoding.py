"""The decoding suite: the VDD ops beside the formula in PyTorch and the usual samplers."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..decoding import vdd_logits, vdd_sample
from .harness import Case, Contender, Settings
from .meters import Call, Replay

_SIZES = [(1, 32000), (1, 152064), (1, 262144), (8, 128256), (32, 152064), (256, 32000), (256, 262144)]
_CROWDED_SIZES = [(1, 32000), (1, 152064), (32, 152064)]
_SPREADS = {"peaked": 3.0, "broad": 1.0, "flat": 0.1}  # Of 152k tokens, beta 0.1 keeps about 30, 2,700 and all.
_ALPHA, _TEMPERATURE = 1.0, 0.7
_CALLS_A_GRAPH = 20  # Starting a replay costs as much as one call.

Formula = Callable[[Tensor, Tensor, float], Tensor]


@dataclass(frozen=True)
class Workload:
    batch: int
    vocab: int
    spread: str = "peaked"
    beta: float = 0.1
    top_k: int = 50
    top_p: float = 0.9

    def tensors(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        logits, noise = torch.randn(2, self.batch, self.vocab, device=device, generator=generator)
        logits *= _SPREADS[self.spread]
        return logits.to(dtype), noise.add_(logits).to(dtype)

    def __str__(self) -> str:
        return f"{self.batch}x{self.vocab}, {self.spread}, beta {self.beta:g}"


def cases(settings: Settings) -> Iterator[Case]:
    """Typical logits at every size, then the ones that leave many tokens."""
    usual, crowded = [Workload(1, 32000), Workload(4, 32000)], []
    if not settings.quick:
        usual = [Workload(*size) for size in _SIZES] + [Workload(*size, "broad") for size in _CROWDED_SIZES]
        crowded = [Workload(*size, *kind) for size in _CROWDED_SIZES for kind in (("flat", 0.1), ("peaked", 0.0))]
    for work in usual + crowded:
        yield _case(f"vdd_logits {work}", work, _contrasts, settings, bytes_written=4)
    without_top_k = [dataclasses.replace(work, top_k=0, top_p=p) for work in crowded[::2] for p in (0.9, 1.0)]
    for work in usual + crowded + without_top_k:
        yield _case(f"vdd_sample {work}, top-k {work.top_k}, top-p {work.top_p:g}", work, _samplers, settings)


def formula(logits: Tensor, reference: Tensor, log_beta: float) -> Tensor:
    logits = logits.float()
    scores = (1 + _ALPHA) * logits - _ALPHA * reference.float()
    return scores.masked_fill(logits < logits.amax(1, keepdim=True) + log_beta, -math.inf)


def _case(
    name: str, work: Workload, make: Callable[..., list[Contender]], settings: Settings, bytes_written: int = 0
) -> Case:
    dtype = settings.dtype or torch.float16
    steps = _CALLS_A_GRAPH if settings.device.type == "cuda" else 1

    def contenders() -> list[Contender]:
        logits, reference = work.tensors(dtype, settings.device)
        formulas: dict[str, Formula] = {"eager": formula}
        if not settings.quick:
            torch.compiler.reset()  # Each case compiles for its own shape.
            formulas["torch.compile"] = torch.compile(formula, dynamic=False)
        log_beta = math.log(work.beta) if work.beta else -math.inf
        scores = {name: partial(one, logits, reference, log_beta) for name, one in formulas.items()}
        everyone = make(work, logits, reference, scores)
        if steps == 1:
            return everyone
        # Replayed graphs compare kernels, and forgive the peers that need many launches.
        graphs = [dataclasses.replace(one, prepare=partial(_replayed, one.prepare)) for one in everyone]
        ours = everyone[0]
        return [
            *graphs,
            dataclasses.replace(ours, name=f"{ours.name}, eager", prepare=partial(_repeated, ours.prepare)),
        ]

    least_bytes = work.batch * work.vocab * (dtype.itemsize + bytes_written)
    return Case(f"{name}, {str(dtype)[6:]}", contenders, bytes=steps * least_bytes, dtype=dtype, steps=steps)


def _contrasts(work: Workload, logits: Tensor, reference: Tensor, scores: dict[str, Call]) -> list[Contender]:
    def verify(out: Tensor) -> None:
        torch.testing.assert_close(out, scores["eager"]())

    def ours(backend: str) -> Call:
        return lambda: vdd_logits(logits, reference, _ALPHA, work.beta, backend)

    found = [Contender("vdd_logits", "ours", partial(ours, "auto"), verify)]
    if logits.is_cuda:
        found.append(Contender("vdd_logits, Triton", "ours", partial(ours, "triton"), verify))
    found += [Contender(name, "peer", partial(partial, call), verify) for name, call in scores.items()]
    return [*found, Contender("cast and copy", "scale", lambda: lambda: logits.to(torch.float32, copy=True))]


def _samplers(work: Workload, logits: Tensor, reference: Tensor, scores: dict[str, Call]) -> list[Contender]:
    def verify(tokens: Tensor) -> None:
        """Each token must pass the cutoff and top-k. The tests check the distribution."""
        expected = scores["eager"]()
        drawn = expected.gather(1, tokens.long().view(-1, 1))
        if not (drawn.isfinite() & ((expected > drawn).sum(1, keepdim=True) < (work.top_k or work.vocab))).all():
            raise AssertionError("a token was drawn that the cutoff or top-k removes")

    def ours() -> Tensor:
        return vdd_sample(logits, reference, _ALPHA, work.beta, _TEMPERATURE, work.top_k, work.top_p)

    name, fastest = list(scores.items())[-1]
    samplers = {"transformers": _transformers} | ({"FlashInfer": _flashinfer} if logits.is_cuda else {})
    peers = [Contender(f"{name} + {key}", "peer", partial(one, work, fastest), verify) for key, one in samplers.items()]
    return [Contender("vdd_sample", "ours", lambda: ours, verify), *peers]


def _transformers(work: Workload, scores: Call) -> Call:
    from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warpers = LogitsProcessorList([TemperatureLogitsWarper(_TEMPERATURE)])
    warpers += [TopKLogitsWarper(work.top_k)] if work.top_k else []
    warpers += [TopPLogitsWarper(work.top_p)] if work.top_p < 1 else []
    return lambda: torch.multinomial(warpers(None, scores()).softmax(1), 1)  # type: ignore[arg-type]


def _flashinfer(work: Workload, scores: Call) -> Call:
    from flashinfer import sampling

    if work.top_k:
        return lambda: sampling.top_k_top_p_sampling_from_logits(scores() / _TEMPERATURE, work.top_k, work.top_p)
    if work.top_p < 1:
        return lambda: sampling.top_p_sampling_from_probs(sampling.softmax(scores(), _TEMPERATURE), work.top_p)
    return lambda: sampling.sampling_from_logits(scores() / _TEMPERATURE)


def _repeated(prepare: Callable[[], Call]) -> Call:
    call = prepare()

    def repeat() -> object:
        for _ in range(_CALLS_A_GRAPH - 1):
            call()
        return call()

    return repeat


def _replayed(prepare: Callable[[], Call]) -> Call:
    return Replay(partial(_repeated, prepare))
