"""The runner's shortcuts give what plain calls of the model give."""

import copy
import math
import shutil
from itertools import permutations

import pytest
import torch

from sofa_kernels import hf
from sofa_kernels.evaluation import Contrast, Example, Runner, orders, pope, positions, pqa, robustness, sweep, tune
from sofa_kernels.evaluation.decoding import GREEDY, Setting, decode

from ..hf.tiny import tiny_inputs, tiny_model


def generate(runner, images, text, **options):
    inputs = hf.chat_inputs(runner.model, runner.processor, text, [hf.open_image(image) for image in images])
    tokens = runner.model.generate(**inputs, max_new_tokens=runner.max_new_tokens, **options)
    return runner.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


@pytest.fixture
def calls(smolvlm):
    """The shape of the input to each call of the decoder."""
    shapes = []
    layer = smolvlm[0].model.text_model.layers[0].mlp
    with layer.register_forward_hook(lambda module, args, output: shapes.append(output.shape[:2])):
        yield shapes


def test_tune_replies_as_generate_does(runner, pictures):
    example = Example(tuple(pictures[:3]), "Is there a cat?", "yes")
    expected = []
    for sigma in (0, 0.25, 0.5, 0.75, 1):
        with hf.enable_sofa(runner.model, sigma):
            expected.append(generate(runner, example.images, runner.prompt(example)))
    assert [row["reply"] for row in tune(runner, [example]).predictions] == expected
    assert len(set(expected)) > 1


@pytest.mark.parametrize("batches", [[12], [5, 5, 2]])
def test_robustness_replies_as_generate_does(runner, pictures, calls, monkeypatch, batches):
    example = Example(tuple(pictures[:3]), "Is there a cat?", "yes")
    length = runner.inputs(example.images, runner.prompt(example))["input_ids"].shape[1]
    monkeypatch.setattr(orders, "_BATCH_TOKENS", batches[0] * length + length - 1)
    predictions = robustness(runner, [example], sigmas=[0, 1], orders=7).predictions
    assert [rows for rows, tokens in calls if tokens > 1] == batches
    assert [row["reply"] for row in predictions[12:]] == [row["reply"] for row in predictions[:2]]
    for sigma in (0, 1):
        with hf.enable_sofa(runner.model, sigma):
            expected = [generate(runner, order, runner.prompt(example)) for order in permutations(example.images)]
        replies = [row["reply"] for row in predictions[sigma:12:2]]
        assert replies[0] == expected[0] and sorted(replies) == sorted(expected)


@pytest.mark.parametrize("reference", ["none", "both", "zeros"])
def test_a_contrast_replies_as_enable_vdd_does(runner, pictures, reference):
    contrast = Contrast(reference, alpha=2, beta=0.01)
    with hf.enable_vdd(runner.model, processor=runner.processor, **vars(contrast)):
        expected = generate(runner, pictures[:1], "What?")
    assert runner.reply(pictures[:1], "What?", contrast=contrast) == [expected] != runner.reply(pictures[:1], "What?")


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "qwen3_5", "gemma3"])
def test_each_setting_continues_its_own_tokens(family):
    model, inputs = tiny_model(family), tiny_inputs(family, (2,))
    settings = [GREEDY, *[Setting(temperature=50, top_k=3)] * 16, Setting(top_p=1e-6)]
    greedy = model.generate(**inputs, max_new_tokens=4)[0, -4:].tolist()
    stop = hf.prefill(model, inputs).logits[0].topk(3).indices[2].item()
    drawn = decode([hf.prefill(model, inputs)], settings, None, 4, [stop], seed=0)
    assert drawn[0] == drawn[-1] == greedy[: [*greedy, stop].index(stop)]
    assert len(set(map(tuple, drawn))) > 4 and [] in drawn
    for tokens in set(map(tuple, drawn)):
        alone = hf.prefill(model, inputs)
        for token in [*tokens, stop][:4]:
            assert token in alone.logits[0].topk(3).indices
            alone.step(torch.tensor([token]))


def test_broken_logits_raise(runner, pictures):
    stream = runner.prefill(runner.inputs(pictures[:1], "What?"))
    stream.logits[0, 5] = math.nan
    with pytest.raises(ValueError, match="not finite"):
        runner.finish([stream], 2)


def test_a_sweep_prefills_once_an_example(runner, pictures, calls):
    sweep(runner, [Example((picture,), "How many?", "1") for picture in pictures[:2]])
    assert [rows for rows, length in calls if length > 1] == [1, 1]
    assert len(calls) == 2 * runner.max_new_tokens and max(rows for rows, _ in calls) < 50


def test_each_image_is_encoded_once(runner, pictures):
    examples = [Example(tuple(pictures[:3]), "Is it?", "yes")]
    tune(runner, examples)
    robustness(runner, examples, orders=3)
    assert runner.images.encoded == 3


