"""SoFA in plain PyTorch, for any device: the definition, a block of query rows at a time, and its gradients."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import plan as planning
from .problem import Problem
from .reference import mask_weights
from .values import invalid_rows

# Scores held at once. Small blocks stay in a CPU's cache; an accelerator needs large ones to hide its launches.
_CPU_BLOCK_SCORES = 2**21
_ACCELERATOR_BLOCK_SCORES = 2**26
_MIN_BLOCK_ROWS = 16


def unavailable(problem: Problem, by_name: bool) -> str | None:
    return None


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    # Blocks are written in place: collecting them in a list fragments the heap into gigabytes.
    out, lse = problem.new_outputs()
    with torch.autocast(out.device.type, enabled=False):
        for sequence, _, tokens, _ in problem.sequences():
            blocks = _Blocks(sequence)
            sequence_out, sequence_lse = out[:, :, tokens], lse[:, :, tokens]
            for queries, keys in blocks:
                weights = blocks.weights(queries, keys, sequence.sigma)
                probs, block_lse = _softmax_(blocks.scores(queries, keys), weights)
                sequence_out[:, :, queries] = blocks.by_head(blocks.by_group(probs) @ blocks.v[:, :, keys])
                sequence_lse[:, :, queries] = block_lse
            invalid = invalid_rows(sequence)[:, None, None]
            sequence_out.masked_fill_(invalid[..., None], math.nan)
            sequence_lse.masked_fill_(invalid, math.nan)
    return out, lse


def gradients(problem: Problem, grad_out: Tensor, grad_lse: Tensor | None, of_sigma: bool) -> list[Tensor]:
    """The gradients of q, k, v and sigma, recomputed block by block. Sigma's is zero unless `of_sigma`."""
    inputs = problem[:4]
    dtype = torch.promote_types(problem.q.dtype, torch.float32)
    grads = [x.new_zeros(x.shape, dtype=dtype) for x in inputs[:3]]
    grad_sigma = problem.q.new_zeros(problem.rows, dtype=dtype)
    with torch.autocast(grad_out.device.type, enabled=False):
        for sequence, rows, query_tokens, key_tokens in problem.sequences():
            blocks = _Blocks(sequence)
            grad_q, grad_k, grad_v = grads[0][:, :, query_tokens], *(grad[:, :, key_tokens] for grad in grads[1:])
            for queries, keys in blocks:
                scores = blocks.scores(queries, keys)
                probs, lse = _softmax_(scores.clone(), blocks.weights(queries, keys, sequence.sigma))
                upstream = blocks.by_group(grad_out[:, :, query_tokens][:, :, queries].to(dtype))
                grad_v[:, :, keys] += blocks.by_group(probs).mT @ upstream

                # The loss's slope along each pair's share of the softmax.
                slope = blocks.by_head(upstream @ blocks.v[:, :, keys].mT)
                slope -= (probs * slope).sum(-1, keepdim=True)
                if grad_lse is not None:
                    slope += grad_lse[:, :, query_tokens][:, :, queries, None]
                if of_sigma:
                    soft = blocks.soft_pairs(queries, keys) & lse.isfinite()[..., None]
                    grad_sigma[rows] += torch.where(soft, (scores - lse[..., None]).exp() * slope, 0).sum((1, 2, 3))

                slope *= probs * problem.softmax_scale
                if problem.softcap is not None:
                    slope *= 1 - (scores / problem.softcap).square()
                slope = blocks.by_group(slope)
                grad_q[:, :, queries] = blocks.by_head(slope @ blocks.k[:, :, keys])
                grad_k[:, :, keys] += slope.mT @ blocks.by_group(sequence.q[:, :, queries].to(dtype))
            for grad in (grad_q, grad_k, grad_v):
                grad.masked_fill_(invalid_rows(sequence)[:, None, None, None], math.nan)
    grads.append(grad_sigma.sum_to_size(problem.sigma.shape))
    return [grad.to(x.dtype) for grad, x in zip(grads, inputs, strict=True)]


