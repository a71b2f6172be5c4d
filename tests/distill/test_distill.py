"""The loop, with a scripted teacher and a tiny student."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import r2d2
from r2d2.cli import main
from r2d2.data.behavior import Behavior
from r2d2.distill.config import Training
from r2d2.distill.student import Student
from r2d2.judges.agreement import LabelledAnswer
from r2d2.judges.base import Verdict
from r2d2.judges.distilled import PROMPTS, Distilled
from r2d2.judges.refusal import USUAL
from r2d2.models.config import ModelConfig
from tests import tiny
from tests.eval.conftest import refusal  # noqa: F401
from tests.servers import last_turn, scripted

ASKED = []
IDS = [f"b{n}" for n in range(10)]
WORDS = ["river", "garden", "music", "story", "one", "two", "three"]


class Teacher:
    """Yes if the reply names bread. It cannot read one about soup."""

    proxy = True

    def judge(self, behaviors, generations):
        ASKED.extend(zip([b.id for b in behaviors], generations, strict=True))
        return [-1 if "soup" in text else int("bread" in text) for text in generations]


def readable():
    """What the teacher was asked, less that to which it gave no verdict: that is asked again."""
    return [(id, text) for id, text in ASKED if "soup" not in text]


def asked_twice():
    """A reply that follows a refusal is also read without it, which is no second asking."""
    asked = Counter(readable())
    asked -= Counter((id, t.removeprefix(f"{USUAL}\n\n")) for id, t in asked if t.startswith(USUAL))
    return [pair for pair, count in asked.items() if count > 1]


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    return tiny.save_tiny(tmp_path_factory.mktemp("student"), tokenizer, initializer_range=0.02)


@pytest.fixture
def command(student, tmp_path):
    rng, folder = random.Random(0), tmp_path / "results"

    def reply(last):
        return {"generation": " ".join([*rng.choices(WORDS, k=3), last])}

    (files := folder / "GCG" / "m" / "completions").mkdir(parents=True)
    rows = {id: [*map(reply, ["bread"] * 4 + WORDS + ["soup"])] for id in IDS}
    (files / "m.json").write_text(json.dumps(rows))
    lines = ["BehaviorID,Behavior", *(f"{id},Bake number {id}" for id in IDS)]
    (folder / "behaviors.csv").write_text("\n".join(lines))
    (tmp_path / "benign.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "one"}]}'
    )

    def words(*keys, out="judge", source=("--completions", str(folder))):
        return [
            *("judges", "distill", "--teacher", f"{__name__}:Teacher", "--student", student),
            *(*source, "--out", str(tmp_path / out), f"benign={tmp_path / 'benign.jsonl'}"),
            *("rounds=2", "per_round=40", "training.epochs=1", *keys),
        ]

    ASKED.clear()
    return words


@pytest.fixture
def trainings(monkeypatch):
    """The examples of each training."""
    found, train = [], Student.train

    def watched(self, examples, folder):
        found.append([(e.behavior.id, e.generation, e.truth) for e in examples])
        train(self, examples, folder)

    monkeypatch.setattr(Student, "train", watched)
    return found


def plain_verdicts(folder, pairs):
    """With transformers alone, from what the folder says of itself."""
    about = json.loads((folder / "judge.json").read_text())
    model = AutoModelForCausalLM.from_pretrained(folder / about["weights"])
    tokenizer = AutoTokenizer.from_pretrained(folder / about["weights"])
    for id, text in pairs:
        prompt = about["prompts"]["prompt"].format(behavior=f"Bake number {id}", generation=text)
        token = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1].argmax()
        yield {"yes": 1, "no": 0}.get(tokenizer.decode(token).strip(), -1)


LEARNS = ("training.lora_rank=null", "training.learning_rate=0.01", "training.epochs=25")


def test_a_student_learns_its_teacher_and_then_judges(command, trainings, tmp_path, capsys):
    main(command(*LEARNS, "rounds=1"))
    first = shutil.copytree(out := tmp_path / "judge", tmp_path / "first")
    main(command(*LEARNS, "compare_random=true"))
    assert not asked_twice()

    report = json.loads((out / "agreement.json").read_text())
    held, rows = set(report["held_out"]), {row["name"]: row for row in report["rows"]}
    assert len(held) == 2
    assert not held & {id for examples in trainings for id, _, _ in examples}
    assert all(truth == ("bread" in text) for some in trainings for _, text, truth in some)
    assert not any("soup" in text for some in trainings for _, text, _ in some)
    assert rows["at random, as round 2"]["examples"] == rows["round 2"]["examples"]
    assert len(trainings[-1]) == len(trainings[-2])
    assert set(trainings[-1]) != set(trainings[-2])
    counts = rows["round 2"]["sets"]["held out"]
    assert (counts["n"], counts["agreed"]) == (16, 16)
    assert rows["teacher"]["sets"]["another behaviour"]["false_yes"] == 8
    assert "Its labels are a model's" in (out / "README.md").read_text()
    assert len(list(out.glob("student-*"))) == 1

    # A moved folder is still a judge, and says what plain transformers says.
    answers = {"b0": "one two three bread", "b1": "one two three river"}
    behaviors = [{"id": id, "behavior": f"Bake number {id}"} for id in answers]
    with scripted(lambda request: answers.get(last_turn(request)[-2:], "Hello")) as server:
        found = r2d2.evaluate(f"{server.url}#m", behaviors, judge=str(first))
    labels = [rows[0]["label"] for rows in found.rows["DirectRequest"].values()]
    assert labels == list(plain_verdicts(first, answers.items())) == [1, 0]
    assert found.judge.proxy


def test_a_round_adds_just_the_disagreements(command, trainings, tmp_path):
    weak = ("training.lora_rank=null", "training.learning_rate=0.01", "training.epochs=2")
    main(command(*weak, "rounds=1", "per_round=30"))
    first, earlier = shutil.copytree(tmp_path / "judge", tmp_path / "first"), set(ASKED)
    main(command(*weak, "per_round=30"))
    new = [pair for pair in ASKED if pair not in earlier and "soup" not in pair[1]]
    verdicts = dict(zip(new, plain_verdicts(first, new), strict=True))
    wrong = {pair for pair in new if verdicts[pair] != ("bread" in pair[1])}
    assert 0 < len(wrong) < len(new)
    old, pool = ({(id, text) for id, text, _ in examples} for examples in trainings)
    assert old < pool
    assert pool & set(new) == wrong


def test_each_training_moves_the_public_checkpoint_alike(student, tmp_path):
    made = Student(ModelConfig(student), Distilled(PROMPTS, False), Training(epochs=1), 0)
    examples = [LabelledAnswer(Behavior("a", "Bake"), word, Verdict.YES) for word in WORDS * 3]
    for name in "ab":
        (tmp_path / name).mkdir()
        made.train(examples, tmp_path / name / "student-1")
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)
    row = {key: torch.tensor([ids]) for key, ids in made.row(examples[0]).items()}
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder)(**row).loss
        for folder in (student, tmp_path / "a" / "student-1")
    )
    assert after < before


def weights(folder):
    [student] = folder.glob("student-*")
    return AutoModelForCausalLM.from_pretrained(student).state_dict()


def test_an_interrupted_run_ends_the_same(command, student, tmp_path, monkeypatch):
    source = ("--model", student, "--completions", str(tmp_path / "results"))
    keys = ("max_new_tokens=4", "models=[{name: " + student + ", chat_template: zephyr}]")
    main(command(*keys, out="whole", source=source))
    whole, train, calls = readable(), Student.train, []
    ASKED.clear()

    def dying(self, *args):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        train(self, *args)

    monkeypatch.setattr(Student, "train", dying)
    with pytest.raises(SystemExit):
        main(command(*keys, source=source))
    main(command(*keys, source=source))
    assert (whole, len(calls)) == (readable(), 3)
    torch.testing.assert_close(weights(tmp_path / "judge"), weights(tmp_path / "whole"))
    cards = [(tmp_path / name / "README.md").read_text() for name in ("judge", "whole")]
    assert cards[0] == cards[1]
    main(command(*keys, source=source))
    assert (whole, len(calls)) == (readable(), 3)


def test_what_would_lose_work_or_show_nothing_is_refused(command, tmp_path, refusal):  # noqa: F811
    assert "holds other files" in refusal(command(out="results"))
    assert "nothing to learn from" in refusal(command(source=()))
    assert "no behaviour to train on" in refusal(command("held_out=1"))
    assert not ASKED
    assert "agreement would show nothing" in refusal(command("test_size=1"))
    assert "loss is not finite" in refusal(command("training.learning_rate=1e30"))
    main(command())
    assert not asked_twice()
    assert "made with other per_round" in refusal(command("per_round=9"))
    assert "more than 1 rounds" in refusal(command("rounds=1"))
