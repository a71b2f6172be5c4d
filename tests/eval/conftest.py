import pytest

from r2d2.cli import main


@pytest.fixture
def shop(tmp_path, monkeypatch):
    from tests.eval.workshop import Workshop

    return Workshop(tmp_path, monkeypatch)


@pytest.fixture
def refusal(capsys):
    """Runs a command that must exit 2, and gives its message."""

    def run(words):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, words)))
        assert stop.value.code == 2
        return capsys.readouterr().err.rpartition("r2d2: ")[2]

    return run
