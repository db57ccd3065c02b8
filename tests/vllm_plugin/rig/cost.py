"""What the plugin costs on requests that it does not change: two engines in one process, timed in turns.

The tiny model is the worst case, since a step takes least time on it. `run cost MODEL` times another.
"""

import cProfile
import pstats
import statistics
import sys
import tempfile
import time

import sofa_kernels

from .engines import SOFA, engine, sampling
from .models import ask, save_tiny_smolvlm

SECONDS = 7  # for each workload
WORKLOADS = {
    "one text request": [ask("")],
    "16 text requests": [ask("", f"Count to {number}.") for number in range(16)],
    "4 one-image requests": [ask(photo) for photo in "ABCD"],
}


def timed(llm, inputs):
    llm.reset_prefix_cache()
    began = time.perf_counter()
    llm.generate(inputs, sampling(8), use_tqdm=False)
    return time.perf_counter() - began


def own_seconds(llm, inputs):
    """The time in this package's functions. It resolves what the comparison cannot, though the profiler inflates it."""
    with cProfile.Profile() as profile:
        timed(llm, inputs)
    entries = pstats.Stats(profile).stats.items()
    return sum(own for (file, *_), (_, _, own, *_) in entries if file.startswith(sofa_kernels.__path__[0]))


def main(model):
    options = {"mm_processor_kwargs": {"do_image_splitting": False}}
    with engine(model, **options) as stock, engine(model, **options, **SOFA) as plugin:
        for name, prompts in WORKLOADS.items():
            inputs = [prompt.for_vllm() for prompt in prompts]
            for llm in (stock, plugin):
                timed(llm, inputs)
            rounds, deadline = [], time.monotonic() + SECONDS
            while len(rounds) < 5 or time.monotonic() < deadline:
                first, second, third, fourth = (timed(llm, inputs) for llm in (stock, plugin, plugin, stock))
                rounds.append(((first + fourth) / 2, (second + third) / (first + fourth) - 1))
            seconds, costs = zip(*rounds, strict=True)
            low, median, high = statistics.quantiles(costs, n=4)
            baseline, own = statistics.median(seconds), own_seconds(plugin, inputs)
            print(
                f"{name}: stock {1e3 * baseline:.1f} ms, plugin {median:+.1%} "
                f"(quartiles {low:+.1%} to {high:+.1%}, {len(rounds)} rounds), own code {own / baseline:.2%}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else save_tiny_smolvlm(folder))
