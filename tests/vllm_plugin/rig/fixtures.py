import pytest

from . import models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return models.Reference(models.save_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm")))