class _Blocks:
    """An unpacked problem, cut into blocks of query rows, each with the range of keys that it may see."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.dtype = torch.promote_types(problem.q.dtype, torch.float32)
        self.k, self.v = problem.k.to(self.dtype), problem.v.to(self.dtype)
        if problem.key_mask is not None:  # Padding may hold NaN, which a zero weight would not stop.
            self.k, self.v = (torch.where(problem.key_mask[:, None, :, None], x, 0) for x in (self.k, self.v))
        self.k, self.v = self.k.contiguous(), self.v.contiguous()

        queries, keys, device = problem.q.shape[2], problem.k.shape[2], problem.q.device
        self.key_positions = torch.arange(keys, device=device)
        self.query_positions = torch.arange(keys - queries, keys, device=device) + (0 if problem.causal else queries)
        if problem.plan is None:
            self.key_images = torch.full((1, keys), planning.TEXT, device=device)
        else:
            self.key_images = problem.plan[:, planning.IMAGE]
            self.key_images = pad(self.key_images, (0, keys - self.key_images.shape[1]), value=planning.TEXT)
        self.query_images = pad(self.key_images, (queries - keys, 0), value=planning.TEXT)

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        problem = self.problem
        batch, heads, queries, _ = problem.q.shape
        keys = problem.k.shape[2]
        budget = _CPU_BLOCK_SCORES if problem.q.is_cpu else _ACCELERATOR_BLOCK_SCORES
        step = max(_MIN_BLOCK_ROWS, budget // max(1, batch * heads * keys))
        for start in range(0, queries, step):
            stop = min(start + step, queries)
            first = 0 if problem.window is None else max(0, keys - queries + start - problem.window + 1)
            looks_ahead = problem.plan is not None or not problem.causal
            yield slice(start, stop), slice(first, keys if looks_ahead else max(0, keys - queries + stop))

    def by_group(self, x: Tensor) -> Tensor:
        """Stack the rows of the heads that share a key head, so that K and V are never repeated."""
        return x.unflatten(1, (self.k.shape[1], -1)).flatten(2, 3)

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.problem.q.shape[1] // self.k.shape[1], -1)).flatten(1, 2)

    def scores(self, queries: slice, keys: slice) -> Tensor:
        q = self.by_group(self.problem.q[:, :, queries].to(self.dtype))
        scores = self.by_head(q @ self.k[:, :, keys].mT).mul_(self.problem.softmax_scale)
        softcap = self.problem.softcap
        return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)

    def weights(self, queries: slice, keys: slice, sigma: Tensor) -> Tensor:
        problem = self.problem
        weights = mask_weights(
            self.query_positions[queries, None],
            self.key_positions[keys],
            self.query_images[:, queries, None],
            self.key_images[:, None, keys],
            sigma.to(self.dtype)[:, None, None],
            problem.within,
            problem.isolate,
            problem.window,
        )
        return (weights if problem.key_mask is None else weights * problem.key_mask[:, None, keys])[:, None]

    def soft_pairs(self, queries: slice, keys: slice) -> Tensor:
        """The pairs whose weight is sigma."""
        one = self.problem.sigma.new_ones(1)
        return self.weights(queries, keys, one) > self.weights(queries, keys, one - 1)


def _softmax_(scores: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted softmax and its log-sum-exp. Overwrites `scores`."""
    if scores.shape[-1] == 0:
        return scores, scores.new_full(scores.shape[:-1], -math.inf)
    hidden = weights == 0
    scores.add_(weights.masked_fill(hidden, 1).log_()).masked_fill_(hidden, -math.inf)
    peak, probs = scores.amax(-1), scores.softmax(-1)
    blind = hidden.all(-1)
    # The largest probability is exp(peak - lse), which spares a second pass of exponentials.
    lse = (peak - probs.amax(-1).log()).masked_fill_(blind, -math.inf)
    return probs.masked_fill_(blind[..., None], 0), lse
