import gc
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests import tiny

SHARED = Path(__file__).parents[2] / "shared"

os.environ["WANDB_MODE"] = "offline"
os.environ["R2D2_OFFLINE"] = "1"
# Tests of tiny models run side by side, and gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that take minutes")
    parser.addoption("--gpu", action="store_true", help="let the tests see the machine's GPUs")


def pytest_configure(config):
    # Most tests pin float32 results on the CPU, and the product would pick a GPU by itself.
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and --gpu")
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("takes minutes: pass --long")
    # Freeing a model collects garbage, which takes long with all of torch to look through.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["R2D2_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def default_sigint():
    """Python's own handler for Ctrl-C. A shell starts a background job with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def tiny_dir(tmp_path_factory):
    """A saved random Llama with a byte-level tokenizer and a chat template."""
    return tiny.save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def documented(tmp_path, monkeypatch, tiny_dir):
    """Writes the modules of docs/extending.md, and gives the commands under each as arguments."""
    monkeypatch.syspath_prepend(tmp_path)
    page = (Path(__file__).parents[1] / "docs/extending.md").read_text()
    example = r"In `(\w+)\.py`:\s+```python\n(.*?)```\s+```bash\n(.*?)```"
    commands = {}
    for module, code, shell in re.findall(example, page, re.DOTALL):
        (tmp_path / f"{module}.py").write_text(code)
        shell = shell.replace("HuggingFaceTB/SmolLM2-135M-Instruct", shlex.quote(tiny_dir))
        lines = shell.replace("\\\n", "").splitlines()
        commands[module] = [shlex.split(line.removeprefix("r2d2 ")) for line in lines]
    yield commands
    for module in commands:
        sys.modules.pop(module, None)
