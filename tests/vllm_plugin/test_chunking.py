import itertools

import pytest

from sofa_kernels.vllm.images import find_images

from .fakes import make_request

A, B, C = ("A", ".##.##."), ("B", "###"), ("C", ".##")


def test_tiles_belong_to_their_image_and_touching_images_stay_apart():
    images = find_images(make_request(2, A, B, B, 1, ("audio", "##"), C, 4), 0.5)
    assert images.spans == ((3, 5, 0), (6, 8, 0), (9, 12, 1), (12, 15, 2), (19, 21, 3))
    assert (images.start, images.last, images.end) == (2, 18, 21)


@pytest.mark.parametrize(
    ("parts", "sigma"),
    [((9,), 0.5), ((2, A, 3), 0.5), ((A, ("audio", "##")), 0.5), ((A, B), 0), ((("video", "####"),), 0)],
)
def test_requests_that_sofa_does_not_change_are_left_alone(parts, sigma):
    assert find_images(make_request(*parts), sigma) is None


def test_images_that_cannot_be_found_or_that_arrive_late_are_refused():
    with pytest.raises(ValueError, match="prompt_embeds"):
        find_images(make_request(2, prompt_embeds=object()), 0.5)
    with pytest.raises(ValueError, match="send them as images"):
        find_images(make_request(2, ("video", "####")), 0.5)
    with pytest.raises(ValueError, match="streaming input"):
        find_images(make_request(2, A, resumable=True), 0.5)
    assert find_images(make_request(2, resumable=True), 0.5) is None


@pytest.mark.parametrize("parts", [(3, A, 2, B, C, 4), (B, B, 1), (1, ("A", "#"), ("B", "#"))])
def test_no_step_computes_a_row_without_the_keys_it_sees(parts):
    request = make_request(*parts)
    images, length = find_images(request, 0.5), len(request.prompt_token_ids)
    image_of = {position: image for start, end, image in images.spans for position in range(start, end)}

    def last_key(row):
        return max([row] + [key for key, image in image_of.items() if image > image_of.get(row, length)])

    for start, end in itertools.combinations(range(length + 1), 2):
        allowed = images.chunk_length(start, end - start)
        rows = range(start, start + allowed)
        assert 0 <= allowed <= end - start
        assert all(last_key(row) < start + allowed for row in rows)
        assert images.looks_ahead(start, start + allowed) or all(last_key(row) == row for row in rows)
        if end - start >= images.end - images.start:  # a budget that passes `check_fits` always makes progress
            assert allowed > 0


def test_text_and_the_last_image_may_still_be_split():
    images = find_images(make_request(10, B, B, 10), 0.5)
    assert images.chunk_length(0, 4) == 4
    assert images.chunk_length(4, 11) == 6
    assert images.chunk_length(10, 5) == 0
    assert images.chunk_length(11, 5) == 5  # after a partial cache hit
    assert images.chunk_length(13, 1) == 1


def test_the_error_names_each_setting_that_is_too_low():
    images = find_images(make_request(100, A, 2, B, 100), 0.5)
    images.check_fits({"max_num_batched_tokens": 12})
    with pytest.raises(ValueError, match=r"Raise max_num_batched_tokens \(now 11\) to at least 12"):
        images.check_fits({"max_num_batched_tokens": 11, "long_prefill_token_threshold": 12})
    with pytest.raises(ValueError, match=r"tokens \(now 11\) and long_prefill_token_threshold \(now 4\)"):
        images.check_fits({"max_num_batched_tokens": 11, "long_prefill_token_threshold": 4})
