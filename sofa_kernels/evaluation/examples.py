"""The example format: JSON Lines, read and checked in full before any model loads."""

import json
import os
import random
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..checks import check_integer
from ..hf import IMAGE_MARK, open_image
from .answers import kind_of, normalize, parse

T = TypeVar("T")


_FIELDS = {"images": ("images", "image"), "question": ("question", "text"), "answer": ("answer", "label")}
_FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Example:
    """A question about one or more images. With `choices`, `answer` is the right choice's text or letter."""

    images: tuple[Path, ...]
    question: str
    answer: str
    choices: tuple[str, ...] = ()
    order_matters: bool = False
    source: str = "example"  # "file:line", for messages

    def __post_init__(self) -> None:
        if not self.images:
            raise ValueError("there are no images")
        if not self.question.replace(IMAGE_MARK, "").strip():
            raise ValueError("the question is empty")
        if not normalize(self.answer):
            raise ValueError(f"the answer {self.answer!r} is empty")
        if not 0 <= len(self.choices) <= 26 or len(self.choices) == 1:
            raise ValueError(f"there must be 2 to 26 choices, got {len(self.choices)}")
        if (marks := self.text.count(IMAGE_MARK)) not in (0, len(self.images)):
            raise ValueError(f"the text has {marks} {IMAGE_MARK} marks for {len(self.images)} images")
        self.expected  # noqa: B018  (raises if the answer names no choice)

    @property
    def text(self) -> str:
        """The question and its lettered choices."""
        lettered = zip(string.ascii_uppercase, self.choices, strict=False)
        return "\n".join([self.question, *(f"{letter}. {choice}" for letter, choice in lettered)])

    @property
    def expected(self) -> str:
        """The right answer, in the form that `answers.parse` gives."""
        answer = normalize(self.answer)
        if not self.choices:
            return answer
        letters = string.ascii_lowercase[: len(self.choices)]
        by_letter = {answer} & set(letters)
        if by_letter and re.fullmatch(r"\(\w\)", self.answer.strip()):
            return answer
        named = by_letter | {x for x, choice in zip(letters, self.choices, strict=True) if normalize(choice) == answer}
        if len(named) != 1:
            raise ValueError(
                f"the answer {self.answer!r} names {len(named)} of the choices {list(self.choices)}; "
                'give the right choice\'s text, or its letter as "(A)"'
            )
        return named.pop()

    @property
    def kind(self) -> str:
        return "choice" if self.choices else kind_of(self.expected)

    def grade(self, reply: str) -> dict[str, Any]:
        """A model's reply, the answer that it gives (None if it gives none), and whether that is right."""
        prediction = parse(reply, self.kind, self.choices)
        return {"source": self.source, "reply": reply, "prediction": prediction, "correct": prediction == self.expected}


def sample(items: Sequence[T], limit: int | None, seed: int) -> list[T]:
    """At most `limit` items, drawn at random and kept in order. A larger limit keeps those of a smaller one."""
    check_integer("seed", seed, 0)
    if limit is not None:
        check_integer("limit", limit, 1)
    order = list(range(len(items)))
    random.Random(seed).shuffle(order)
    return [items[index] for index in sorted(order[:limit])]


def read_examples(path: str | os.PathLike[str], image_root: str | os.PathLike[str] | None = None) -> list[Example]:
    """Read a JSON Lines file. Image paths are relative to `image_root`, by default the file's own folder."""
    path = Path(path)
    root = path.parent if image_root is None else Path(image_root)
    examples, faults = [], []
    readable: set[Path] = set()
    for source, line in _lines(path):
        try:
            example = _example(json.loads(line, object_pairs_hook=_fields), root, source)
            for image in set(example.images) - readable:
                open_image(image)
                readable.add(image)
            examples.append(example)
        except json.JSONDecodeError as error:
            faults.append(
                f"{source}: not JSON Lines, which has one whole object a line ({error.msg}, column {error.colno})"
            )
        except (ValueError, OSError) as error:
            faults.append(f"{source}: {error}")
    if len(faults) > _FAULTS_SHOWN:
        faults[_FAULTS_SHOWN:] = [f"and {len(faults) - _FAULTS_SHOWN} more bad lines"]
    if faults or not examples:
        raise ValueError("\n".join(faults) or f"{path}: there are no examples")
    return examples


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    # Not splitlines(): JSON strings may hold U+2028 and other characters that it splits on.
    return ((f"{path}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Field names without case or stray spaces, so that "Order_matters" is not silently passed over."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        key = re.sub(r"[ -]", "_", name.strip().lower())
        if key in fields and fields[key] != value:
            raise ValueError(f"{name!r} is given twice, with different values")
        fields[key] = value
    return {key: value for key, value in fields.items() if value is not None}


def _example(record: Any, root: Path, source: str) -> Example:
    if not isinstance(record, dict):
        raise ValueError(f"expected one JSON object a line, got a {type(record).__name__}")
    images, question, answer = (_field(record, names) for names in _FIELDS.values())
    images = images if isinstance(images, list) else [images]
    choices, order_matters = record.get("choices", []), record.get("order_matters", False)
    if not all(isinstance(image, str) for image in images):
        raise ValueError(f"'images' must be file paths, got {images!r}")
    if not isinstance(choices, list):
        raise ValueError(f"'choices' must be a list, got {choices!r}")
    if order_matters not in (True, False):
        raise ValueError(f"'order_matters' must be true or false, got {order_matters!r}")
    texts = tuple(_text("choices", choice) for choice in choices)
    return Example(
        images=tuple(root / Path(image.strip().replace("\\", "/")).expanduser() for image in images),
        question=_text("question", question),
        answer=_text("answer", answer),
        choices=texts,
        order_matters=bool(order_matters),
        source=source,
    )


def _field(record: dict[str, Any], names: tuple[str, str]) -> Any:
    for name in names:
        if name in record:
            return record[name]
    raise ValueError(f"{names[0]!r} (or {names[1]!r}) is missing; the fields are {list(record)}")


def _text(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, str | int | float) or value != value:
        raise ValueError(f"{name!r} must be text or a number, got {value!r}")
    # Text pasted from a web page or saved on a Mac looks the same, and should give the same tokens.
    return unicodedata.normalize("NFC", str(value)).replace("\N{NO-BREAK SPACE}", " ").strip()
