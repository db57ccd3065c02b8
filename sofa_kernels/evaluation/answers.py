"""Reading an answer out of a model's reply."""

import re
import string
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

INSTRUCTIONS = {
    "choice": "Answer with the letter of the right choice.",
    "yes/no": "Answer yes or no.",
    "number": "Answer with a number.",
    "text": "Answer with one word or phrase.",
}
"""What follows a question, by the kind of its answer."""

_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())}
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
_PUNCTUATION = re.escape(""".,;:!?'"`*_-()[]{}""")  # Not "+", "#", "%" or "<", which can be the point of an answer.
_WORD = re.compile(rf"(?<![\w.])(?P<number>{_NUMBER})(?!\w)|[^\s{_PUNCTUATION}]+")
_LEAD_IN = re.compile(r"^\W*(?:the\s+)?(?:correct\s+)?answer(?:\s+is\b|\s*:)\s*:?\s*", re.IGNORECASE)


def normalize(text: str) -> str:
    """Lower-case words without punctuation or a leading article; numbers in one spelling ("Two", "2.0": "2")."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    text = "".join(" " if not c.isascii() and unicodedata.category(c)[0] == "P" else c for c in text)
    words = [
        format(Decimal(match[0].replace(",", "")).normalize(), "f") if match["number"] else match[0]
        for match in _WORD.finditer(text)
    ]
    if len(words) > 1 and words[0] in ("a", "an", "the"):
        words = words[1:]
    return " ".join(_DIGITS.get(word, word) for word in words) or text.strip()  # an answer such as "+" stays itself


def kind_of(answer: str) -> str:
    """The key in INSTRUCTIONS for a normalised answer to a question without choices."""
    return "yes/no" if answer in ("yes", "no") else "number" if re.fullmatch(_NUMBER, answer) else "text"


def parse(reply: str, kind: str, choices: Sequence[str] = ()) -> str | None:
    """The answer of this kind that `reply` gives, or None."""
    reply = _LEAD_IN.sub("", reply.strip())
    if kind == "choice":
        return _choice(reply, choices)
    words = normalize(reply).split()
    if kind == "yes/no":
        return words[0] if words and kind_of(words[0]) == kind else None
    if kind == "number":
        return next((word for word in words if kind_of(word) == kind), None)
    return normalize(reply.partition("\n")[0]) or None


def parse_list(reply: str, length: int) -> list[str] | None:
    """The items of the first "[x, x, ...]" in `reply`, or None unless there are exactly `length`."""
    match = re.search(r"\[([^\[\]]*)\]", reply)
    items = match[1].strip().rstrip(",").split(",") if match else []
    return items if len(items) == length else None


def _choice(reply: str, choices: Sequence[str]) -> str | None:
    letters = string.ascii_lowercase[: len(choices)]
    # A letter counts only when it stands alone or as a label: "A dog" is a dog, not choice A.
    label = re.match(r"\W*([A-Za-z])(?:[.):,\n]|\W*$)", reply)
    if label and label[1].lower() in letters:
        return label[1].lower()
    said = normalize(reply)
    texts = {letter: normalize(choice) for letter, choice in zip(letters, choices, strict=True)}
    named = [x for x, text in texts.items() if text == said]
    if not named:
        found = {x: f" {text} " for x, text in texts.items() if f" {text} " in f" {said} "}
        named = [x for x, text in found.items() if sum(text in other for other in found.values()) == 1]  # The longest.
    return named[0] if len(named) == 1 else None
