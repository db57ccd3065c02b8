"""One shared engine for each model runner, on a tiny random SmolVLM. A photo takes about 92 tokens; a step has 384."""

from types import SimpleNamespace

import pytest

from .engines import SOFA, assert_matches, engine, generate, sampling, scheduler_of
from .models import TOLERANCE, Prompt, ask

LONG = "Once upon a time. " * 70


@pytest.fixture(scope="module", params=[(1, False), (2, True)], ids=["runner 1", "runner 2, async: the GPU default"])
def shared(request, tiny):
    version, is_async = request.param
    with engine(tiny.name, version, async_scheduling=is_async, num_gpu_blocks_override=72, **SOFA) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling == is_async
        yield llm


@pytest.fixture
def llm(shared):
    assert shared.reset_prefix_cache()
    yield shared
    scheduler = scheduler_of(shared)
    assert not (scheduler._images or scheduler._refused or scheduler._stalled)


def test_every_position_of_a_tiled_prompt(llm, tiny):
    prompt = ask("ABC")
    (output,) = assert_matches(llm, tiny, [prompt], sampling(prompt_logprobs=2))
    assert tiny.error(prompt, output, sigma=0) > 100 * TOLERANCE  # the comparison can tell SoFA from its absence


def test_a_mixed_batch(llm, tiny):
    prompts = [ask(""), ask("A"), ask("AB"), ask("", LONG), ask("DCBA", "", ""), ask("BB"), ask("AB"), ask("C", LONG)]
    assert_matches(llm, tiny, prompts)


def test_two_requests_alone_in_a_step(llm, tiny):
    assert_matches(llm, tiny, [ask("AB"), ask("CD")])


def test_chunks_that_would_end_inside_the_images(llm, tiny):
    assert_matches(llm, tiny, [ask("AB", LONG[:900], after=LONG), ask("CD", LONG, LONG[:400])])


def test_the_prefix_cache(llm, tiny):
    def cached(photos, sigma=0.5, **text):
        (output,) = assert_matches(llm, tiny, [ask(photos, LONG[:180], **text)], sampling(1, sigma), sigma=sigma)
        return output.num_cached_tokens, len(output.prompt_token_ids)

    system_prompt = 48
    assert cached("AC")[0] == 0
    assert cached("AB")[0] == system_prompt  # stock vLLM would reuse A as it looked before C
    hit, length = cached("AB")
    assert hit == (length - 1) // 16 * 16
    assert cached("AB", after=" Which is larger? " * 5)[0] >= hit - 16
    assert cached("AB", sigma=1)[0] == system_prompt
    assert cached("AB", between=" or ")[0] == system_prompt
    assert cached("A")[0] == system_prompt
    assert cached("ABC")[0] == system_prompt


@pytest.mark.parametrize("kept_blocks", [3, 7, 11, 13])
def test_a_cache_hit_that_ends_inside_an_image(llm, tiny, kept_blocks):
    prompt, pool = ask("ABC"), scheduler_of(llm).kv_cache_manager.block_pool
    generate(llm, [prompt], sampling(1))
    cached = sorted((block for block in pool.blocks if block.block_hash), key=lambda block: block.block_hash_num_tokens)
    pool.evict_blocks({block.block_id for block in cached[kept_blocks:]})
    (output,) = assert_matches(llm, tiny, [prompt], sampling(2))
    assert output.num_cached_tokens == 16 * kept_blocks


def test_each_request_has_its_own_sigma(llm, tiny):
    prompt, sigmas = ask("AB"), [0, 0.25, 1]
    outputs = generate(llm, [prompt] * 3, [sampling(2, sigma) for sigma in sigmas])
    for output, sigma in zip(outputs, sigmas, strict=True):
        assert tiny.error(prompt, output, sigma=sigma) < TOLERANCE


def test_preemption(llm, tiny, monkeypatch):
    scheduler, preempted = scheduler_of(llm), []
    preempt = scheduler._preempt_request
    monkeypatch.setattr(scheduler, "_preempt_request", lambda r, *a, **k: (preempted.append(r), preempt(r, *a, **k)))
    assert_matches(llm, tiny, [ask(photos) for photos in ("ABC", "BCD", "CDA", "DA")], sampling(36))
    assert preempted


def test_refused_requests_say_why_and_the_others_go_on(llm, tiny):
    prompts = [ask("ABCDA"), ask("AB"), Prompt("Hello"), ask("C")]
    too_large, good, bad_sigma, single = generate(llm, prompts, [sampling(), sampling(), sampling(sigma=2), sampling()])
    assert too_large.outputs[0].finish_reason == bad_sigma.outputs[0].finish_reason == "error"
    assert "Raise max_num_batched_tokens (now 384)" in too_large.outputs[0].stop_reason
    assert "sofa_sigma must be in [0, 1], got 2" in bad_sigma.outputs[0].stop_reason
    assert max(tiny.error(prompts[1], good), tiny.error(prompts[3], single)) < TOLERANCE
    assert generate(llm, prompts[:1])[0].outputs[0].finish_reason == "error"  # with nothing else to run


@pytest.mark.parametrize("before", ["", "Look."], ids=["waiting", "running"])
def test_a_request_that_needs_a_whole_step_is_not_starved(llm, tiny, before):
    large = ask("ABCD", before, "", "?")
    span = len(generate(llm, [ask("ABCD", "", "", "")], sampling(1))[0].prompt_token_ids)
    large = Prompt(large.text.replace("<image><image>", "<image>" + " a" * (384 - span) + "<image>", 1), "ABCD")

    core = llm.llm_engine
    for step in range(14):
        core.add_request(f"small {step}", ask("", f"Count to {step}").for_vllm(), sampling(5 if step else 16))
        if step == 2:
            core.add_request("large", large.for_vllm(), sampling(1))
        if done := [output for output in core.step() if output.request_id == "large" and output.finished]:
            break
    while core.has_unfinished_requests():
        core.step()
    assert done
    assert tiny.error(large, done[0]) < TOLERANCE


def test_a_queue_of_large_requests_does_not_hold_up_decoding(llm):
    core = llm.llm_engine
    core.add_request("decoding", ask("").for_vllm(), sampling(8))
    for photos in ("ABC", "BCD", "CDA", "DAB", "CBA", "BAD"):
        core.add_request(photos, ask(photos).for_vllm(), sampling(1))
    steps = []
    while core.has_unfinished_requests():
        if outputs := core.step():
            steps.append("decoding" in [output.request_id for output in outputs])
    assert all(steps[:8])


def test_requests_do_not_deadlock_over_the_encoder_cache(llm, tiny):
    """It holds four photos. Each request finds some of its own there, while a third party keeps both waiting."""
    core, scheduler = llm.llm_engine, scheduler_of(llm)
    for letter in "ABCa":
        generate(llm, [ask(letter)], sampling(1))
    prompts = {photos: ask(photos, "", "") for photos in ("ABCD", "abcd")}
    for name, prompt in prompts.items():
        core.add_request(name, prompt.for_vllm(), sampling(1))
    third_party = SimpleNamespace(
        request_id="third party", mm_features=list(scheduler.requests.values())[1].mm_features
    )
    assert scheduler.encoder_cache_manager.check_and_update_cache(third_party, 0)
    early = core.step()
    assert scheduler._stalled

    scheduler.encoder_cache_manager.free(third_party)
    outputs = early + [output for _ in range(8) for output in core.step()]
    core.abort_request(list(prompts))
    assert len(outputs) == 2
    assert max(tiny.error(prompts[output.request_id], output) for output in outputs) < TOLERANCE
