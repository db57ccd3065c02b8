"""What a run has finished, on disk and addressed by content, so that an interrupted run resumes."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def digest(*parts: Any) -> str:
    """A hash of JSON-like values and tensors."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_describe).encode()).hexdigest()


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), value.shape, hashlib.sha256(_bytes(value).cpu().numpy().data).hexdigest()]
    return str(value)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def weights_digest(model: torch.nn.Module) -> str:
    """Tells checkpoints apart by their values, since a folder keeps its name when it is trained further.

    Each tensor is reduced where it lies, by a wrapping integer sum, which no thread count or device can change.
    """
    sums: list[Any] = []
    for name, weight in model.named_parameters():
        sums.append((name, weight.dtype, weight.shape))
        if not weight.is_meta:  # offloaded weights have no values to read
            raw = _bytes(weight)
            whole = raw.numel() // 8 * 8
            words = raw[:whole] if raw.storage_offset() % 8 == 0 else raw[:whole].clone()
            sums.append((words.view(torch.int64).sum().item(), raw[whole:].tolist()))
    return digest(sums)


class Store:
    """JSON values by key in an SQLite file. Each is committed as soon as it exists; processes may share the file."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = path
        self._memory: dict[str, str] = {}
        if path is not None:
            self._execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value TEXT NOT NULL)")

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        """The value stored under `key`, which `compute` supplies the first time."""
        if key not in self._memory:
            rows = self._execute("SELECT value FROM results WHERE key = ?", key)
            value = rows[0][0] if rows else json.dumps(compute())
            if not rows:
                self._execute("INSERT OR IGNORE INTO results VALUES (?, ?)", key, value)
            self._memory[key] = value
        return json.loads(self._memory[key])

    def _execute(self, statement: str, *values: str) -> list[Any]:
        if self.path is None:
            return []
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
                return connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise OSError(f"cannot keep results in store={os.fspath(self.path)!r}: {error}") from error
