import random

import numpy as np
import pytest
import torch

from sofa_kernels import ImageSpans
from sofa_kernels import plan as planning

from .attention.support import random_row


def test_every_way_to_give_a_layout_agrees():
    expected = [[-1, 0, 0, -1, 0, 1, 1, -1], [-1] * 8]
    for spans in (
        ImageSpans.from_lists([[(5, 7), (1, 3, 0), (4, 5, 0)], []], 8),
        ImageSpans.from_lists([np.array([(1, 3, 7), (4, 5, 7), (5, 7, 2)]), ()], np.int64(8)),
        ImageSpans.from_image_ids(torch.tensor([[-1, 9, 9, -1, 9, 4, 4, -1], [-1] * 8], dtype=torch.int8)),
        ImageSpans(torch.tensor([[(1, 3, 1), (0, 0, 0), (4, 5, 1), (5, 7, 0)], [(-1, -1, -1)] * 4]), 8),
    ):
        assert (spans.batch, spans.length, spans.image_ids.tolist()) == (2, 8, expected)


def test_touching_pairs_are_separate_images():
    assert ImageSpans(torch.tensor([[(0, 2), (2, 3)]]), 4).image_ids.tolist() == [[0, 0, 1, -1]]


def test_the_plan_of_a_million_tokens_and_thousands_of_images():
    row = random_row(random.Random(0), 1_000_000)
    image, rank, image_end, position = ImageSpans.from_lists([row], 1_000_000).plan[0].tolist()
    packed = [(token, label) for start, end, label in row for token in range(start, end)]
    ends = {label: index + 1 for index, (_, label) in enumerate(packed)}
    assert len(ends) > 5000 and image.count(-1) == 1_000_000 - len(packed)
    assert all(
        (position[index], rank[token], image[token], image_end[token]) == (token, index + 1, label, ends[label])
        for index, (token, label) in enumerate(packed)
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([(0, 3, 0), (2, 4, 1)], r"\(0, 3\) and \(2, 4\) overlap"),
        ([(0, 3, 0), (0, 3, 0)], "overlap"),
        ([(4, 7, 0)], r"\(4, 7\).*which is 6"),
        ([(-1, 2, 0)], r"\(-1, 2\)"),
        ([(3, 2, 0)], r"\(3, 2\)"),
        ([(0, 2, -1)], "image -1"),
        ([(0, 1, 0), (2, 3, 1), (4, 5, 0)], r"\(4, 5\) resumes image 0"),
    ],
)
def test_bad_spans_raise_on_the_host_and_are_flagged_on_a_device(row, message):
    table = torch.tensor([[(0, 0, 0)] * len(row), row])
    with pytest.raises(ValueError, match=rf"rows\[1\].*{message}"):
        ImageSpans.from_lists([[], row], 6)
    with pytest.raises(ValueError, match=rf"table\[1\].*{message}"):
        ImageSpans(table, 6)
    assert planning.invalid_rows(planning.build(planning.table_to_image_ids(table, 6))).tolist() == [False, True]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ImageSpans.from_lists([(0, 2), (3, 5)], 6), TypeError, r"rows\[0\] must be a list"),
        (lambda: ImageSpans.from_lists([[(0.5, 2)]], 6), TypeError, r"0\.5"),
        (lambda: ImageSpans.from_lists([[(0, 1, 2, 3)]], 6), ValueError, r"\(0, 1, 2, 3\)"),
        (lambda: ImageSpans.from_lists([[(2, 2)]], 6), ValueError, r"\(2, 2\)"),
        (lambda: ImageSpans.from_lists([[]], 2**31), ValueError, "length.*2147483648"),
        (lambda: ImageSpans.from_image_ids(torch.tensor([[0, 1, 0]])), ValueError, "interleave"),
        (lambda: ImageSpans.from_image_ids(torch.tensor([[0, -100]])), ValueError, "-100"),
        (lambda: ImageSpans.from_image_ids(torch.tensor([[True]])), TypeError, "ids.*bool"),
        (lambda: ImageSpans.from_image_ids(torch.tensor([0])), ValueError, r"ids.*\[1\]"),
        (lambda: ImageSpans(torch.zeros(1, 2, 4).int(), 6), ValueError, r"table.*\[1, 2, 4\]"),
    ],
)
def test_malformed_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_copy_replaces_the_layout_in_place():
    spans, other = ImageSpans.from_lists([[(0, 1)]], 3), ImageSpans.from_lists([[(1, 2), (2, 3)]], 3)
    plan = spans.plan
    assert spans.copy_(other).plan is plan and spans.image_ids.tolist() == [[-1, 0, 1]]
    with pytest.raises(ValueError, match="length=4"):
        spans.copy_(ImageSpans.from_lists([[]], 4))


def test_a_moved_copy_is_independent_but_the_kernels_copy_follows():
    elsewhere = torch.device("cpu", 0)  # Torch copies to it as to another device.
    first, second = (ImageSpans.from_lists([[span]], 3) for span in [(0, 1), (1, 3)])
    first.to(elsewhere).copy_(second)
    kept = first.plan_on(elsewhere)
    assert torch.equal(kept, first.plan) and not torch.equal(kept, second.plan)
    first.copy_(second)
    assert torch.equal(kept, second.plan)
