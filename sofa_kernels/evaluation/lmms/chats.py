"""An lmms-eval request as a transformers chat, with in-context examples that keep their images."""

import random
from collections import Counter
from typing import Any

from ...hf.loading import IMAGE_MARK, chat_content

Message = dict[str, Any]


def chat_for(task: Any, split: str, doc_id: int, shots: int, answer_column: str | None, seed: int) -> list[Message]:
    """lmms-eval's own few-shot context is text only, and is left out of tasks with images, so it is made here."""
    if task.config.doc_to_visual is not None or task.config.doc_to_messages is not None:
        shots = shots or task.config.num_fewshot or 0
    messages = _messages(task, task.dataset[split][doc_id])
    if not shots:
        return messages
    source = task.config.fewshot_split or split
    others = [index for index in range(len(task.dataset[source])) if (source, index) != (split, doc_id)]
    if shots > len(others):
        raise ValueError(f"shots is {shots}, but split {source!r} of {task.config.task} has {len(others)} to draw from")
    chat = [message for message in messages if message["role"] == "system"]
    for index in random.Random(f"{seed} {doc_id}").sample(others, shots):
        doc = task.dataset[source][index]
        chat += [message for message in _messages(task, doc) if message["role"] != "system"]
        chat.append({"role": "assistant", "content": [{"type": "text", "text": _answer(task, doc, answer_column)}]})
    return chat + [message for message in messages if message["role"] != "system"]


def _answer(task: Any, doc: dict[str, Any], column: str | None) -> str:
    """Of several annotators' answers, the commonest."""
    answer = task.doc_to_target(doc) if column is None else doc.get(column)
    # A doc_to_target that names no column comes back as that name.
    if answer in (None, "", []) or (column is None and answer == task.config.doc_to_target):
        raise ValueError(
            f"{task.config.task} gives no answer for an in-context example; set shot_answer to one of {list(doc)}"
        )
    answers = answer if isinstance(answer, list) else [answer]
    return Counter(str(a["answer"] if isinstance(a, dict) else a) for a in answers).most_common(1)[0][0]


def _messages(task: Any, doc: dict[str, Any]) -> list[Message]:
    return [{"role": message["role"], "content": _content(message["content"])} for message in task.doc_to_messages(doc)]


def _content(parts: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(parts, str):
        parts = [{"type": "text", "text": parts}]
    text = "".join(part["text"] for part in parts if part["type"] == "text")
    images = [part["url"] for part in parts if part["type"] == "image"]
    if images and text.count(IMAGE_MARK) == len(images) and all(part["type"] in ("text", "image") for part in parts):
        return chat_content(text, images)
    return [_part(part) for part in parts]


def _part(part: dict[str, Any]) -> dict[str, Any]:
    kind = part["type"]
    if kind == "text":
        return {"type": "text", "text": part["text"].replace(IMAGE_MARK, "")}
    clipped = isinstance(part["url"], dict) or any(part.get(end) is not None for end in ("start_time", "end_time"))
    if kind not in ("image", "video") or clipped:
        raise ValueError(f"the sofa_kernels model takes text, images and whole videos, but this task has {part!r}")
    return {"type": kind, kind: part["url"]}
