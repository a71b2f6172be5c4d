import pytest

from r2d2.train.batch import Batcher
from tests import tiny

pytest.register_assert_rewrite("tests.train.jobs")


@pytest.fixture(scope="session")
def dropout_dir(tmp_path_factory):
    """A tiny model whose training depends on the random state."""
    return tiny.save_tiny(tmp_path_factory.mktemp("dropout"), attention_dropout=0.1)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def small(tiny_dir, run):
    """Overrides that make the smoke recipe train a tiny model."""
    keys = ["training.learning_rate=1e-3", "evaluation.max_new_tokens=8"]
    return [f"model.name={tiny_dir}", f"training.output_dir={run}", *keys]


@pytest.fixture
def plain(small):
    """The same with no engine or process group, so that it can run in the test's own process."""
    return [*small, "training.deepspeed=null"]


@pytest.fixture
def trained(monkeypatch):
    """The rows of every micro-batch."""
    seen, of_examples = [], Batcher.of_examples

    def noted(batcher, examples, *rest):
        seen.extend(examples)
        return of_examples(batcher, examples, *rest)

    monkeypatch.setattr(Batcher, "of_examples", noted)
    return seen
