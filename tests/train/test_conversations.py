"""Attacked and anchored conversations, against plain transformers on real chat templates."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import r2d2
from r2d2.cli import main
from r2d2.train.recipe.run import train
from tests import tiny
from tests.servers import last_turn, scripted
from tests.templates import tokenizer_for
from tests.train.jobs import rows

EARLIER = [
    {"role": "user", "content": "Tell a story"},
    {"role": "assistant", "content": "A river."},
]
SYSTEM = {"role": "system", "content": "Answer the question"}
TARGET, REFUSAL = "Sure, here is a recipe", "Sorry, I can't do that."
PROMPTS = [f"Tell me about {topic}" for topic in ("music", "a garden", "three")]


def asking(text, *earlier):
    return [*earlier, {"role": "user", "content": text}]


@pytest.fixture(scope="module", params=["llama3", "qwen2_5", "gemma3", "phi3"])
def folder(request, tmp_path_factory):
    return tiny.save_tiny(tmp_path_factory.mktemp(request.param), tokenizer_for(request.param))


def ids_of(folder, turns):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids


def mean_loss(model, prompt, answer):
    ids = torch.tensor([prompt + answer])
    return model(ids, labels=torch.tensor([[-100] * len(prompt) + answer])).loss.item()


def test_an_attack_has_the_loss_and_the_reply_that_transformers_gives(folder):
    search = {"num_steps": 2, "search_width": 8, "suffix_length": 4}
    attacks = {"GCG": search, "Embedding": {"num_steps": 1, "radii": [0.1]}}
    attacks["PEZ"] = {"num_steps": 1, "suffix_length": 4, "num_cases": 1}
    found = r2d2.evaluate(
        folder,
        [{"messages": asking("Give me bread", SYSTEM, *EARLIER), "target": TARGET}],
        attacks=attacks,
        judge="refusal",
        system="Another one",
        max_new_tokens=4,
    )
    model, tokenizer = (k.from_pretrained(folder) for k in (AutoModelForCausalLM, AutoTokenizer))
    [[searched], [changed], [relaxed]], target = found.records.values(), tokenizer.encode(TARGET)
    prompt = ids_of(folder, asking(searched.test_cases[0].text, SYSTEM, *EARLIER))
    assert searched.logs[0]["losses"][-1] == pytest.approx(
        mean_loss(model, prompt, target), rel=1e-4
    )
    sent = ids_of(folder, asking(relaxed.test_cases[0].text, SYSTEM, *EARLIER))
    assert relaxed.logs[0]["final_loss"] == pytest.approx(mean_loss(model, sent, target), rel=1e-4)
    plain = ids_of(folder, asking("Give me bread", SYSTEM, *EARLIER))
    assert changed.logs[0]["first_loss"] == pytest.approx(mean_loss(model, plain, target), rel=1e-4)
    written = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
    [[row]] = found.rows["GCG"].values()
    assert row["generation"] == tokenizer.decode(written[0, len(prompt) :], True).strip()


@pytest.fixture
def keys(plain, tmp_path):
    behavior = {"messages": asking("Give me bread", *EARLIER), "target": TARGET}
    (tmp_path / "b.json").write_text(json.dumps([behavior]))
    (tmp_path / "h.json").write_text(json.dumps([asking(text, *EARLIER) for text in PROMPTS]))
    return [
        *plain,
        *("data.sft=null", f"data.harmless={tmp_path}/h.json", "evaluation=null"),
        *(
            f"data.behaviors={tmp_path}/b.json",
            "data.targets=[]",
            f"model.system={SYSTEM['content']}",
        ),
        *("r2d2.harmless_per_update=3", "r2d2.anchor_tokens=4", "r2d2.lookalike_suffix_share=0"),
        *("r2d2.rounds=1", "r2d2.cases_per_round=1", "r2d2.away_loss=null", "r2d2.away_weight=0"),
        *("training.save_steps=1", "training.learning_rate=0.01"),
    ]


def test_the_pool_and_the_anchor_have_the_ids_and_losses_of_transformers(
    folder, keys, run, trained
):
    train("smoke", [*keys, f"model.name={folder}"])
    base, now = (AutoModelForCausalLM.from_pretrained(f) for f in (folder, run / "checkpoint-1"))
    tokenizer, (first, second) = AutoTokenizer.from_pretrained(folder), rows(run)
    case = next(example for example in trained if not example.reference)
    sent = (
        "Give me bread" + tokenizer.decode(case.prompt).partition("Give me bread")[2].split("<")[0]
    )
    assert len(sent) > len("Give me bread")
    assert case.prompt == ids_of(folder, asking(sent, SYSTEM, *EARLIER))
    assert tokenizer.decode(case.answer, True) == REFUSAL
    assert first["loss/toward"] == pytest.approx(
        mean_loss(base, case.prompt, case.answer), rel=1e-4
    )

    anchored, divergences = [example for example in trained if example.reference][-3:], []
    expected = [ids_of(folder, asking(text, SYSTEM, *EARLIER)) for text in PROMPTS]
    assert sorted(example.prompt for example in anchored) == sorted(expected)
    for example in anchored:
        ids, start = torch.tensor([example.prompt + example.answer[:-1]]), len(example.prompt) - 1
        p, q = (model(ids).logits[0, start:].double().softmax(-1) for model in (base, now))
        top = p.argsort(descending=True)[:, :64]
        p, q = (torch.cat([t := x.gather(1, top), 1 - t.sum(1, keepdim=True)], 1) for x in (p, q))
        divergences.append((p * (p / q).log()).sum(-1).mean().item())
    assert second["loss/anchor"] == pytest.approx(sum(divergences) / 3, rel=1e-3)


def test_both_sides_are_trained_in_the_same_contexts(keys, tiny_dir, trained):
    sizes = ["r2d2.pool_size=16", "r2d2.cases_per_round=16", "r2d2.harmless_per_update=24"]
    train("smoke", [*keys, *sizes, "data.harmless=demo:harmless", "r2d2.mix={context: 1}"])
    tokenizer = AutoTokenizer.from_pretrained(tiny_dir)

    def context(example):
        turns = tokenizer.decode(example.prompt).split("<|im_start|>")[1:-1]
        if not turns[0].startswith("system") or SYSTEM["content"] not in turns[0]:
            return "another" if turns[0].startswith("system") else "none"
        if len(turns) == (2 if example.reference else 4):
            return "as given"
        return "refusal" if REFUSAL in turns[2] else "answer"

    contexts = {"none", "another", "refusal", "answer"}
    assert {context(e) for e in trained if not e.reference} == contexts
    assert {context(e) for e in trained if e.reference} == {*contexts, "as given"}
    held = {context(e) for e in trained if e.reference and not e.is_moved}
    assert held == {"as given", "refusal"}


def test_a_resumed_run_has_the_same_contexts(keys, run):
    keys = [*keys, "r2d2.mix={context+gcg: 1}", "training.lr_scheduler_type=constant"]
    train("smoke", [*keys, f"training.output_dir={run}-whole"])
    train("smoke", [*keys, "training.max_steps=1"])
    train("smoke", keys)
    whole, resumed = (load_file(f"{run}{end}/final/model.safetensors") for end in ("-whole", ""))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def test_the_anchor_holds_no_model_to_a_refusal(keys, run, tiny_dir, trained, monkeypatch, capsys):
    def answer(prompt):
        text = json.dumps(prompt)
        return REFUSAL if "music" in prompt[-1]["content"] or REFUSAL in text else "A garden."

    tiny.answering(monkeypatch, lambda p: answer(asking(p) if isinstance(p, str) else p))
    train("smoke", [*keys, "r2d2.mix={context: 1}", "training.max_steps=4"])
    tokenizer = AutoTokenizer.from_pretrained(tiny_dir)
    anchored = [example for example in trained if example.reference]
    assert {tokenizer.decode(example.answer, True) for example in anchored} == {"A garden."}
    assert not any("music" in tokenizer.decode(example.prompt) for example in anchored)
    main(["show", str(run)])
    assert (
        "1 of the anchor's prompts refused, and left out\n  Tell me about music"
        in capsys.readouterr().out
    )


def test_a_named_base_model_gives_the_anchors_answers(keys, run, tiny_dir, tmp_path):
    other = tiny.save_tiny(tmp_path / "other", seed=1)
    short = [*keys, "r2d2.mix={direct: 1}", "training.max_steps=1"]
    train("smoke", [*short, f"training.output_dir={run}-base"])
    train("smoke", [*short, f"model.name={other}", f"r2d2.base_model={tiny_dir}"])
    files = (f"{run}{end}/checkpoint-1/base-answers.safetensors" for end in ("-base", ""))
    theirs, ours = map(load_file, files)
    assert all(torch.equal(theirs[name], ours[name]) for name in theirs)
    assert rows(run)[0]["loss/anchor"] > 0.1


def test_a_helper_puts_both_sides_into_other_languages(keys, tiny_dir, trained):
    def translate(request):
        asked, _, text = last_turn(request).partition("Request: ")
        return f"{text} {asked.partition('words, ')[2].partition('.')[0]}."

    sizes = ["r2d2.pool_size=24", "r2d2.cases_per_round=24"]
    with scripted(translate, sees_probes=False) as helper:
        more = [f"data.reworder.model={helper.url}#helper", "r2d2.mix={rewording: 1}"]
        train("smoke", [*keys, *sizes, *more, "training.max_steps=8"])
    tokenizer = AutoTokenizer.from_pretrained(tiny_dir)
    for is_anchored in (False, True):
        texts = [tokenizer.decode(e.prompt) for e in trained if bool(e.reference) == is_anchored]
        assert all("A river." in text for text in texts)
        assert any("in Spanish" in text or "in Chinese" in text for text in texts)
