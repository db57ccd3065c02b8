"""Label probabilities and their calibration, and the streams that compute them."""

import pytest
import torch

from sofa_kernels import hf

from .oracle import assert_close, step_logits, text_inputs
from .tiny import UNK, tiny_example, tiny_model


class Letters:
    """A tokenizer with one token a character."""

    unk_token_id = UNK

    @staticmethod
    def encode(text, add_special_tokens):
        return [ord(letter) - 28 for letter in text]


def probability(family, inputs, text, **sofa):
    tokens = torch.tensor(Letters.encode(text, False)).expand(len(inputs["input_ids"]), -1)
    log_probs = step_logits(family, inputs, tokens, **sofa).double().log_softmax(-1)
    return log_probs.gather(2, tokens[..., None]).sum((1, 2)).exp()


def oracle(family, inputs, spellings, **sofa):
    sums = [sum(probability(family, inputs, text, **sofa) for text in label) for label in spellings]
    return torch.stack(sums, 1).log().float()


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl", "qwen3_5", "paligemma", "instructblip_t5"])
def test_labels_of_several_tokens(family):
    model, inputs = tiny_model(family), tiny_example(family, (1, 1)).inputs
    labels = [["cat", "car"], ["c4"], ["x"]]
    assert_close(hf.label_log_probs(model, inputs, labels, Letters), oracle(family, inputs, labels))


def test_spellings_are_summed_unless_they_are_another_label():
    model, inputs = tiny_model("llava"), tiny_example("llava").inputs
    cases = [["No", "no", "NO"], ["A"], ["us"], ["US"]]
    spellings = [[space + text for text in label for space in ("", " ")] for label in cases]
    assert_close(
        hf.label_log_probs(model, inputs, ["No", "A", "us", "US"], Letters), oracle("llava", inputs, spellings)
    )


def test_a_label_that_begins_another_gives_up_its_share():
    model, inputs = tiny_model("llava"), tiny_example("llava").inputs
    one, ten, hundred = (probability("llava", inputs, text) for text in ("1", "10", "100"))
    expected = torch.stack([one - ten, ten - hundred, hundred], 1).log().float()
    assert_close(hf.label_log_probs(model, inputs, [["1"], ["10"], ["100"]], Letters), expected)


def test_right_padding_gives_the_same_result():
    model, inputs = tiny_model("qwen2_5_vl"), tiny_example("qwen2_5_vl").inputs
    pads = int((inputs["attention_mask"][0] == 0).sum())
    names = ("input_ids", "attention_mask", "mm_token_type_ids")
    right = inputs | {name: torch.stack([inputs[name][0].roll(-pads), inputs[name][1]]) for name in names}
    with hf.enable_sofa(model):
        results = [hf.calibrate_labels(model, batch, [["ab"], ["c"]], processor=Letters) for batch in (inputs, right)]
    assert_close(*(result.calibrated for result in results))


@pytest.mark.parametrize("vdd", [False, True])
def test_calibration_under_sofa_ignores_enable_vdd(vdd):
    model, example, labels = tiny_model("llava"), tiny_example("llava"), [["a"], ["b"], ["c"], ["de"]]
    with hf.enable_sofa(model), hf.enable_vdd(model, alpha=5.0):
        result = hf.calibrate_labels(model, example.inputs, labels, "both", Letters, vdd=vdd, normalize="linear")
    main = oracle("llava", example.inputs, labels, image_ids=example.image_ids, sigma=0.5)
    references = torch.stack([oracle("llava", text_inputs(rows), labels) for rows in (example.none, example.unk)])
    if vdd:
        main = (2 * main - references.mean(0)).masked_fill(main.exp() < 0.1 * main.exp().amax(1, True), -torch.inf)
    ratio = main.softmax(1) / references.softmax(2).mean(0)
    assert_close(result.raw, main.softmax(1))
    assert_close(result.prior, references.softmax(2).mean(0))
    assert_close(result.calibrated, ratio / ratio.sum(1, True))


def test_check_values():
    result = hf.weigh_labels(torch.tensor([[0.08, 0.02]]).log(), [torch.tensor([[0.9, 0.1]]).log()])
    assert result.calibrated[0].tolist() == pytest.approx([0.248, 0.752], abs=1e-3)


@pytest.mark.parametrize("reference", hf.REFERENCES)
def test_every_reference_with_a_real_tokenizer(smolvlm, photos, reference):
    model, processor = smolvlm
    inputs = hf.chat_inputs(model, processor, "A cat?", [hf.open_image(photos["chelsea"])])
    result = hf.calibrate_labels(model, inputs, ["yes", "no"], reference, processor)
    assert_close(result.calibrated, (result.raw / result.prior).softmax(1))
    assert not torch.allclose(result.raw, result.prior)


@pytest.mark.parametrize("labels", ["yes", [], ["yes", ""], ["yes", 1], ["yes", " yes"], [[]]], ids=str)
def test_bad_labels(labels):
    with pytest.raises(ValueError, match="labels"):
        hf.label_log_probs(tiny_model("llava"), tiny_example("llava").inputs, labels, Letters)


@pytest.mark.parametrize("family", ["llava_next", "gemma3", "qwen2_5_vl", "qwen3_5"])
def test_streams_fork_select_and_take_several_tokens(family):
    model, example = tiny_model(family), tiny_example(family)
    tokens = torch.tensor([[5, 6, 7, 8, 9], [10, 11, 12, 13, 14]])
    expected = step_logits(family, example.inputs, tokens, example.image_ids, 0.5)
    with hf.enable_sofa(model):
        stream = hf.prefill(model, example.inputs)
        fork = stream.fork(2)
        assert_close(fork.step(tokens[:, :3].repeat_interleave(2, 0))[::2], expected[:, 3])
        fork.select(torch.tensor([3, 0]))
        assert_close(fork.step(tokens[:, 3].flip(0)).flip(0), expected[:, 4])
        assert_close(stream.step(tokens[:, 0]), expected[:, 1])
