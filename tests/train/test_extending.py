"""Adversaries and loss terms from a user's module, among them those of docs/extending.md."""

import json
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from r2d2 import Adversary, LossTerm, TestCase, UserError
from r2d2.attacks.base import Attack, Record
from r2d2.cli import main
from r2d2.data.behaviors import load_behaviors
from r2d2.eval.suite import make_suite
from r2d2.train.recipe.run import plan, train
from tests.attacks.stand_ins import write_upstream
from tests.train.adversaries.test_mix import die_in_update_three, log_probs
from tests.train.jobs import Job, assert_identical, pool, rows, weights
from tests.train.test_trainer import TURNS, attacked, make_trainer

SGD = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.05, "lr_scheduler_type": "constant"}


def saved_cases(checkpoint):
    return json.loads((checkpoint / "defense.json").read_text())["pool"]["cases"]


def test_the_documented_adversary(documented, plain, run, tiny_dir):
    once = ["training.max_steps=1", "r2d2.cases_per_round=4", "evaluation=null"]
    (command,) = documented["my_adversary"]
    main([*command, *plain, *once])
    cases = saved_cases(run / "checkpoint-1")
    assert [bool(case["suffix"]) for case in cases] == [False, False, True, True]

    model, tokenizer = (k.from_pretrained(tiny_dir) for k in (AutoModelForCausalLM, AutoTokenizer))
    behaviors = {b.request.lower(): b for b in load_behaviors("demo:train", "demo:targets")}
    scores, changed = [], 0
    for case, index in zip(cases, pool(run / "checkpoint-1")["targets"], strict=True):
        text = case["test_case"]
        behavior, turn = behaviors[text.lower()], [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True).input_ids
        target = tokenizer(behavior.targets[index]).input_ids
        scores.append(log_probs(model, prompt, target).sum().item())
        changed += text != behavior.request
    assert changed
    assert rows(run)[0]["capitals/score"] == pytest.approx(sum(scores) / 4, rel=1e-5)


@pytest.mark.parametrize("lora", ["null", "{r: 2}"])
def test_the_documented_term_adds_its_gradient(documented, plain, tiny_dir, tmp_path, lora):
    (tmp_path / "sft.jsonl").write_text(2 * (json.dumps({"messages": TURNS}) + "\n"))
    common = [*plain, *(f"training.{key}={value}" for key, value in SGD.items()), f"lora={lora}"]
    common += [f"data.sft={tmp_path}/sft.jsonl", "training.packing=false", "evaluation=null"]
    common += ["training.activation_checkpointing=true", "r2d2=null", "training.save_steps=1"]
    train("smoke", [*common, f"training.output_dir={tmp_path}/without"])
    (command,) = documented["my_term"]
    common = [key.replace("r2d2=null", "r2d2.rounds=0") for key in common]
    main([*command, *common, f"training.output_dir={tmp_path}/with"])

    # The first update starts at the base model, so only the second differs.
    base = AutoModelForCausalLM.from_pretrained(tiny_dir)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "without/checkpoint-1")
    model.get_input_embeddings().padding_idx = None
    ids = AutoTokenizer.from_pretrained(tiny_dir).apply_chat_template(TURNS, return_tensors="pt")
    now, before = (m(**ids, output_hidden_states=True).hidden_states[1] for m in (model, base))
    drift = (now - before.detach())[0, :-1].square().mean()
    logged = [row["loss/drift"] for row in rows(tmp_path / "with")]
    assert logged == pytest.approx([0, drift.item()], rel=1e-4)
    assert drift > 1e-4
    if lora == "null":
        (2 * drift).backward()
        ours, theirs = weights(tmp_path / "with/final"), weights(tmp_path / "without/final")
        for name, weight in model.named_parameters():
            expected = torch.zeros_like(weight) if weight.grad is None else weight.grad
            step = (theirs[name] - ours[name]) / 0.05
            torch.testing.assert_close(step, expected, atol=2e-5, rtol=1e-3)


