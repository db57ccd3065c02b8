"""enable_vdd with each reference and each way of decoding."""

import pytest
import torch
import transformers as tf

from sofa_kernels import hf
from sofa_kernels.hf import enable_sofa, enable_vdd, reference_inputs
from sofa_kernels.hf.references import vcd_signal

from .oracle import assert_close, contrast, generate, step_logits, text_inputs
from .tiny import CLOSE, ENCODES_FIRST, IMAGE, OPEN, PAD, UNK, VOCAB, text, tiny_example, tiny_model


def expected_logits(family, example, tokens, **strengths):
    reference = step_logits(family, text_inputs(example.none), tokens)
    return contrast(step_logits(family, example.inputs, tokens), [reference], **strengths)


@pytest.mark.parametrize("reference", hf.REFERENCES)
def test_every_reference_at_every_step(reference):
    model, example = tiny_model("idefics3"), tiny_example("idefics3")
    torch.manual_seed(1)
    pixels = example.inputs["pixel_values"]
    noise, real = torch.randn(pixels.shape), (pixels != 0).float()
    # Stock Idefics3 drops an all-zero tile as padding, so the nearest thing to zeros stands in.
    blanks = {"vcd": vcd_signal(500) ** 0.5 * pixels + (1 - vcd_signal(500)) ** 0.5 * noise, "noise": noise}
    blanks |= {"zeros": 1e-12, "ones": 1.0}
    rows = {"none": [example.none], "unk": [example.unk], "both": [example.none, example.unk]}
    if reference in rows:
        batches = [text_inputs(each) for each in rows[reference]]
    else:
        batches = [example.inputs | {"pixel_values": blanks[reference] * real}]

    torch.manual_seed(1)
    with enable_vdd(model, reference, unk_token_id=UNK):
        tokens, logits = generate(model, example.inputs)
    references = [step_logits("idefics3", batch, tokens) for batch in batches]
    assert_close(logits, contrast(step_logits("idefics3", example.inputs, tokens), references))


def test_vcd_check_value():
    assert (vcd_signal(500) ** 0.5, (1 - vcd_signal(500)) ** 0.5) == pytest.approx((0.8630, 0.5052), abs=1e-4)


def test_zeros_survive_half_precision():
    model, inputs = tiny_model("idefics3").half(), tiny_example("idefics3").inputs
    with enable_vdd(model, "zeros"):
        assert generate(model, inputs)[1].amax(-1).isfinite().all()


def test_gemma_keeps_the_newlines_of_the_text():
    image = [OPEN, *[IMAGE] * 4, CLOSE]
    # The processor's two newlines on each side join the template's one (109), and each other (110).
    inputs = {"input_ids": torch.tensor([[2, 50, 109, *image, 110, *image, 108, 51]])}
    assert reference_inputs(tiny_model("gemma3"), inputs)[0]["input_ids"].tolist() == [[2, 50, 107, 51]]


def test_equals_classifier_free_guidance_without_the_cutoff():
    model, example = tiny_model("llava"), tiny_example("llava", (2,))
    options = {"max_new_tokens": 5, "output_scores": True, "return_dict_in_generate": True}
    guided = model.generate(
        **example.inputs, **options, guidance_scale=1.5, negative_prompt_ids=torch.tensor(example.none)
    )
    with enable_vdd(model, alpha=0.5, beta=0):
        ours = model.generate(**example.inputs, **options)
    assert_close(torch.stack(ours.scores).log_softmax(-1), torch.stack(guided.scores).log_softmax(-1))


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl", "qwen3_5", "instructblip"])
def test_beams(family, cache):
    model, example = tiny_model(family), tiny_example(family, (1, 1))
    options = {"num_beams": 3, "length_penalty": 0.0, "output_scores": True, "return_dict_in_generate": True}
    with enable_vdd(model):
        output = model.generate(**example.inputs, max_new_tokens=5, cache_implementation=cache, **options)
    tokens = output.sequences[:, -5:]
    log_probs = expected_logits(family, example, tokens).log_softmax(-1)
    assert_close(output.sequences_scores, log_probs.gather(2, tokens[..., None]).sum((1, 2)))


def test_sampling_with_strengths_for_each_row():
    model, example = tiny_model("idefics3"), tiny_example("idefics3")
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": 2}
    with enable_vdd(model, alpha=torch.tensor([0.5, 2.0])) as handle:
        handle.beta = 0.05
        tokens, logits = generate(model, example.inputs, **options)
    assert not torch.equal(tokens[0], tokens[1])
    for copy in (0, 1):
        expected = expected_logits(
            "idefics3", example, tokens[copy::2], alpha=torch.tensor([[[0.5]], [[2.0]]]), beta=0.05
        )
        assert_close(logits[copy::2], expected)
        assert expected.gather(2, tokens[copy::2, :, None]).isfinite().all()


