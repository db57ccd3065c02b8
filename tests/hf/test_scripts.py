"""Things that working scripts do around `generate`, with SoFA or VDD added."""

import functools

import pytest
import torch
import transformers as tf

from sofa_kernels.hf import enable_sofa, enable_vdd, prefill, reference_inputs

from .oracle import assert_close, contrast, generate, step_logits, text_inputs
from .test_vdd import expected_logits
from .tiny import ENCODES_FIRST, PAD, UNK, VOCAB, text, tiny_example, tiny_model

pytestmark = pytest.mark.usefixtures("no_grad")
SCORED = {"output_scores": True, "return_dict_in_generate": True}


@pytest.fixture
def model():
    return tiny_model("llava")


@pytest.fixture
def example():
    return tiny_example("llava", (1, 1))


@pytest.mark.parametrize("pad_in_call", [False, True])
def test_padding_that_generate_infers_stays_out_of_the_reference(model, example, pad_in_call):
    inputs = example.inputs | {"attention_mask": None}
    if pad_in_call:
        model.generation_config.pad_token_id, inputs["pad_token_id"] = None, PAD
    with enable_vdd(model):
        tokens, logits = generate(model, inputs)
    assert_close(logits, expected_logits("llava", example, tokens))


def test_a_pad_token_that_also_ends_turns_is_text(model):
    model.generation_config.eos_token_id = [PAD, 9]
    assert reference_inputs(model, {"input_ids": torch.tensor([[1, PAD, 5]])})[0]["input_ids"].tolist() == [[1, PAD, 5]]


def test_the_reference_starts_beside_the_prompt(model, example):
    """A model whose first weights are offloaded gives "meta" as its device."""
    assert reference_inputs(model.to("meta"), example.inputs)[0]["input_ids"].is_cpu


@pytest.mark.parametrize("separate_passes", [False, True])
def test_a_forward_that_reuses_its_output_buffer_as_cuda_graphs_do(model, example, separate_passes):
    buffers = {}
    model.lm_head.register_forward_hook(lambda _, args, out: buffers.setdefault(out.shape, out).copy_(out))
    with enable_vdd(model, "both", unk_token_id=UNK):
        tokens, logits = generate(model, example.inputs, output_hidden_states=separate_passes)
    references = [step_logits("llava", text_inputs(rows), tokens) for rows in (example.none, example.unk)]
    assert_close(logits, contrast(step_logits("llava", example.inputs, tokens), references))


@pytest.mark.parametrize("ban", [-torch.inf, -1e9])
def test_a_rule_of_the_users_that_bans_every_kept_token(model, example, ban):
    log_probs = step_logits("llava", example.inputs, torch.ones(2, 1).long())[:, 0].log_softmax(1)
    ranked = log_probs.sort(descending=True)
    penalty = torch.zeros(2, VOCAB).scatter(1, ranked.indices[:, :1], ban)
    with enable_vdd(model, beta=1.0):
        output = model.generate(
            **example.inputs, max_new_tokens=1, logits_processor=[lambda _, scores: scores + penalty], **SCORED
        )
    assert torch.equal(output.sequences[:, -1], ranked.indices[:, 1])
    assert_close(output.scores[0].amax(1), ranked.values[:, 1])


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("do_sample", [False, True])
def test_more_beams_than_the_cutoff_leaves_answers(model, do_sample, length_penalty):
    inputs = tiny_example("llava", (1,)).inputs
    options = {"num_beams": 3, "num_return_sequences": 3, "do_sample": do_sample, "length_penalty": length_penalty}
    with enable_vdd(model, beta=1.0):
        only = generate(model, inputs, 3)[0][0].tolist()
        answers = model.generate(**inputs, max_new_tokens=6, eos_token_id=only[-1], **options)
    assert answers[:, inputs["input_ids"].shape[1] :].tolist() == [only] * 3


def test_every_returned_beam_has_its_own_score(model, example):
    with enable_vdd(model, beta=0.01):
        output = model.generate(**example.inputs, max_new_tokens=3, num_beams=2, num_return_sequences=2, **SCORED)
    tokens = output.sequences[1::2, -3:]
    log_probs = expected_logits("llava", example, tokens, beta=0.01).log_softmax(-1)
    assert_close(output.sequences_scores[1::2], log_probs.gather(2, tokens[..., None]).mean((1, 2)))