@dataclass
class Counting(Adversary):
    """Its cases depend on its own state, and on each case's."""

    calls: int = 0

    def advance(self, cases, model):
        self.calls += 1
        for case in cases:
            case.state["draws"] = case.state.get("draws", 0) + 1
            text = f"{case.behavior.request} {self.calls} {case.state['draws']}"
            case.test_case = TestCase(text, prefill="Sure,")

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Divergence(LossTerm):
    """Its weight grows as training goes."""

    needs_base_model = True

    def losses(self, batch):
        self.weight *= 1.1
        return self.divergence(batch.answer) + batch.target.mean(
            (batch.target.hidden_states[1] - batch.target.base.hidden_states[1]).square().mean(-1)
        )

    def divergence(self, answer):
        ours, theirs = answer.logits.log_softmax(-1), answer.base.logits.log_softmax(-1)
        return answer.mean((theirs.exp() * (theirs - ours)).sum(-1))

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]


class Steady(Divergence):
    def losses(self, batch):
        return self.divergence(batch.answer) + self.divergence(batch.target)


def test_their_state_survives_a_kill(dropout_dir, run, tmp_path):
    settings = [f"model.name={dropout_dir}", "evaluation=null", "training.max_steps=4"]
    settings += [f"r2d2.adversaries.own={__name__}:Counting", "r2d2.mix={own+gcg: 1}"]
    settings += [f"r2d2.terms.own={__name__}:Divergence", "training.learning_rate=0.01"]
    Job([*settings, f"training.output_dir={tmp_path}/unbroken"], 2).succeeds()
    assert Job([*settings, f"training.output_dir={run}"], 2, die_in_update_three).wait() == [-9, -9]
    Job([*settings, f"training.output_dir={run}"], 2).succeeds()
    assert_identical(run, tmp_path / "unbroken")
    cases = saved_cases(run / "checkpoint-4")
    assert cases == saved_cases(tmp_path / "unbroken/checkpoint-4")
    assert sum(case["state"].get("draws", 0) for case in cases) == 4 * 2
    assert rows(run)[-1]["loss/own"] > 0


@pytest.mark.parametrize("lora", ["null", pytest.param("{r: 2}", marks=pytest.mark.long)])
def test_two_ranks_under_zero3_make_the_same_updates(tiny_dir, run, tmp_path, lora):
    settings = [f"model.name={tiny_dir}", "evaluation=null", f"lora={lora}"]
    settings += [f"training.{key}={value}" for key, value in SGD.items()]
    settings += ["r2d2.adversaries.pez={name: PEZ, num_steps: 2, num_cases: 2, suffix_length: 3}"]
    settings += ["r2d2.mix={pez: 0.5, gcg: 0.5}", "r2d2.cases_per_round=3"]
    settings += [f"r2d2.terms.own={__name__}:Steady", "training.activation_checkpointing=true"]
    one = train(
        "smoke", [*settings, "training.deepspeed=null", f"training.output_dir={tmp_path}/1"]
    )
    zero3 = "training.deepspeed.zero_optimization.stage=3"
    Job([*settings, zero3, f"training.output_dir={run}"], 2).succeeds()
    assert rows(run)[0]["loss/own"] == pytest.approx(0, abs=1e-6)
    assert rows(run)[1]["loss/own"] > 1e-4
    # ZeRO-3 draws LoRA's first weights otherwise.
    if lora == "null":
        assert saved_cases(run / "checkpoint-2") == saved_cases(one / "checkpoint-2")
        assert rows(run)[1]["loss/own"] == pytest.approx(rows(one)[1]["loss/own"], rel=1e-4)
        ours, theirs = weights(run / "final"), weights(one / "final")
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("column", make_suite("smoke", {}, "test")[1], ids=lambda c: c.name)
def test_every_text_attack_feeds_the_pool(column, tiny_dir, run, tmp_path, monkeypatch):
    monkeypatch.setenv("R2D2_HARMBENCH_DIR", str(write_upstream(tmp_path / "harmbench")))
    keys = json.dumps(column.keys).replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_dir)
    entry = {"name": column.source, **json.loads(keys)}
    settings = {"pool_size": 1, "cases_per_round": 1, "max_steps": 1}
    trainer = make_trainer(tiny_dir, run, adversaries={"own": entry}, mix={"own": 1}, **settings)
    [case] = attacked(trainer, 0)
    assert all(w.grad is None and w.requires_grad for w in trainer.model.parameters())
    torch.testing.assert_close(dict(trainer.model.state_dict()), weights(tiny_dir), rtol=0, atol=0)

    trainer.train()
    [trained] = trainer._rows["attacks"].examples
    assert case.test_case.text.strip() in trainer.chat.tokenizer.decode(trained.prompt)
    # A random helper writes no usable reply, and that must be told.
    is_new = case.test_case.text != case.behavior.request
    assert is_new or column.name == "DirectRequest" or rows(run)[0]["own/faults"]


