import json
import os

import pytest
import torch
from PIL import Image

from sofa_kernels.evaluation import Example, read_examples
from sofa_kernels.evaluation.answers import parse_list
from sofa_kernels.evaluation.examples import sample


def meaning(examples):
    return [([path.resolve() for path in e.images], e.text, e.expected, e.order_matters) for e in examples]


def test_a_file_as_people_save_it_equals_a_clean_one(pictures, write, tmp_path):
    clean = read_examples(
        write(
            {"images": pictures[:2], "question": "Ça va\u2028bien?", "answer": "yes", "order_matters": True},
            {"images": pictures[2:3], "question": "How many?", "answer": "2"},
            {"images": pictures[3:4], "question": "Is it?", "answer": "no"},
        )
    )
    relative = [os.path.relpath(path, tmp_path) for path in pictures]
    records = [
        {"Images": relative[:2], "question ": " C\u0327a\xa0va\u2028bien?", "answer": "Yes.", "Order matters": True},
        {"images": relative[2].replace("/", "\\"), "question": "How many?", "answer": 2.0, "choices": None},
        {"question_id": 7, "image": relative[3], "text": "Is it?", "label": False},
    ]
    text = "\r\n \r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (tmp_path / "messy.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert meaning(read_examples(tmp_path / "messy.jsonl")) == meaning(clean)


def test_pope_files_load_with_an_image_root(pictures, write):
    path = write({"question_id": 1, "image": "3.png", "text": "Is there a cat in the image?", "label": "no"})
    assert meaning(read_examples(path, pictures[0].parent)) == [
        ([pictures[3]], "Is there a cat in the image?", "no", False)
    ]


def test_grey_transparent_and_rotated_images_reach_the_model_as_clean_ones(runner, pictures, tmp_path):
    grey = Image.open(pictures[0]).convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.convert("RGB").save(tmp_path / "clean.png")
    grey.save(tmp_path / "grey.png")
    grey.convert("RGBA").save(tmp_path / "alpha.png")
    grey.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    clean = runner.inputs([tmp_path / "clean.png"], "What?")["pixel_values"]
    for name in ("grey", "alpha", "turned"):
        assert torch.equal(runner.inputs([tmp_path / f"{name}.png"], "What?")["pixel_values"], clean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ('{"images": ', "not JSON Lines"),
        ("[1]", "got a list"),
        ('{"answer": "yes", "Answer": "no"}', "given twice"),
        ({"answer": None}, "'answer' .or 'label'. is missing"),
        ({"answer": " "}, "is empty"),
        ({"answer": float("nan")}, "must be text or a number"),
        ({"answer": ["a", "b"]}, "must be text or a number"),
        ({"question": "<image>"}, "question is empty"),
        ({"question": "<image> or <image>?"}, "2 <image> marks for 1 images"),
        ({"images": []}, "no images"),
        ({"images": [3]}, "must be file paths"),
        ({"images": "gone.png"}, "gone.png: No such file"),
        ({"images": "examples.jsonl"}, "cannot read the image"),
        ({"order_matters": "false"}, "must be true or false"),
        ({"choices": "a, b"}, "must be a list"),
        ({"choices": ["yes"]}, "2 to 26 choices"),
        ({"choices": ["cat", "dog"], "answer": 1}, "names 0 of the choices"),
        ({"choices": ["B", "A"], "answer": "A"}, "names 2 of the choices"),
    ],
)
def test_a_bad_line_is_named(pictures, write, change, message):
    good = {"images": pictures[:1], "question": "Is it?", "answer": "yes"}
    with pytest.raises(ValueError, match=rf"^\S+examples.jsonl:3: .*{message}"):
        read_examples(write(good, "", change if isinstance(change, str) else good | change))


def test_faults_of_a_whole_file(write, tmp_path):
    with pytest.raises(ValueError, match=r"(?s):1: .*:10: .*and 2 more bad lines$"):
        read_examples(write(*"x" * 12))
    with pytest.raises(ValueError, match="there are no examples"):
        read_examples(write(""))
    (tmp_path / "latin.jsonl").write_bytes("\n\né".encode("latin-1"))
    with pytest.raises(ValueError, match=r"latin.jsonl:3: not UTF-8"):
        read_examples(tmp_path / "latin.jsonl")


ANIMALS = ("a cat", "dog", "hot dog")


@pytest.mark.parametrize(
    ("answer", "choices", "reply", "prediction", "correct"),
    [
        ("Yes.", (), " yes, there is.", "yes", True),
        ("yes", (), "**No**", "no", False),
        ("no", (), "Nothing.", None, False),
        ("no", (), "Answer: No。", "no", True),
        ("no", (), "", None, False),
        ("2.0", (), "There are two dogs.", "2", True),
        ("2", (), "12", "12", False),
        ("2", (), "2.5", "2.5", False),
        ("5", (), "-5", "-5", False),
        ("5", (), ".5", "0.5", False),
        ("1000", (), "1,000.", "1000", True),
        ("2", (), "Many.", None, False),
        ("The red car", (), "A red  car.\nIt is parked.", "red car", True),
        ("C++", (), "C#", "c#", False),
        ("C++", (), "c++.", "c++", True),
        ("+", (), "-", "-", False),
        ("猫", (), "猫。", "猫", True),
        ("Dog", ANIMALS, "B. dog", "b", True),
        ("b", ANIMALS, "The answer is (B)", "b", True),
        ("dog", ANIMALS, "A dog", "b", True),
        ("dog", ANIMALS, "It is a hot dog.", "c", False),
        ("dog", ANIMALS, "a cat or a dog", None, False),
        ("dog", ANIMALS, "D.", None, False),
        ("(A)", ("B", "A"), "A", "a", True),
        ("1", ("2", "1"), "B", "b", True),
    ],
)
def test_grading(answer, choices, reply, prediction, correct):
    graded = Example(("x.png",), "Which?", answer, choices).grade(reply)
    assert (graded["prediction"], graded["correct"]) == (prediction, correct)


def test_lists():
    assert parse_list('Sure: ["yes", No ,2,].', 3) == ['"yes"', " No ", "2"]
    assert [parse_list(reply, 3) for reply in ("[yes, no]", "[a, b, c, d]", "[a, b, c", "yes")] == [None] * 4


def test_a_larger_sample_holds_a_smaller_one():
    items = list(range(100))
    assert set(sample(items, 10, 3)) < set(sample(items, 20, 3)) != set(sample(items, 20, 4))
    assert sample(items, None, 3) == items