def test_pqa_equals_whole_prompts_and_the_dense_attention_matrix(smolvlm, runner, pictures):
    shown = [Example((picture,), "Is there a cat?", "yes") for picture in pictures[:3]]
    head = "Image 1: <image>\nImage 2: <image>\nImage 3: <image>\nNow look"
    sofa = {"sigma": 1.0, "layers": "all"}
    with hf.enable_sofa(runner.model, **sofa):
        texts = [f"{head} only at image {n}. Is there a cat?\nAnswer yes or no." for n in (1, 2, 3)]
        expected = [generate(runner, pictures[:3], text) for text in texts]
    replies, attention = positions._ask(runner, shown, sofa, one_at_a_time=True)
    assert replies == expected

    eager = copy.deepcopy(smolvlm[0])
    eager.set_attn_implementation("eager")
    text = f"{head} at each of the 3 images. Is there a cat?\nAnswer yes or no.\nList the answers as [x, x, x]."
    inputs = runner.inputs(pictures[:3], text)
    row = eager(**inputs, output_attentions=True).attentions[-1][0, :, -1].mean(0)
    by_image = row[inputs["input_ids"][0] == eager.config.image_token_id].view(3, -1).sum(1).tolist()
    assert positions._ask(runner, shown, None, one_at_a_time=False)[1] == pytest.approx(by_image, rel=1e-4)
    assert attention != pytest.approx(by_image, rel=1e-2)
    assert runner.model.config.text_config._attn_implementation == "sdpa"


def test_pope_equals_calibrate_labels_and_encodes_each_noisy_image_once(runner, pictures):
    examples = [Example((pictures[0],), f"Is there a {name}?", "yes") for name in ("cat", "dog")]
    report = pope(runner, examples, contrast=Contrast("both"), prior_questions=1)
    inputs = runner.inputs(pictures[:1], runner.prompt(examples[0]))
    assert runner.images.encoded == 5  # The photo, VCD's version of it, noise, zeros and ones.
    plain, vdd = (
        hf.calibrate_labels(runner.model, inputs, ["yes", "no"], "both", runner.processor, vdd) for vdd in (False, True)
    )
    got = {row["method"]: row["probability of yes"] for row in report.predictions[:5]}
    assert [got[method] for method in ("plain", "calibration", "VDD", "VDD + calibration")] == pytest.approx(
        [probs[0, 0].item() for probs in (plain.raw, plain.calibrated, vdd.raw, vdd.calibrated)], abs=1e-5
    )

    [bare] = hf.reference_inputs(runner.model, inputs, "none", runner.processor)
    best, token = runner.model(**bare).logits[0, -1].softmax(0).topk(100)
    words = [runner.processor.decode([index]).strip().casefold() for index in token]
    expected = best[[word == words[0] for word in words]].sum().item()
    row = pope(runner, examples[:1]).tables["top answers with no real image"][0]
    assert row["first token (%)"][words[0]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("measure", "options", "count"),
    [
        (robustness, {"orders": 2}, 2),
        (pqa, {"sizes": [2], "shuffles": 0}, 1),
        (pope, {"temperature": 1, "prior_questions": 1}, 1),
        (sweep, {"contrast": Contrast("vcd")}, 1),
    ],
)
def test_an_interrupted_run_resumes_with_nothing_lost(smolvlm, pictures, tmp_path, calls, measure, options, count):
    examples = [Example(tuple(pictures[i : i + count]), "Is it?", "yes") for i in range(2)]

    def run(store):
        calls.clear()
        return measure(Runner(*smolvlm, store=store, max_new_tokens=2, progress=False), examples, **options)

    def interrupt(*_):
        if len(calls) > total // 2:
            raise KeyboardInterrupt

    unbroken, total = run(None), len(calls)
    with smolvlm[0].lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run(tmp_path / "store")
    assert run(tmp_path / "store") == unbroken and 0 < len(calls) < 0.75 * total
    assert run(tmp_path / "store") == unbroken and not calls


def test_the_store_never_answers_for_another_model_or_image(smolvlm, pictures, tmp_path, calls):
    model, processor = smolvlm
    image = shutil.copy(pictures[0], tmp_path / "photo.png")

    def computes(model=model, processor=processor, **options):
        calls.clear()
        Runner(model, processor, store=tmp_path / "store", **{"max_new_tokens": 1} | options).reply([image], "What?")
        return bool(calls)

    assert computes() and not computes()
    trained, tiled = copy.deepcopy(model), copy.copy(processor)
    assert not computes(trained)
    trained.lm_head.weight.data[123, 4] += 1e-3
    tiled.image_processor = copy.deepcopy(processor.image_processor)
    tiled.image_processor.do_image_splitting = True
    assert computes(trained) and computes(processor=tiled) and computes(max_new_tokens=2)
    shutil.copy(pictures[1], image)
    assert computes()


def test_a_store_that_is_another_file_is_left_alone(write):
    path = write("precious text")
    with pytest.raises(OSError, match="cannot keep results in store="):
        Runner(pytest.fail, store=path)
    assert path.read_text() == "precious text\n"


def test_a_model_that_is_already_switched_is_refused(runner, pictures):
    with hf.enable_sofa(runner.model), pytest.raises(ValueError, match="already on"):
        tune(runner, [Example(tuple(pictures[:2]), "Is it?", "yes")])


@pytest.mark.gpu
def test_every_measurement_runs_on_a_gpu(smolvlm, pictures):
    runner = Runner(copy.deepcopy(smolvlm[0]).cuda(), smolvlm[1], max_new_tokens=3, progress=False)
    example = Example(tuple(pictures[:3]), "Is it?", "yes")
    with hf.enable_sofa(runner.model, 0.5):
        expected = generate(runner, example.images, runner.prompt(example))
    assert tune(runner, [example]).predictions[2]["reply"] == expected
    singles = [Example((picture,), "Is it?", "yes") for picture in pictures[:2]]
    reports = [pqa(runner, singles, sizes=[2]), pope(runner, singles), sweep(runner, singles, contrast=Contrast("vcd"))]
    assert [len(report.predictions) for report in reports] == [40, 10, 100]