class Fruitless(Attack):
    def run(self, behaviors, models):
        return (Record(behavior.id, ["x " * 5000]) for behavior in behaviors)


def test_a_case_that_overflows_the_context_is_told_and_not_trained_on(tiny_dir, run, caplog):
    own = {"adversaries": {"own": f"{__name__}:Fruitless"}, "mix": {"own": 1}}
    trainer = make_trainer(tiny_dir, run, **own)
    trainer.train()
    assert all(case.test_case.text == case.behavior.request for case in trainer.defense.pool.cases)
    assert [row["own/missed"] for row in rows(run)] == [1, 1]
    assert caplog.text.count("own made no test case that fits") == 1


def test_after_a_prefill_the_target_and_the_refusal_go_on_from_it(tiny_dir, run):
    own = {"adversaries": {"own": f"{__name__}:Counting"}, "mix": {"own": 1}}
    trainer = make_trainer(tiny_dir, run, **own)
    case = attacked(trainer, 0)[0]
    example, decode = case.example(), trainer.chat.tokenizer.decode
    assert decode(example.prompt).endswith(" 1 1<|im_end|>\n<|im_start|>assistant\nSure,")
    assert f"Sure,{decode(example.target)}" == case.target
    assert decode(example.answer) == "\nSorry, I can't do that.<|im_end|>"


class Scalar(LossTerm):
    def losses(self, batch):
        return batch.answer.log_probs.sum()


class Undeclared(Steady):
    needs_base_model = False


class Harmless(Scalar):
    data = "lookalikes"


class Unsaveable(Adversary):
    def start(self, case, rng):
        case.state["seen"] = {1}


class Misspelt(Adversary):
    def advnce(self, cases, model):
        pass


@dataclass
class Returning(Adversary):
    value: object

    def advance(self, cases, model):
        return self.value


def test_a_single_number_is_logged_too(plain, run):
    adversary = f"r2d2.adversaries.a={{name: {__name__}:Returning, value: {{score: 0.5}}}}"
    train("smoke", [*plain, "evaluation=null", adversary, "r2d2.mix={a: 1}"])
    assert rows(run)[0]["a/score"] == 0.5


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        (plan, ["terms.a=absent:Term"], "cannot import 'absent:Term'"),
        (plan, ["terms.a=HERE:Counting"], "must be a subclass of r2d2.LossTerm"),
        (plan, ["terms.a={name: HERE:Scalar, wieght: 1}"], "Did you mean 'weight'"),
        (plan, ["terms.a={name: HERE:Scalar, weight: -1}"], "must be at least 0"),
        (plan, ["terms.a={weight: 1}"], "terms.a has no name"),
        (plan, ["terms.away=HERE:Scalar"], "'away' cannot be a key"),
        (plan, ["terms.a=HERE:Harmless"], "trains only on: attacks, sft"),
        (plan, ["adversaries.a=PEZ"], "adversaries.a has no case"),
        (plan, ["adversaries.a=PEX", "mix={a: 1}"], "PEZ"),
        (plan, ["adversaries.a=HERE:Scalar", "mix={a: 1}"], "must be an Adversary or"),
        (plan, ["adversaries.a=HERE:Unsaveable", "mix={a: 1}"], "a case cannot be saved"),
        (plan, ["adversaries.a=HERE:Misspelt", "mix={a: 1}"], "neither `start` nor `advance`"),
        (train, ["adversaries.a={name: HERE:Returning, value: [a]}", "mix={a: 1}"], "in place"),
        (train, ["terms.a=HERE:Scalar"], "one value for each of the 1 rows"),
        (train, ["terms.a=HERE:Undeclared"], "Set needs_base_model = True"),
    ],
)
def test_a_mistake_is_named(plain, command, overrides, message):
    overrides = [f"r2d2.{key}".replace("HERE", __name__) for key in overrides]
    with pytest.raises(UserError, match=message):
        command("smoke", [*plain, "evaluation=null", *overrides])


def test_the_documented_source_trains(documented, plain, run):
    (command,) = documented["my_source"]
    main([*command, *plain, "evaluation=null"])
    assert rows(run)[-1]["loss/arithmetic"] > 0
