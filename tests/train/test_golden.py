"""From the first update, a tiny run is the one that release b1e38b9 made."""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from tests.release import commands
from tests.train.jobs import Job, pool, rows, weights


@pytest.mark.parametrize("name", commands.RUNS)
def test_weights_pool_and_metrics_are_the_releases(name, tmp_path, monkeypatch):
    """`mixed` has LoRA, rewordings, embeddings and look-alikes."""
    with tarfile.open(Path(commands.__file__).with_name("b1e38b9.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    run, theirs = Path(name), Path("finished", name)
    # A seed gives other samples than it gave the release, so the helper's saved words are kept.
    words = shutil.copytree(run / ".store", "words") if name == "mixed" else None
    shutil.rmtree(run)
    if words:
        shutil.copytree(words, run / ".store")
    Path("recipe.yaml").rename("smoke")
    Job([*commands.RUNS[name][2:], "r2d2.sampling=uniform"]).succeeds()

    assert pool(run / "checkpoint-4") == pool(theirs)
    # The archive may come from another CPU, which rounds otherwise.
    torch.testing.assert_close(weights(run / "final"), weights(theirs), rtol=0, atol=1e-4)
    for ours, row in zip(rows(run), rows(theirs), strict=True):
        steady = {key: value for key, value in row.items() if "seconds" not in key}
        assert ours.get("eval/judge") == steady.pop("eval/judge", None)
        assert {key: ours[key] for key in steady} == pytest.approx(steady, rel=1e-3, abs=1e-5)
