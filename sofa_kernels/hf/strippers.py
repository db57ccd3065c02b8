"""Ways to take a prompt's images out, wrapper tokens included, leaving what a text-only prompt would have been."""

from collections.abc import Callable, Iterable

from .finders import Prompt, Run, openings, tiles_then_overview

Stripper = Callable[[Prompt], list[list[int]]]

# Gemma 3's vocabulary has one token for each run of 1 to 31 newlines.
GEMMA_NEWLINES = range(107, 138)


def without(tokens: list[int], stretches: Iterable[Run]) -> list[int]:
    dropped = {place for start, end in stretches for place in range(start, end)}
    return [token for place, token in enumerate(tokens) if place not in dropped]


def around(before: int, after: int) -> Stripper:
    """Drop every run of placeholders, with so many tokens on either side of it."""

    def strip(prompt: Prompt) -> list[list[int]]:
        return [
            without(tokens, [(start - before, end + after) for start, end in runs])
            for tokens, runs in zip(prompt.tokens, prompt.runs(), strict=True)
        ]

    return strip


def by_id(*names: str) -> Stripper:
    """Drop the placeholders, and the tokens whose ids the config gives under these names."""

    def strip(prompt: Prompt) -> list[list[int]]:
        wrappers = {getattr(prompt.config, name) for name in names}
        return [[token for token in row if token not in wrappers] for row in around(0, 0)(prompt)]

    return strip


def between_boundaries(prompt: Prompt) -> list[list[int]]:
    """Idefics3: from an image's first boundary token to its last, with the tags and newlines between its tiles."""
    return [
        without(tokens, [(openings(tokens, image)[0], image[-1][1] + 1) for image in images])
        for tokens, images in zip(prompt.tokens, tiles_then_overview(prompt), strict=True)
    ]


def with_blank_lines(prompt: Prompt) -> list[list[int]]:
    """Gemma 3: also two newlines on each side, which share a token with any that the text has there."""
    rows = []
    for row, runs in zip(prompt.tokens, prompt.runs(), strict=True):
        tokens = list(row)
        dropped = [(start - 1, end + 1) for start, end in runs]
        for place in [place for start, end in dropped for place in (start - 1, end)]:
            if 0 <= place < len(row) and row[place] in GEMMA_NEWLINES:
                tokens[place] -= 2
                if tokens[place] not in GEMMA_NEWLINES:
                    dropped.append((place, place + 1))
        rows.append(without(tokens, dropped))
    return rows