def test_streamers_and_stopping_rules():
    model, inputs = tiny_model("llava"), tiny_example("llava", (2,)).inputs
    streamed = []
    streamer = type("Streamer", (), {"put": staticmethod(streamed.append), "end": lambda _: streamed.append("end")})()
    with enable_vdd(model):
        tokens = generate(model, inputs, 6)[0][0].tolist()
        model.generate(**inputs, max_new_tokens=6, streamer=streamer, eos_token_id=tokens[3])
    assert torch.equal(streamed[0], inputs["input_ids"])
    assert [int(token) for token in streamed[1:-1]] == tokens[: tokens.index(tokens[3]) + 1]
    assert streamed[-1] == "end"


def test_penalties_come_after_the_contrast():
    model, example = tiny_model("llava"), tiny_example("llava")
    with enable_vdd(model):
        output = model.generate(
            **example.inputs, max_new_tokens=4, repetition_penalty=3.0, output_scores=True, return_dict_in_generate=True
        )
    expected = expected_logits("llava", example, output.sequences[:, -4:])
    for step, scores in enumerate(output.scores):
        assert_close(
            scores, tf.RepetitionPenaltyLogitsProcessor(3.0)(output.sequences[:, : step - 4], expected[:, step])
        )


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.5}], ids=str)
def test_when_every_kept_token_is_banned_the_best_allowed_one_is_taken(options):
    model, example = tiny_model("llava"), tiny_example("llava")
    ranked = step_logits("llava", example.inputs, torch.ones(2, 1).long())[:, 0].argsort(descending=True)
    banned = ranked[0, :3].tolist()
    with enable_vdd(model, beta=1.0):
        tokens, _ = generate(model, example.inputs, 1, suppress_tokens=banned, **options)
    assert tokens[:, 0].tolist() == [next(token for token in row if token not in banned) for row in ranked.tolist()]


def test_a_nan_row_raises_and_leaves_the_model_usable():
    model, inputs = tiny_model("llava"), tiny_example("llava", (1, 1)).inputs
    broken = inputs["pixel_values"].index_fill(0, torch.tensor(1), torch.nan)
    with enable_vdd(model):
        before = generate(model, inputs)[1]
        with pytest.raises(ValueError, match=r"rows \[1\]"):
            generate(model, inputs | {"pixel_values": broken})
        assert torch.equal(generate(model, inputs)[1], before)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_one_pass_a_step_and_short_references(attention, cache):
    model, example = tiny_model("idefics3", attention), tiny_example("idefics3", (3,))
    shapes, slots = [], []

    def record(module, args, kwargs):
        shapes.append(tuple(args[0].shape[:2]))
        slots[:] = [lane.cache.layers[0].keys.shape[2] for lane in kwargs.get("lanes", [])]

    model.get_decoder().layers[0].register_forward_pre_hook(record, with_kwargs=True)
    with enable_vdd(model, "both", unk_token_id=UNK):
        generate(model, example.inputs, 4, cache_implementation=cache)
    lengths = [example.image_ids.shape[1], len(example.none[0]), len(example.unk[0])]
    assert shapes == [(1, length) for length in lengths] + [(3, 1)] * 3
    assert all(length < used <= length + 4 for length, used in zip(lengths, slots, strict=True))


@pytest.mark.parametrize("family", ["llava_next", "gemma3", "paligemma"])
def test_our_kernels_stand_in_for_flash_or_flex_attention(family):
    model, example = tiny_model(family), tiny_example(family, (1, 1))
    model.config.text_config._attn_implementation = "flex_attention"
    with enable_vdd(model):
        tokens, logits = generate(model, example.inputs)
        with pytest.raises(ValueError, match="packed"):
            model.get_decoder()(torch.tensor([[5, 6, 7, 8]]), position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=True)
    assert_close(logits, expected_logits(family, example, tokens))
    assert model.config.text_config._attn_implementation == "flex_attention"


def test_only_generate_changes():
    model, inputs = tiny_model("llava"), tiny_example("llava").inputs
    stock = model(**inputs).logits
    with enable_vdd(model):
        assert torch.equal(model(**inputs).logits, stock)


@pytest.mark.parametrize(
    "options",
    [{"use_cache": False}, {"output_hidden_states": True}, {"prefill_chunk_size": 5}, {"min_new_tokens": 4}],
    ids=str,
)
def test_options_that_must_not_change_the_result(options):
    if "prefill_chunk_size" in options and not ENCODES_FIRST:
        pytest.skip("stock generate drops the images")
    model, example = tiny_model("llava"), tiny_example("llava")
    with enable_vdd(model):
        tokens, logits = generate(model, example.inputs, **options)
    assert_close(logits, expected_logits("llava", example, tokens))


