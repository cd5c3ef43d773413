import os

import pytest

from tests.support.models import write_model
from tests.support.reference import Reference

os.environ["MLX_ENABLE_TF32"] = "0"  # so that float32 is float32 on a GPU too


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def reference(llama):
    return Reference(llama)
