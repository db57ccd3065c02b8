import json

import pytest
from PIL import Image

from sofa_kernels.evaluation import Runner

from ..hf.tiny import tiny_smolvlm


@pytest.fixture(scope="session")
def smolvlm():
    model, processor = tiny_smolvlm()
    processor.image_processor.do_image_splitting = False
    for layer in model.model.text_model.layers:
        layer.self_attn.o_proj.weight.data *= 10  # So that sigma changes the replies.
    return model, processor


@pytest.fixture(scope="session")
def checkpoint(smolvlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    for part in smolvlm:
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def runner(smolvlm):
    return Runner(*smolvlm, max_new_tokens=3, progress=False)


@pytest.fixture(scope="session")
def pictures(photos, tmp_path_factory):
    """Eight small, different pictures: 0.png to 7.png."""
    folder = tmp_path_factory.mktemp("pictures")
    small = [Image.open(path).convert("RGB").resize((48, 32)) for path in photos.values()]
    for number, image in enumerate([*small, *(image.rotate(180) for image in small)]):
        image.save(folder / f"{number}.png")
    return sorted(folder.iterdir())


@pytest.fixture
def write(tmp_path):
    def write(*records):
        path = tmp_path / "examples.jsonl"
        lines = (record if isinstance(record, str) else json.dumps(record, default=str) for record in records)
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return path

    return write
