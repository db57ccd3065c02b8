"""Build, test, tune and benchmark on a GPU in under eight minutes, offline, into one results file.

Run it from the repository root as `python -m benchmarks.gpu_report`. Each step is a process of its own with a time
limit, so a crash or a hang costs that step only. The file is rewritten after every step.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TOTAL_SECONDS = 450  # With a few seconds for each step to stop, under eight minutes.
_LOG_CHARACTERS = 20_000


@dataclass
class Step:
    name: str
    command: list[str]
    seconds: float  # Its share of the total. Time that a step does not use passes to the next.
    environment: dict[str, str] = field(default_factory=dict)


def steps(dry_run: bool) -> list[Step]:
    python, quick = sys.executable, ["--quick"] if dry_run else []
    tool = [python, "-m", "sofa_kernels"]
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "tests/attention", "tests/decoding"]
    if dry_run:
        tests = sanitized = [*pytest, "-k", "check_values or test_gpu"]
    else:
        tests = [*pytest, "-m", "not slow", "--ignore", "tests/attention/test_compile.py", "-n", "auto"]
        sanitized = [*pytest, "-m", "not slow", "-k", "under_the_sanitizer or (every_team_size and native)"]
    # Without torch's caching allocator each tensor is an allocation of its own, whose edges the sanitizer can see.
    memcheck = ["compute-sanitizer", "--error-exitcode", "1", *sanitized]
    return [
        Step("build", [python, "setup.py", "build_ext", "--inplace"], 45),
        Step("check", [*tool, "check"], 25),
        Step("tests", tests, 95, {"OMP_NUM_THREADS": "1"}),
        Step("tile sweep", [python, "-m", "benchmarks.tile_sweep", *quick], 55, _interpreter(dry_run)),
        Step("attention", [*tool, "bench", "attention", "--json", "--seconds", "0.1", *quick], 110),
        Step("decoding", [*tool, "bench", "decoding", "--json", "--seconds", "0.1", *quick], 55),
        Step("model", [*tool, "bench", "model", "--json", *quick], 55, {"HF_HUB_OFFLINE": "1"}),
        Step("sanitizer", memcheck, 30, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
    ]


def _interpreter(on: bool) -> dict[str, str]:
    return {"TRITON_INTERPRET": "1"} if on else {}


def run_step(step: Step, seconds: float | None) -> dict[str, Any]:
    """Run a step, keeping the JSON lines that it printed as results and the rest as its log."""
    record: dict[str, Any] = {"name": step.name, "command": " ".join(step.command).replace(sys.executable, "python")}
    if not shutil.which(step.command[0]):
        return record | {"status": "missing"}
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = "failed" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            status = "out of time"
            process.send_signal(signal.SIGINT)  # pytest then names the tests that have failed so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its workers too, which would hold the GPU.
            process.wait()
        output.seek(0)
        lines = output.read().splitlines()
    results, log = [], []
    for line in lines:
        try:
            results.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            log.append(line)
    elapsed = round(time.monotonic() - began, 1)
    return record | {"status": status, "seconds": elapsed, "results": results, "log": "\n".join(log)[-_LOG_CHARACTERS:]}


def report(chosen: list[Step], path: Path, total_seconds: float | None) -> list[dict[str, Any]]:
    records, spare = [], 0.0
    for step in chosen:
        seconds = total_seconds and spare + total_seconds * step.seconds / sum(other.seconds for other in chosen)
        records.append(run_step(step, seconds))
        spare = max(0, (seconds or 0) - records[-1].get("seconds", 0))
        path.write_text(json.dumps(records, indent=1))
        print(f"{step.name}: {records[-1]['status']}", flush=True)
    return records


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes and no time limit, for a CPU")
    parser.add_argument("--steps", nargs="+", choices=[step.name for step in steps(False)], help="default: all")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="shared among the steps")
    arguments = parser.parse_args()
    chosen = [step for step in steps(arguments.dry_run) if not arguments.steps or step.name in arguments.steps]
    records = report(chosen, arguments.output, None if arguments.dry_run else arguments.seconds)
    return int(any(record["status"] not in ("ok", "missing") for record in records))


if __name__ == "__main__":
    sys.exit(main())