def test_a_generation_config_object():
    model, example = tiny_model("llava"), tiny_example("llava")
    config = tf.GenerationConfig(max_length=example.image_ids.shape[1] + 3, cache_implementation="static")
    with enable_vdd(model):
        assert torch.equal(
            model.generate(example.inputs["input_ids"], config, **dict(list(example.inputs.items())[1:]))[:, -3:],
            generate(model, example.inputs, 3)[0],
        )


def test_a_text_only_prompt_is_only_cut_off():
    model, inputs = tiny_model("llava"), text_inputs([[1, 5, 6], [1, 7]])
    with enable_sofa(model), enable_vdd(model):
        tokens, logits = generate(model, inputs)
    plain = step_logits("llava", inputs, tokens)
    assert_close(logits, contrast(plain, [plain]))


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("config", [tf.LlamaConfig, tf.Phi3Config])
def test_any_language_model_takes_reference_ids(config, as_tensor):
    model = tf.AutoModelForCausalLM.from_config(config(**text(eos_token_id=None))).eval()
    embeddings, rows = torch.randn(2, 6, 32), [[1, 5, 6], [1, 7]]
    with enable_vdd(model):
        with pytest.raises(ValueError, match="reference_ids="):
            model.generate(inputs_embeds=embeddings)
        given = torch.tensor([[1, 5, 6], [1, 7, PAD]]) if as_tensor else rows
        tokens, logits = generate(model, {"inputs_embeds": embeddings, "reference_ids": given})
    main = model(inputs_embeds=torch.cat([embeddings, model.get_input_embeddings()(tokens[:, :-1])], 1)).logits[:, -4:]
    references = [
        model(torch.tensor([row + new[:-1]])).logits[:, -4:] for row, new in zip(rows, tokens.tolist(), strict=True)
    ]
    assert_close(logits, contrast(main, [torch.cat(references)]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens; unset it"),
        ({"custom_generate": print}, "custom_generate"),
        ({"reference_ids": [[5]]}, "one row for each of the 2 prompts"),
        ({"reference_ids": [[5], []]}, "row 1 of the reference has no tokens"),
        ({"reference_ids": [[5], [VOCAB]]}, "reference_ids must be in"),
        ({"reference_ids": torch.tensor([5, 6])}, "one row of token ids"),
    ],
)
def test_calls_that_are_refused(options, message):
    model = tiny_model("llava")
    with enable_vdd(model), pytest.raises(ValueError, match=message):
        generate(model, tiny_example("llava").inputs, **options)


def test_an_assistant_model_is_refused():
    model = tiny_model("llava")
    with enable_vdd(model), pytest.raises(ValueError, match="assistant_model"):
        generate(model, tiny_example("llava", (1,)).inputs, assistant_model=tiny_model("llava"))


@pytest.mark.parametrize(
    "bad",
    [{"reference": "blank"}, {"alpha": -1}, {"beta": 1.5}, {"beta": "x"}, {"vcd_step": 1000}, {"unk_token_id": VOCAB}],
    ids=str,
)
def test_bad_arguments_are_named_and_change_nothing(bad):
    model = tiny_model("llava")
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        enable_vdd(model, **bad)
    assert not hf.is_enabled(model)


def test_the_unk_token_comes_from_the_checkpoint_or_is_asked_for(smolvlm, photos):
    model, processor = smolvlm
    inputs = hf.chat_inputs(model, processor, "Cat?", [hf.open_image(photos["chelsea"])])
    none, unk = (processor.decode(batch["input_ids"][0]) for batch in reference_inputs(model, inputs, "both"))
    assert none == "<|im_start|>User:Cat?<end_of_utterance>\nAssistant:"
    assert "<row_1_col_1><|endoftext|><fake_token_around_image>Cat?" in unk
    for lacking in (None, type("Tokenizer", (), {"unk_token_id": None})):
        with pytest.raises(ValueError, match="unk_token_id="):
            enable_vdd(tiny_model("llava"), "unk", processor=lacking)


def test_pipeline(smolvlm, photos):
    model, processor = smolvlm
    images = [hf.open_image(photos[name]) for name in ("chelsea", "coffee")]
    chat = [{"role": "user", "content": hf.loading.chat_content("Which?", images)}]
    pipe = tf.pipeline("image-text-to-text", model=model, processor=processor, device="cpu")

    def ask():
        return pipe(text=chat, max_new_tokens=8, return_full_text=False)[0]["generated_text"].strip()

    plain = ask()
    with enable_sofa(pipe.model), enable_vdd(pipe.model):
        tokens, _ = generate(model, hf.chat_inputs(model, processor, "Which?", images), 8)
        assert ask() == processor.decode(tokens[0], skip_special_tokens=True).strip() != plain
    assert ask() == plain
