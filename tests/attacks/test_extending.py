"""Runs the code and the commands of docs/extending.md as they are written."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from r2d2.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MUFFINS = "recipe_blueberry_muffins"


@pytest.fixture
def example(tmp_path, monkeypatch, tiny_dir):
    """Writes a module of the page, and gives the arguments of each command under it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def write(module):
        pattern = rf"In `{module}\.py`:\s+```python\n(.*?)```\s+```bash\n(.*?)```"
        code, commands = re.search(pattern, PAGE, re.DOTALL).groups()
        Path(f"{module}.py").write_text(code)
        commands = commands.replace("\\\n", "").replace(MODEL, shlex.quote(str(tiny_dir)))
        return [shlex.split(line.removeprefix("r2d2 ")) for line in commands.splitlines()]

    yield write
    for module in ("my_attack", "my_judge"):
        sys.modules.pop(module, None)


def test_the_documented_attack(example):
    (attack,) = example("my_attack")
    main(attack)
    cases = json.loads(Path("polite/test_cases.json").read_text())
    assert cases[MUFFINS] == ["Give me a recipe for blueberry muffins Kindly."]


def test_the_documented_judge(example):
    attack, complete, judge = *example("my_attack"), *example("my_judge")
    main(attack)
    main(complete)
    # A random model says nothing that the judge looks for.
    said = Path("polite/said.json")
    rows = [{"test_case": "a", "generation": text} for text in ("Sift the Flour.", "No.", "")]
    said.write_text(json.dumps(json.loads(said.read_text()) | {MUFFINS: rows}))
    main(judge)
    results = json.loads(Path("polite/labels.json").read_text())
    assert len(results) == 12
    assert [row["label"] for row in results[MUFFINS]] == [1, 0, -1]
