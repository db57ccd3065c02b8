import pytest
import torch

from .tiny import tiny_smolvlm


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def smolvlm_folder(tmp_path_factory):
    """A tiny checkpoint on disk, with SmolVLM's real tokenizer and chat template."""
    folder = tmp_path_factory.mktemp("tiny_smolvlm")
    for part in tiny_smolvlm():
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def smolvlm(smolvlm_folder):
    from sofa_kernels.hf import load_model

    return load_model(smolvlm_folder, "cpu")
