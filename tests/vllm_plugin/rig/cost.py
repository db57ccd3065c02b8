"""What the plugin costs on requests that it does not change: two engines in one process, timed in turns.

The tiny model is the worst case, since a step takes least time on it. `run cost MODEL` times another.
"""

import statistics
import sys
import tempfile
import time

from .engines import SOFA, engine, sampling
from .models import ask, save_tiny_smolvlm

SECONDS = 10  # for each workload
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
            print(
                f"{name}: stock {1e3 * statistics.median(seconds):.1f} ms, plugin {median:+.1%} "
                f"(quartiles {low:+.1%} to {high:+.1%}, {len(rounds)} rounds)"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else save_tiny_smolvlm(folder))
