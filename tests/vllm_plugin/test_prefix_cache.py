import pytest

from sofa_kernels.vllm.images import find_images, salted_hasher

from .fakes import chained_hasher, make_request

BLOCK = 4
A, B, C = ((name, "#" * 8) for name in "ABC")


def hashes(*parts, sigma=0.5, generated=()):
    request, hasher = make_request(*parts), chained_hasher(BLOCK)
    if images := find_images(request, sigma):
        hasher = salted_hasher(hasher, request, images, BLOCK)
    request.block_hashes.extend(hasher(request))
    for token in generated:
        request.all_token_ids.append(token)
        request.block_hashes.extend(hasher(request))
    assert len(request.block_hashes) == len(request.all_token_ids) // BLOCK
    return request.block_hashes


def shared_tokens(first, second):
    return BLOCK * len(set(first) & set(second))


def test_an_exact_repeat_shares_every_block():
    assert shared_tokens(hashes(9, A, B, 7), hashes(9, A, B, 7)) == 32


def test_a_new_question_shares_the_images():
    assert shared_tokens(hashes(8, A, B, [3] * 8), hashes(8, A, B, [4] * 8)) == 24


@pytest.mark.parametrize("prefix", [0, 7, 8, 9])
@pytest.mark.parametrize(
    ("rest", "sigma"),
    [
        ((A, [3], C), 0.5),
        ((A, [3], B, C), 0.5),
        ((A, [3]), 0.5),
        ((A, [4], B), 0.5),
        ((A, [3], B), 0.25),
        ((A, [3], B), 0),
    ],
    ids=["other image", "one more image", "one image", "other text between", "other sigma", "sigma 0"],
)
def test_only_the_text_before_the_first_image_is_shared_with(prefix, rest, sigma):
    shared = shared_tokens(hashes(prefix, A, [3], B, 8), hashes(prefix, *rest, 8, sigma=sigma))
    assert shared == prefix // BLOCK * BLOCK


def test_a_later_turn_finds_the_blocks_of_generated_tokens():
    answer = [5, 6] * 6
    assert hashes(5, A, B, generated=answer) == hashes(5, A, B, answer)


def test_images_in_a_block_that_only_fills_while_decoding_are_salted_too():
    parts = 4, ("A", "#"), ("B", "#")
    assert shared_tokens(hashes(*parts, generated=[5] * 6), hashes(*parts, sigma=1, generated=[5] * 6)) == 4
