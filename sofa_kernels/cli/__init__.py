"""The `sofa-kernels` command. Each module here registers its own subcommands."""

import argparse
import sys
from collections.abc import Sequence

from . import bench, check, evaluate, run

COMMANDS = [
    run,
    evaluate,
    check,
    bench,
]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sofa-kernels", description="SoFA attention and VDD decoding.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in COMMANDS:
        module.register(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (ValueError, TypeError, OSError, ImportError) as error:
        if sys.flags.dev_mode:  # `python -X dev -m sofa_kernels` shows the traceback.
            raise
        print(f"sofa-kernels: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
