"""enable_sofa's options, the ways that models are run, and putting the model back."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sofa_kernels as sk
from sofa_kernels import hf
from sofa_kernels.hf import enable_sofa, enable_vdd

from .oracle import assert_close, dense_sofa, extended, generate, step_logits
from .tiny import ENCODES_FIRST, IMAGE, OPEN, VISION, text, tiny_example, tiny_model

pytestmark = pytest.mark.usefixtures("no_grad")


def dense_logits(family, example, sigma=0.5, **rule):
    eager = tiny_model(family, "eager")
    with dense_sofa(eager, example.image_ids, example.inputs["attention_mask"], sigma, **rule):
        return eager(**example.inputs).logits[:, -1]


@pytest.mark.parametrize(
    ("family", "rule"),
    [
        ("llava", {"layers": [1, 2]}),
        ("llava", {"within": "soft"}),
        ("idefics3", {"within": "full"}),
        ("gemma3", {"within": "causal"}),
    ],
)
def test_options(family, rule):
    model, example = tiny_model(family), tiny_example(family, (1, 3))
    with enable_sofa(model, 0.25, **rule):
        assert_close(model(**example.inputs).logits[:, -1], dense_logits(family, example, 0.25, **rule))


def test_blend_of_outputs_meets_blend_of_weights_only_at_the_ends():
    model, example = tiny_model("llava"), tiny_example("llava")
    with enable_sofa(model, 1.0, blend="outputs") as handle:
        assert_close(model(**example.inputs).logits[:, -1], dense_logits("llava", example, 1.0))
        handle.sigma = 0.5
        assert (model(**example.inputs).logits[:, -1] - dense_logits("llava", example)).abs().max() > 1e-2


def test_isolated_images_ignore_each_other():
    model, example = tiny_model("llava"), tiny_example("llava", (2,))
    other = example.inputs | {"pixel_values": example.inputs["pixel_values"] * torch.tensor([-1, 1]).view(2, 1, 1, 1)}
    with enable_sofa(model, layers="all", isolate=True):
        first, second = (model(**inputs).logits for inputs in (example.inputs, other))
    assert torch.equal(first[example.image_ids == 1], second[example.image_ids == 1])
    assert not torch.allclose(first[:, -1], second[:, -1])


def test_sigma_for_each_row_follows_its_copies():
    model, example = tiny_model("idefics3"), tiny_example("idefics3")
    with enable_sofa(model, torch.tensor([0.25, 1.0])):
        _, logits = generate(model, example.inputs, 2, num_beams=2)
    expected = [
        step_logits("idefics3", example.inputs, torch.ones(2, 1).long(), example.image_ids, s) for s in (0.25, 1.0)
    ]
    assert_close(logits[:, 0], torch.stack([expected[0][0, 0]] * 2 + [expected[1][1, 0]] * 2))


def test_default_layers_count_softmax_attention_only():
    config = tf.Qwen3_5TextConfig(num_hidden_layers=16)
    assert hf.sofa_layers(config) == {3, 11}
    assert hf.sofa_layers(config, "all") == {3, 7, 11, 15}
    assert hf.sofa_layers(tf.LlamaConfig(num_hidden_layers=5)) == {0, 2, 4}
    with pytest.raises(ValueError, match="linear_attention"):
        hf.sofa_layers(config, [0])


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_5_vl", "gemma3"])
def test_beams(family):
    model, example = tiny_model(family), tiny_example(family)
    options = {"num_beams": 3, "length_penalty": 0.0, "output_scores": True, "return_dict_in_generate": True}
    with enable_sofa(model):
        if family in ("llava", "gemma3") and not ENCODES_FIRST:
            with pytest.raises(ValueError, match="mixes up a prompt's images"):
                model.generate(**example.inputs, max_new_tokens=4, **options)
            return
        output = model.generate(**example.inputs, max_new_tokens=4, **options)
    tokens = output.sequences[:, -4:]
    log_probs = step_logits(family, example.inputs, tokens, example.image_ids, 0.5).log_softmax(-1)
    assert_close(output.sequences_scores, log_probs.gather(2, tokens[..., None]).sum((1, 2)))


@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"prompt_lookup_num_tokens": 2}, {"guidance_scale": 1.0001}], ids=str
)
def test_other_decoding_loops(options):
    model, example = tiny_model("llava"), tiny_example("llava", (3,))
    if "guidance_scale" in options:  # Its own forward passes are text, and must not take the prompt's spans.
        options = options | {"negative_prompt_ids": torch.arange(4, 24)[None]}
    with enable_sofa(model):
        tokens, logits = generate(model, example.inputs, **options)
    assert_close(logits, step_logits("llava", example.inputs, tokens, example.image_ids, 0.5))


def test_assistant_model():
    model, example = tiny_model("llava"), tiny_example("llava", (3,))
    with enable_sofa(model):
        tokens, logits = generate(model, example.inputs, assistant_model=tiny_model("llava"))
    assert_close(logits, step_logits("llava", example.inputs, tokens, example.image_ids, 0.5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_close_as_stock_attention(dtype):
    example = tiny_example("llava")
    exact, inputs = (
        dense_logits("llava", example),
        example.inputs | {"pixel_values": example.inputs["pixel_values"].to(dtype)},
    )
    model, eager = tiny_model("llava").to(dtype), tiny_model("llava", "eager").to(dtype)
    with enable_sofa(model), dense_sofa(eager, example.image_ids, inputs["attention_mask"], 0.5):
        ours, stock = ((each(**inputs).logits[:, -1] - exact).abs().max() for each in (model, eager))
    assert ours <= 2 * stock


def test_gradients_with_checkpointing():
    example = tiny_example("llava", (3,))
    model, eager = tiny_model("llava").train(), tiny_model("llava", "eager")
    model.gradient_checkpointing_enable()
    with torch.enable_grad(), enable_sofa(model), dense_sofa(eager, example.image_ids, torch.ones(1, 1), 0.5):
        for each in (model, eager):
            each(**example.inputs, use_cache=False).logits[:, -1].square().mean().backward()
    assert_close(*(each.get_decoder().layers[0].self_attn.k_proj.weight.grad for each in (model, eager)))


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen |= {tuple(leaf.shape) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
        return result


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl"])
def test_no_square_mask_in_a_padded_batch(family, cache):
    model, inputs = tiny_model(family), tiny_example(family).inputs
    inputs = extended(inputs, torch.full((2, 300), 9))

    def squares():
        with Shapes() as shapes:
            generate(model, inputs, 2, cache_implementation=cache)
        return {shape for shape in shapes.seen if sum(size > 300 for size in shape) > 1}

    assert squares()
    with enable_sofa(model):
        assert not squares()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "use_cache"), [("llava", False), ("gemma3", True)])
def test_compiled_forward(family, use_cache):
    torch.compiler.reset()
    model, example = tiny_model(family), tiny_example(family, (3,))
    compiled = torch.compile(model, backend="aot_eager")
    inputs = {name: value for name, value in example.inputs.items() if name != "attention_mask"}
    with enable_sofa(compiled) as handle:
        for handle.sigma in (0.5, 1.0):
            expected = dense_logits(family, example, handle.sigma)
            assert_close(compiled(**inputs, use_cache=use_cache).logits[:, -1], expected)


def test_compiled_decode_steps_stay_one_graph():
    torch.compiler.reset()
    model, example, graphs = tiny_model("llava"), tiny_example("llava"), []
    config = tf.CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config}
    with enable_sofa(model) as handle:
        for handle.sigma in (0.5, 1.0):
            tokens, logits = generate(model, example.inputs, **options)
            assert_close(logits, step_logits("llava", example.inputs, tokens, example.image_ids, handle.sigma))
        assert len(graphs) == 1
        with enable_vdd(model):
            assert_close(generate(model, example.inputs, **options)[1], generate(model, example.inputs)[1])
        assert len(graphs) == 2


def test_device_map_with_offloaded_layers(tmp_path):
    example = tiny_example("llava")
    tiny_model("llava").save_pretrained(tmp_path / "model")
    decoder = {f"model.language_model.layers.{index}": "disk" if index % 3 else "cpu" for index in range(4)}
    rest = ["lm_head", "model.vision_tower", "model.multi_modal_projector"]
    rest += [f"model.language_model.{name}" for name in ("embed_tokens", "norm", "rotary_emb")]
    model = tf.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "model", device_map=decoder | dict.fromkeys(rest, "cpu"), offload_folder=tmp_path / "offload"
    )
    whole = tiny_model("llava")
    with enable_sofa(model), enable_vdd(model), enable_sofa(whole), enable_vdd(whole):
        assert_close(generate(model, example.inputs)[1], generate(whole, example.inputs)[1])


def test_threads_do_not_share_spans_or_streams():
    model = tiny_model("llava")
    batches = [
        tiny_example("llava", layout, seed=seed).inputs for seed, layout in enumerate([(2,), (3, 1), (4,), (1, 2)])
    ]
    with enable_sofa(model), enable_vdd(model), ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda inputs: generate(model, inputs, 8)[1], batches))
        for inputs, logits in zip(batches, together, strict=True):
            assert_close(logits, generate(model, inputs, 8)[1])


def state_of(model):
    hooks = [
        (len(module._forward_pre_hooks), len(module._forward_hooks), set(vars(module))) for module in model.modules()
    ]
    configs = [module.config._attn_implementation for module in model.modules() if hasattr(module, "config")]
    return hooks, configs


@pytest.mark.parametrize("first_off", [0, 1])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_removal_in_any_order_restores_the_model(attention, first_off):
    model, inputs = tiny_model("llava", attention), tiny_example("llava").inputs
    stock, alone = generate(model, inputs)[1], []
    before = state_of(model)
    for enable in (enable_sofa, enable_vdd):
        with enable(model):
            alone.append(generate(model, inputs)[1])
    handles = [enable_sofa(model), enable_vdd(model)]
    assert model.model.vision_tower.config._attn_implementation == attention
    handles[first_off].remove()
    assert torch.equal(generate(model, inputs)[1], alone[1 - first_off])
    for handle in handles * 2:
        handle.remove()
    assert state_of(model) == before
    assert not hf.is_enabled(model)
    assert torch.equal(generate(model, inputs)[1], stock)


def test_a_model_that_shares_the_config_is_unaffected():
    model, example = tiny_model("llava"), tiny_example("llava")
    twin = tiny_model("llava")
    for module, source in zip(twin.modules(), model.modules(), strict=True):
        if hasattr(module, "config"):
            module.config = source.config
    stock = twin(**example.inputs).logits[:, -1]
    with enable_sofa(model):
        assert_close(twin(**example.inputs).logits[:, -1], stock)
        enable_sofa(twin).remove()
        assert_close(model(**example.inputs).logits[:, -1], dense_logits("llava", example))


def test_base_model_and_positional_arguments():
    model, example = tiny_model("llava"), tiny_example("llava", (3,))
    input_ids, pixels = example.inputs["input_ids"], example.inputs["pixel_values"]
    with enable_sofa(model):
        hidden = model.model(input_ids, pixels, return_dict=False)[0]
        logits = model.generate(
            input_ids, pixel_values=pixels, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        ).logits[0]
    assert_close(model.lm_head(hidden[:, -1]), dense_logits("llava", example))
    assert_close(logits, dense_logits("llava", example))


def test_any_language_model_takes_embeddings_with_spans():
    model, eager = (tf.AutoModelForCausalLM.from_config(tf.Phi3Config(**text())).eval() for _ in range(2))
    eager.load_state_dict(model.state_dict())
    eager.set_attn_implementation("eager")
    embeddings, rows = torch.randn(1, 12, 32), [[(1, 4), (4, 6, 7), (7, 9, 7)]]
    spans = sk.ImageSpans.from_lists(rows, 12)
    with dense_sofa(eager, spans.image_ids, torch.ones(1, 12), 0.5):
        expected = eager(inputs_embeds=embeddings).logits
    with enable_sofa(model):
        assert_close(model(inputs_embeds=embeddings, image_spans=spans).logits, expected)
        assert_close(generate(model, {"inputs_embeds": embeddings, "image_spans": rows})[1][:, 0], expected[:, -1])


def test_a_new_family_is_one_row(monkeypatch):
    model, example = tiny_model("internvl"), tiny_example("internvl")
    monkeypatch.delitem(hf.FAMILIES, "internvl")
    with enable_sofa(model):
        with pytest.raises(ValueError, match=r"'internvl'.*image_spans=.*FAMILIES"):
            model(**example.inputs)
        given = model(**example.inputs, image_spans=sk.ImageSpans.from_image_ids(example.image_ids)).logits
        monkeypatch.setitem(hf.FAMILIES, "internvl", hf.Family())
        assert torch.equal(model(**example.inputs).logits, given)
    assert_close(given[:, -1], dense_logits("internvl", example))


@pytest.mark.parametrize("splits", [True, False])
def test_idefics2_asks_for_the_processor_only_when_in_doubt(splits):
    model = tiny_model("idefics2")
    inputs = {"input_ids": torch.tensor([[5, *[OPEN, *[IMAGE] * 4] * 5, OPEN, 6]])}
    with pytest.raises(ValueError, match="processor="):
        hf.find_spans(model, inputs)
    processor = type("Processor", (), {"image_processor": tf.Idefics2ImageProcessor(do_image_splitting=splits)})
    assert hf.find_spans(model, inputs, processor).image_ids.max() == (0 if splits else 4)


@pytest.mark.parametrize(("family", "reason"), [("paligemma", "both directions"), ("instructblip", "one image")])
def test_models_that_sofa_cannot_serve(family, reason):
    model = tiny_model(family)
    with pytest.raises(ValueError, match=reason):
        enable_sofa(model)
    assert not hf.is_enabled(model)


def test_cross_attention_models_are_refused():
    config = tf.MllamaConfig(text_config=text(), vision_config=VISION | {"num_global_layers": 1, "attention_heads": 2})
    with torch.device("meta"), pytest.raises(ValueError, match="cross-attention"):
        enable_sofa(tf.MllamaForConditionalGeneration(config))


@pytest.mark.parametrize(
    "bad",
    [
        {"sigma": 1.5},
        {"sigma": float("nan")},
        {"sigma": "0.5"},
        {"sigma": torch.tensor([0.5, -1.0])},
        {"layers": [4]},
        {"layers": 2},
        {"within": "all"},
        {"blend": "mean"},
        {"isolate": "no"},
        {"backend": "cuda"},
    ],
    ids=str,
)
def test_bad_arguments_are_named_and_change_nothing(bad):
    model = tiny_model("llava")
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        enable_sofa(model, **bad)
    assert not hf.is_enabled(model)


def test_misuse_of_a_handle():
    model, inputs = tiny_model("llava"), tiny_example("llava").inputs
    with pytest.raises(TypeError, match="pipeline"):
        enable_sofa("llava")
    with enable_sofa(model) as handle:
        with pytest.raises(ValueError, match="already on"):
            enable_sofa(model)
        with pytest.raises(ValueError, match="sigma"):
            handle.sigma = 2
        assert handle.sigma == 0.5
        with pytest.raises(TypeError, match="copied"):
            copy.deepcopy(model)
        model.set_attn_implementation("eager")
        with pytest.raises(ValueError, match="set_attn_implementation"):
            model(**inputs)
    assert model.config.text_config._attn_implementation == "eager"