def test_dynamic_rope_past_the_trained_length_does_not_stretch_the_reference():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    config = tf.LlamaConfig(**text(eos_token_id=None, max_position_embeddings=8, rope_parameters=rope))
    model = tf.AutoModelForCausalLM.from_config(config).eval()
    with enable_vdd(model, beta=0):
        tokens, logits = generate(model, {"input_ids": torch.arange(4, 24)[None], "reference_ids": [[1, 5]]})
    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [int(tokens[0, len(ids) - 20])]}
    reference = model(torch.cat([torch.tensor([[1, 5]]), tokens[:, :-1]], 1)).logits[:, 1:]
    assert_close(logits, 2 * generate(model, {"input_ids": torch.arange(4, 24)[None]}, **forced)[1] - reference)


@pytest.mark.skipif(tf.Gemma2Model._supports_sdpa is False, reason="this version keeps Gemma 2 off SDPA")
@pytest.mark.parametrize("enable", [functools.partial(enable_sofa, sigma=0), enable_vdd], ids=["sofa", "vdd"])
def test_a_softcap_that_the_stock_attention_ignores(example, enable):
    """Older versions run Gemma 2, and so PaliGemma 2, on SDPA, which has no softcap."""
    model = tiny_model("llava_gemma2")
    model.set_attn_implementation("sdpa")
    stock = model(**example.inputs).logits[:, -1]
    with enable(model):
        assert_close(model(**example.inputs).logits[:, -1], stock)


def test_vdd_is_never_skipped_without_a_sign(model, example):
    looked_up_early = model.generate
    with enable_vdd(model):
        with pytest.raises(ValueError, match="look it up after enable_vdd"):
            looked_up_early(**example.inputs, max_new_tokens=2)
        model.prepare_inputs_for_generation = functools.partial(type(model).prepare_inputs_for_generation, model)
        with pytest.raises(ValueError, match="was replaced after enable_vdd"):
            generate(model, example.inputs)
    model.generate = tiny_model("llava").generate
    with enable_vdd(model), pytest.raises(ValueError, match="VDD did not run"):
        generate(model, example.inputs)


def test_the_language_model_inside_instructblip_stays_plain():
    model, inputs = tiny_model("instructblip"), text_inputs([[1, 5, 6]])
    with enable_vdd(model):
        assert_close(prefill(model, inputs).logits, model.language_model(**inputs).logits[:, -1])


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_generating_in_the_midst_of_training_with_gradient_checkpointing(model, example):
    model.train().gradient_checkpointing_enable()
    with enable_vdd(model):
        if not ENCODES_FIRST:  # These versions drop the cache even where no gradient is taken.
            with pytest.raises(ValueError, match=r"model\.eval\(\)"):
                generate(model, example.inputs, use_cache=False)
            model.eval()
        tokens, logits = generate(model, example.inputs, use_cache=False)
    assert_close(logits, expected_logits("llava", example, tokens))


def test_removal_keeps_what_others_have_wrapped_since(model, example):
    stock = generate(model, example.inputs)[1]
    with enable_sofa(model), enable_vdd(model):
        theirs = functools.partial(model.generate), functools.partial(model.lm_head.forward)
        model.generate, model.lm_head.forward = theirs
    assert (model.generate, model.lm_head.forward) == theirs
    assert torch.equal(generate(model, example.inputs)[1], stock)
    with enable_vdd(model):
        tokens, logits = generate(model, example.inputs)
    assert_close(logits, expected_logits("llava", example, tokens))


def test_inference_mode_and_a_cast_after_enabling(model):
    example = tiny_example("llava")
    with enable_sofa(model), enable_vdd(model), torch.inference_mode():
        tokens, logits = generate(model.double(), example.inputs)
    plain = step_logits("llava", example.inputs, tokens, example.image_ids, 0.5)
    assert_close(logits, contrast(plain, [step_logits("llava", text_inputs(example.none), tokens)]))
