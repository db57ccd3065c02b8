"""Post-hoc calibration of a model's probabilities over a fixed set of answers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checks import PerRow
from ..decoding import calibrate, vdd_logits
from .parts import unwrap
from .references import reference_inputs, tokenizer_of
from .streams import Stream, prefill

Labels = Sequence[str | Sequence[str]]
Tokens = tuple[int, ...]


@dataclass(frozen=True)
class LabelProbs:
    """Each is float32 [batch, labels], and sums to 1 over the labels."""

    raw: Tensor
    """With the images; after the contrast if VDD was asked for."""
    calibrated: Tensor
    prior: Tensor
    """Without the images: the mean over the references."""


def calibrate_labels(
    model: Any,
    inputs: Mapping[str, Any],
    labels: Labels,
    reference: str = "none",
    processor: Any = None,
    vdd: bool = False,
    alpha: PerRow = 1.0,
    beta: PerRow = 0.1,
    normalize: str = "softmax",
    vcd_step: int = 500,
    unk_token_id: int | None = None,
) -> LabelProbs:
    """Raw and calibrated probabilities of `labels` as the answer to each prompt. SoFA applies if it is on."""
    tokenizer = tokenizer_of(unwrap(model), processor, "processor=")
    references = reference_inputs(model, inputs, reference, processor or tokenizer, vcd_step, unk_token_id)
    main = {name: value for name, value in inputs.items() if name != "reference_ids"}
    log_probs, *others = (label_log_probs(model, batch, labels, tokenizer) for batch in (main, *references))
    return weigh_labels(log_probs, others, vdd, alpha, beta, normalize)


def weigh_labels(
    log_probs: Tensor,
    ref_log_probs: Sequence[Tensor],
    vdd: bool = False,
    alpha: PerRow = 1.0,
    beta: PerRow = 0.1,
    normalize: str = "softmax",
) -> LabelProbs:
    """Calibrate label log-probabilities. VDD contrasts whole labels, and cuts off against the best label."""
    raw = (vdd_logits(log_probs, ref_log_probs, alpha, beta) if vdd else log_probs).softmax(1)
    prior = torch.stack([reference.softmax(1) for reference in ref_log_probs]).mean(0)
    return LabelProbs(raw, calibrate(raw, prior, normalize=normalize), prior)


def label_log_probs(model: Any, inputs: Mapping[str, Any], labels: Labels, processor: Any = None) -> Tensor:
    """[batch, labels]: the log-probability that the answer starts with each label, in any of its spellings.

    A string stands for its usual spellings: with and without a leading space, lower case, capitalised and upper case.
    A list gives a label's exact spellings. Where one label begins another ("1", "10"), it gives up the other's share.
    """
    spellings = _tokenize(labels, tokenizer_of(unwrap(model), processor, "processor="))
    everything = sorted(itertools.chain(*spellings))
    stream = prefill(model, inputs)
    starts = _walk(stream, everything, (), stream.logits.new_zeros(len(stream.logits), dtype=torch.float32))
    columns = [torch.stack([_own_share(tokens, starts) for tokens in label]).logsumexp(0) for label in spellings]
    log_probs = torch.stack(columns, 1)
    if log_probs.isnan().any():
        raise ValueError(f"the model's logits are not finite in {stream.logits.dtype}; try a wider dtype")
    return log_probs


def _walk(stream: Stream, wanted: list[Tokens], prefix: Tokens, so_far: Tensor) -> dict[Tokens, Tensor]:
    """Log-probabilities of the sorted token sequences that extend `prefix`. A shared beginning is run once."""
    next_token = stream.logits.float().log_softmax(1)
    found = {}
    for token, group in itertools.groupby(wanted, key=lambda tokens: tokens[len(prefix)]):
        path, total, members = (*prefix, token), so_far + next_token[:, token], list(group)
        if members[0] == path:
            found[members.pop(0)] = total
        if members:
            branch = stream.fork()
            branch.step(torch.full_like(total, token, dtype=torch.long))
            found |= _walk(branch, members, path, total)
    return found


def _own_share(tokens: Tokens, starts: dict[Tokens, Tensor]) -> Tensor:
    """The log-probability of starting with `tokens` and not going on to a longer spelling."""
    longer = [other for other in starts if _begins(tokens, other)]
    nearest = [other for other in longer if not any(_begins(between, other) for between in longer)]
    taken = sum(((starts[other] - starts[tokens]).exp() for other in nearest), torch.zeros_like(starts[tokens]))
    return starts[tokens] + torch.log1p(-taken.clamp(max=1 - torch.finfo(taken.dtype).eps))


def _begins(short: Tokens, long: Tokens) -> bool:
    return len(short) < len(long) and long[: len(short)] == short


def _tokenize(labels: Labels, tokenizer: Any) -> list[set[Tokens]]:
    if isinstance(labels, str) or not isinstance(labels, Sequence) or not labels:
        raise ValueError(f"labels must be a list of answers, got {labels!r}")

    def encode(texts: Sequence[str]) -> set[Tokens]:
        return {tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts}

    exact, recased = [], []
    for label in labels:
        texts = [label] if isinstance(label, str) else label
        if not isinstance(texts, Sequence) or not texts or not all(isinstance(t, str) and t.strip() for t in texts):
            raise ValueError(f"each of labels must be some text, or a list of its spellings, got {label!r}")
        exact.append(encode(_spaced(label.strip()) if isinstance(label, str) else texts))
        recased.append(encode(_other_cases(label.strip()) if isinstance(label, str) else []))
    for first, second in itertools.combinations(range(len(labels)), 2):
        if exact[first] & exact[second]:
            raise ValueError(f"labels {labels[first]!r} and {labels[second]!r} are the same to the tokenizer")
    # A spelling that could be another label's ("us" beside "US") counts only for the label that is written so.
    claims = [own | other for own, other in zip(exact, recased, strict=True)]
    return [own | claims[index].difference(*claims[:index], *claims[index + 1 :]) for index, own in enumerate(exact)]


def _spaced(text: str) -> list[str]:
    return [text, f" {text}"]


def _other_cases(text: str) -> list[str]:
    """None for a single letter: the option "A" is not the word "a"."""
    cases = (text.lower(), text[0].upper() + text[1:], text.capitalize(), text.upper()) if len(text) > 1 else ()
    return [spelling for case in cases for spelling in _spaced(case)]
