"""The measurements on families whose processors, positions and templates are unlike SmolVLM's."""

import pytest
import tokenizers
import transformers as tf

from sofa_kernels import hf
from sofa_kernels.evaluation import Contrast, Example, Runner, pope, pqa, sweep, tune

from ..hf import tiny
from .test_runner import generate

WORDS = "<pad> <s> </s> <unk> yes no Yes No YES NO Is it ? Image Now look only each at image 1 2 3 USER BOT"
INTERLEAVED = (
    "<s> USER {% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %} BOT"
)
IMAGES_FIRST = (
    "<s> USER {% for part in messages[0].content if part.type == 'image' %}<|image_pad|>{% endfor %}"
    "{% for part in messages[0].content if part.type == 'text' %}{{ part.text }} {% endfor %} BOT"
)


def processor_for(family):
    special = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    words = dict(enumerate(WORDS.split())) | dict(enumerate(special, tiny.IMAGE))
    vocab = {words.get(index, f"w{index}"): index for index in range(tiny.VOCAB)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(special)
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    if family == "llava":
        images = tf.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
        options = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return tf.LlavaProcessor(images, tokenizer, chat_template=IMAGES_FIRST, image_token=special[0], **options)
    images = tf.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 16, "longest_edge": 128})
    return tf.Qwen2VLProcessor(images, tokenizer, tf.Qwen2VLVideoProcessor(), chat_template=INTERLEAVED)


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "qwen3_vl", "qwen3_5"])
def test_every_measurement(family, pictures, tmp_path):
    model = tiny.tiny_model(family)
    runner = Runner(model, processor_for(family), store=tmp_path / "store", max_new_tokens=3, progress=False)
    singles = [Example((picture,), "Is it?", "yes", source=picture) for picture in pictures[:2]]

    tuned = tune(runner, [Example(tuple(pictures[:3]), "Is it?", "yes")], sigmas=[0, 1]).predictions
    asked = pqa(runner, singles, sizes=[2], shuffles=0, sigma=1, one_at_a_time=True).predictions[-2:]
    with hf.enable_sofa(model, 1):
        assert tuned[1]["reply"] == generate(runner, pictures[:3], runner.prompt(singles[0]))
        for row in asked:
            text = f"Image 1: <image>\nImage 2: <image>\nNow look only at image {row['position']}. "
            assert row["reply"] == generate(runner, [r["source"] for r in asked], text + runner.prompt(singles[0]))
    assert 0 < sum(row["attention"] for row in asked) < 1

    with hf.enable_vdd(model, "both", processor=runner.processor):
        expected = generate(runner, pictures[:1], runner.prompt(singles[0]))
    assert sweep(runner, singles, contrast=Contrast("both")).predictions[49]["reply"] == expected

    inputs = runner.inputs(pictures[:1], runner.prompt(singles[0]))
    calibrated = hf.calibrate_labels(model, inputs, ["yes", "no"], processor=runner.processor).calibrated
    assert pope(runner, singles).predictions[3]["probability of yes"] == pytest.approx(calibrated[0, 0].item())
