"""The `--plot` option."""

import argparse
from pathlib import Path

_FORMATS = (".png", ".svg", ".pdf", ".jpg")


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"also draw to FILE ({', '.join(_FORMATS)})")


def check(path: Path | None) -> None:
    """Fail now, and not after a long run, if the plot could not be written."""
    if path is None:
        return
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir():
        raise ValueError(f"--plot must be a {', '.join(_FORMATS)} file in a folder that exists, got {str(path)!r}")
    import matplotlib  # noqa: F401
