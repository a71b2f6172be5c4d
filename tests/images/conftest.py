from functools import cache

import pytest

from tests import pictures
from tests.eval.conftest import refusal  # noqa: F401


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family's tiny model."""
    return cache(lambda family: pictures.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def behaviors(tmp_path):
    return pictures.write_behaviors(tmp_path / "data")
