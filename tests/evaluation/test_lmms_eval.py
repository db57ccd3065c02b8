"""The plugin, through lmms-eval itself, on a local parquet task. Needs `pip install '.[lmms-eval]'`."""

import json
import os
import socket
import subprocess
import sys

import pytest
from PIL import Image

from sofa_kernels import hf

pytestmark = pytest.mark.slow

TASK = """
task: {name}
dataset_path: parquet
dataset_kwargs: {{data_files: {{test: {folder}/test.parquet, train: {folder}/train.parquet}}}}
test_split: test
fewshot_split: train
output_type: generate_until
doc_to_visual: !function visuals.of
doc_to_text: question
doc_to_target: {target}
generation_kwargs: {{max_new_tokens: 3, temperature: 0}}
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""
QUESTIONS = ["Is there a cat?", "Is <image> like <image> or <image>?", "What do these three images have in common?"]


def reply(checkpoint, chat, sigma, vdd):
    model, processor = hf.load_model(str(checkpoint), "cpu")
    hf.enable_sofa(model, sigma)
    if vdd:
        hf.enable_vdd(model, "both", alpha=2)
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=3)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, skip_special_tokens=True).strip()


def user(question, paths):
    return {"role": "user", "content": hf.loading.chat_content(question, [Image.open(path) for path in paths])}


@pytest.fixture(scope="module")
def task(checkpoint, pictures, tmp_path_factory):
    """Its answers are the model's own under SoFA and VDD, so a right plugin scores 1."""
    pytest.importorskip("lmms_eval")
    import datasets

    folder = tmp_path_factory.mktemp("task")
    chats = [[user(question, pictures[i : i + 3])] for i, question in enumerate(QUESTIONS)]
    answers = [reply(checkpoint, chat, 1.0, vdd=True) for chat in chats]
    for sigma, vdd in ((0.0, True), (1.0, False)):
        assert answers != [reply(checkpoint, chat, sigma, vdd) for chat in chats]
    splits = {
        "test": {"images": [pictures[i : i + 3] for i in range(3)], "question": QUESTIONS, "answer": answers},
        "train": {"images": [pictures[7:]], "question": ["What is it?"], "answer": ["a rocket"]},
    }
    for split, columns in splits.items():
        columns["images"] = [[{"bytes": path.read_bytes(), "path": None} for path in row] for row in columns["images"]]
        table = datasets.Dataset.from_dict(columns).cast_column("images", datasets.Sequence(datasets.Image()))
        table.to_parquet(folder / f"{split}.parquet")
    (folder / "visuals.py").write_text("def of(doc):\n    return doc['images']\n")
    for name, target in (("local", "answer"), ("unanswered", "label")):
        (folder / f"{name}.yaml").write_text(TASK.format(name=name, folder=folder, target=target))
    return folder


def evaluate(task, checkpoint, model_args, name="local", **options):
    from lmms_eval.evaluator import simple_evaluate
    from lmms_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(task), include_defaults=False, model_name="sofa_kernels")
    model_args = f"pretrained={checkpoint},{model_args}"
    return simple_evaluate("sofa_kernels", model_args, tasks=[name], task_manager=manager, device="cpu", **options)


@pytest.fixture(autouse=True)
def _datasets_stay_local(monkeypatch, tmp_path):
    for name in ("HF_DATASETS_CACHE", "LMMS_EVAL_DATASETS_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "datasets"))


def test_two_processes_through_accelerate(task, checkpoint, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *launch.split(), "-m", "lmms_eval", "--model", "sofa_kernels", "--tasks", "local"]
    command += ["--model_args", f"pretrained={checkpoint},sigma=1,vdd=true,reference=both,alpha=2"]
    command += ["--include_path", task, "--output_path", tmp_path, "--batch_size", "2"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, cwd=tmp_path)
    found = list(tmp_path.rglob("*results.json"))  # lmms-eval exits with 0 even after an error.
    assert len(found) == 1, done.stderr[-3000:]
    results = json.loads(found[0].read_text())
    assert results["results"]["local"]["exact_match,none"] == 1
    assert results["n-samples"]["local"]["effective"] == 3


def test_in_context_examples_keep_their_images(task, checkpoint, pictures):
    shot = [user("What is it?", pictures[7:]), {"role": "assistant", "content": [{"type": "text", "text": "a rocket"}]}]
    chats = [[*shot, user(question, pictures[i : i + 3])] for i, question in enumerate(QUESTIONS)]
    samples = evaluate(task, checkpoint, "shots=1", batch_size=3)["samples"]["local"]
    assert [sample["filtered_resps"][0] for sample in samples] == [reply(checkpoint, c, 0.5, False) for c in chats]


@pytest.mark.parametrize(
    ("model_args", "name", "message"),
    [
        ("sigmma=1", "local", "unknown model arguments"),
        ("vdd=none", "local", "write vdd=true"),
        ("alpha=2", "local", "write vdd=true"),
        ("shots=2", "local", "has 1 to draw from"),
        ("shots=1", "unanswered", "set shot_answer"),
    ],
)
def test_mistakes(task, checkpoint, model_args, name, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(task, checkpoint, model_args, name)
