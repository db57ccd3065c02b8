"""Two tensor-parallel ranks on gloo, and models on a GPU."""

import os

import pytest
import torch
import transformers as tf
from transformers.distributed import DistributedConfig

from sofa_kernels.hf import enable_sofa, enable_vdd

from .oracle import assert_close, generate, step_logits
from .tiny import CLIP, LLAVA, UNK, text, tiny_example, tiny_model


def answers(model):
    inputs = tiny_example("llava").inputs
    results = []
    for reference in ("both", "noise"):
        with enable_sofa(model), enable_vdd(model, reference, unk_token_id=UNK):
            results.append(generate(model, inputs)[1])
    return torch.stack(results)


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = tf.AutoModelForImageTextToText.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    weight = model.get_decoder().layers[0].self_attn.q_proj.weight
    assert getattr(weight, "to_local", lambda: weight)().shape[0] == 32
    torch.manual_seed(rank)  # Only the first rank's noise may count.
    torch.save(answers(model), folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_tensor_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    decoder = text("llama", num_attention_heads=4, num_key_value_heads=2, eos_token_id=None)
    model = tf.LlavaForConditionalGeneration(tf.LlavaConfig(text_config=decoder, vision_config=CLIP, **LLAVA)).eval()
    model.save_pretrained(tmp_path)
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    torch.manual_seed(0)
    expected = answers(model)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"rank{rank}.pt"), expected)


def on_gpu(inputs):
    return {name: value.cuda() for name, value in inputs.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llava", "llava_next", "idefics3", "qwen2_5_vl", "gemma3"])
def test_sofa_on_a_gpu(family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, example = tiny_model(family).cuda(), tiny_example(family)
    with enable_sofa(model, backend="triton"):
        tokens, logits = generate(model, on_gpu(example.inputs))
    assert_close(logits.cpu(), step_logits(family, example.inputs, tokens.cpu(), example.image_ids, 0.5))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [None, "static"])
def test_vdd_on_a_gpu(cache, monkeypatch):
    """With a static cache, generate compiles the shared step and replays it as a CUDA graph."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    inputs, results = tiny_example("llava").inputs, []
    for model, batch in ((tiny_model("llava"), inputs), (tiny_model("llava").cuda(), on_gpu(inputs))):
        with enable_sofa(model), enable_vdd(model, "both", unk_token_id=UNK):
            results.append(generate(model, batch, 6, cache_implementation=cache)[1].cpu())
    assert_close(*results)
