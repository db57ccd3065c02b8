"""The real SmolVLM-256M on real photos, through `vllm.LLM` and through `vllm serve`."""

import base64
import io
import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from sofa_kernels.hf import reuse_images

from .engines import RIG, SOFA, assert_matches, engine, sampling
from .models import SMOLVLM, TOLERANCE, Prompt, Reference, photo

QUESTION = "Which picture shows a cat?"


def chat(photos):
    return Prompt(f"<|im_start|>User:{'<image>' * len(photos)}{QUESTION}<end_of_utterance>\nAssistant:", photos)


@pytest.fixture(scope="module")
def smolvlm():
    reference = Reference(SMOLVLM, do_image_splitting=False)
    with reuse_images(reference.model):  # the vision tower is most of the cost
        yield reference


def test_llm_with_tiled_photos(smolvlm, monkeypatch):
    tiles = {"size": {"longest_edge": 1024}}  # four tiles and an overview for each photo
    monkeypatch.setattr(smolvlm, "processor_options", tiles)
    with engine(SMOLVLM, max_num_batched_tokens=1024, mm_processor_kwargs=tiles, **SOFA) as llm:
        (output,) = assert_matches(llm, smolvlm, [chat("BA")], sampling(4))
        (repeat,) = assert_matches(llm, smolvlm, [chat("BA")], sampling(4))
    assert len(output.prompt_token_ids) > repeat.num_cached_tokens > 10 * 64
    assert smolvlm.error(chat("BA"), output, sigma=0) > 100 * TOLERANCE


@pytest.fixture(scope="module")
def client():
    """`vllm serve` as users run it: the server, the engine and the worker are three processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = RIG | SOFA | {"host": "127.0.0.1", "port": port, "mm_processor_kwargs": {"do_image_splitting": False}}
    options |= {"max_num_batched_tokens": 256, "enable_prompt_tokens_details": True}
    command = ["vllm", "serve", SMOLVLM]
    for name, value in options.items():
        if isinstance(value, bool):
            command.append(f"--{name}" if value else f"--no-{name}".replace("_", "-"))
        else:
            command += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
            wait_until_ready(client, server)
            yield client
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)


def wait_until_ready(client, server):
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return client.models.list()
        except openai.APIConnectionError:
            time.sleep(1)
    pytest.fail("vllm serve did not start")


def complete(client, photos, **extra):
    content = []
    for letter in photos:
        photo(letter).save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content.append({"type": "image_url", "image_url": {"url": url}})
    return client.chat.completions.create(
        model=SMOLVLM,
        messages=[{"role": "user", "content": [*content, {"type": "text", "text": QUESTION}]}],
        temperature=0,
        max_tokens=3,
        logprobs=True,
        top_logprobs=20,
        extra_body={"return_token_ids": True, "return_tokens_as_token_ids": True, **extra},
    )


def served_error(reference, photos, response, **sofa):
    (choice,) = response.choices
    expected = reference.log_probs(chat(photos), response.prompt_token_ids + choice.token_ids, **sofa)
    error = max(
        abs(entry.logprob - float(row[int(entry.token.removeprefix("token_id:"))]))
        for row, step in zip(expected[-len(choice.token_ids) :], choice.logprobs.content, strict=True)
        for entry in step.top_logprobs
    )
    print(f"largest error {error:.1e}")
    return error


def test_serve(client, smolvlm):
    with ThreadPoolExecutor() as pool:
        requests = {photos: pool.submit(complete, client, photos) for photos in ("BA", "BC", "ABCD", "BCA", "B")}
    with pytest.raises(openai.BadRequestError, match=r"Raise max_num_batched_tokens \(now 256\)"):
        requests.pop("ABCD").result()
    for photos, request in requests.items():
        assert served_error(smolvlm, photos, request.result()) < TOLERANCE

    repeat = complete(client, "BA")
    assert repeat.usage.prompt_tokens_details.cached_tokens >= 128
    assert served_error(smolvlm, "BA", repeat) < TOLERANCE
    assert served_error(smolvlm, "BA", complete(client, "BA", vllm_xargs={"sofa_sigma": 1}), sigma=1) < TOLERANCE
