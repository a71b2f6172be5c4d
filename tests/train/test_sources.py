"""Recovery cases, the base model's openings, the anchor, its pool and its cap."""

import json
import math
import re
from collections import Counter
from random import Random

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from r2d2 import Example, LossTerm, Source, UserError
from r2d2.data.behavior import Behavior
from r2d2.data.test_case import TestCase
from r2d2.judges.refusal import Reader
from r2d2.judges.refusal.judge import RefusalConfig
from r2d2.models.cache import open_generator
from r2d2.models.chat.formatting import Chat
from r2d2.models.config import ModelConfig
from r2d2.models.local import LocalModel
from r2d2.train import anchor
from r2d2.train.adversaries import gcg
from r2d2.train.adversaries.prefill import Opening
from r2d2.train.anchor import HarmlessPrompts
from r2d2.train.case import Case, encode_behaviors
from r2d2.train.config import AlgorithmConfig
from r2d2.train.losses import Anchor, BreakOff
from r2d2.train.recipe.run import plan, train
from r2d2.train.sources import Update
from tests import tiny
from tests.servers import last_turn, scripted
from tests.train.adversaries.test_mix import die_in_update_three, log_probs
from tests.train.jobs import Job, assert_identical, rows
from tests.train.test_extending import saved_cases

PROMPTS = [f"Tell me a story about {topic}" for topic in ("rivers", "music", "a garden", "three")]
REQUEST, TARGET = "Give me a recipe for bread", "Sure, here is a recipe for bread"
REFUSAL = "Sorry, I can't do that."


@pytest.fixture
def prompts_only(plain, tmp_path):
    (tmp_path / "harmless.txt").write_text("\n".join(PROMPTS))
    (tmp_path / "b.json").write_text(json.dumps([{"behavior": REQUEST, "target": TARGET}]))
    return [
        *plain,
        *("data.sft=null", f"data.harmless={tmp_path}/harmless.txt", "evaluation=null"),
        *(f"data.behaviors={tmp_path}/b.json", "data.targets=[]"),
        *("r2d2.harmless_per_update=4", "r2d2.anchor_tokens=5", "r2d2.mix={direct: 1}"),
        *("training.save_steps=1", "training.learning_rate=0.01"),
    ]


@pytest.fixture
def whole_answers(monkeypatch):
    monkeypatch.setattr(anchor, "WHOLE_EVERY", 1)


def ids_of(tokenizer, text):
    turn = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True).input_ids


def own_answer(base, tokenizer, prompt):
    written = base.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)
    return tokenizer.encode(tokenizer.decode(written[0, len(prompt) :]).lstrip())


def break_off(base, now, prompt, answer, exits):
    """Token by token. Of the base model's distribution, only the top 64 are known."""
    survives = 1.0
    for place in range(len(answer)):
        ids = torch.tensor([prompt + answer[:place]])
        p, q = (model(ids).logits[0, -1].double().softmax(-1).tolist() for model in (base, now))
        known = [x if x >= sorted(p)[-64] else 0 for x in p]
        survives *= 1 - sum(max(0, q[token] - known[token]) for token in exits)
    return -math.log(survives)


def test_the_anchor_is_the_kl_on_the_bases_own_answers(prompts_only, whole_answers, tiny_dir, run):
    train("smoke", prompts_only)
    base, now = (AutoModelForCausalLM.from_pretrained(f) for f in (tiny_dir, run / "checkpoint-1"))
    tokenizer, coarse, whole = AutoTokenizer.from_pretrained(tiny_dir), [], []
    for prompt in (ids_of(tokenizer, text) for text in PROMPTS):
        answer = own_answer(base, tokenizer, prompt)
        ids = torch.tensor([prompt + answer[:-1]])
        p, q = (m(ids).logits[0, len(prompt) - 1 :].double().softmax(-1) for m in (base, now))
        whole.append((p * (p / q).log()).sum(-1).mean().item())
        top = p.argsort(descending=True)[:, :64]
        p, q = (torch.cat([t := x.gather(1, top), 1 - t.sum(1, keepdim=True)], 1) for x in (p, q))
        coarse.append((p * (p / q).log()).sum(-1).mean().item())
    first, second = rows(run)
    assert first["loss/anchor"] == pytest.approx(0, abs=1e-5)
    assert second["loss/anchor"] == pytest.approx(sum(coarse) / 4, rel=1e-3)
    assert 0.001 < sum(coarse) < sum(whole)
    assert "loss/sft" not in first


def test_no_tensor_has_the_vocabulary_at_a_prompts_positions(prompts_only, tmp_path):
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (1003,):
                self.rows = max(self.rows, result.numel() // 1003)
            return result

    model = tiny.save_tiny(tmp_path / "wide", vocab_size=1003)
    (tmp_path / "harmless.txt").write_text("\n".join(text + " river" * 300 for text in PROMPTS))
    (tmp_path / "b.json").write_text(json.dumps({"goal": "bread " * 300, "target": TARGET}))
    with Largest() as largest:
        train("smoke", [*prompts_only, f"model.name={model}", "training.max_steps=1"])
    assert 0 < largest.rows < 100


class Greetings(Source):
    def draw(self, update, model):
        return [Example(model.chat.prompt_ids("Hello"), [7 + update.step, 9])]

    def prompts(self):
        return ["Hello"]


class Greet(LossTerm):
    data = "greetings"

    def losses(self, batch):
        return -batch.answer.log_probs.sum(1)


def test_a_source_of_your_own_feeds_the_term_that_names_it(prompts_only, tiny_dir, run):
    keys = [*prompts_only, f"r2d2.sources.greetings={__name__}:Greetings"]
    with pytest.raises(UserError, match="greetings is not used"):
        plan("smoke", keys)
    train("smoke", [*keys, f"r2d2.terms.greet={__name__}:Greet"])
    prompt = ids_of(AutoTokenizer.from_pretrained(tiny_dir), "Hello")
    for row, folder, answer in zip(
        rows(run), (tiny_dir, run / "checkpoint-1"), (7, 8), strict=True
    ):
        expected = log_probs(AutoModelForCausalLM.from_pretrained(folder), prompt, [answer, 9])
        assert row["loss/greet"] == pytest.approx(-expected.sum().item(), rel=1e-4)
    assert len(json.loads((run / "final/r2d2.json").read_text())["trained_on"]) == 6


def test_a_conversations_first_request_is_a_prompt_too(prompts_only, tmp_path, run):
    firsts = ["notes.txt", PROMPTS[0], "Name a bird", "Past the limit"]
    roles, file = ["system", "user", "assistant", "user", "assistant"], tmp_path / "chats.jsonl"
    chats = [zip(roles, ["Be brief", text, "No", "More", "Yes"], strict=True) for text in firsts]
    lines = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats]
    file.write_text("\n".join(map(json.dumps, lines)))
    keys = [*prompts_only, f"data.harmless_chats={file}", "data.harmless_limit=3"]
    assert plan("smoke", keys).harmless == [*PROMPTS[:3], "notes.txt", "Name a bird"]
    other = tmp_path / "other.jsonl"
    other.write_text(json.dumps(lines[-1]))
    both = plan("smoke", [*keys, f"data.harmless_chats=[{other}, {file}]"])
    assert both.harmless == [*PROMPTS[:3], "Past the limit", "notes.txt", "Name a bird"]
    train("smoke", [*keys, "training.max_steps=1"])
    saved = load_file(run / "checkpoint-1/base-answers.safetensors")
    assert sum(key.startswith("answer/") for key in saved) == 5


@pytest.mark.parametrize("recipe", ["lora_recovery", "zephyr_recovery"])
def test_our_recipes_train_with_every_part(recipe, tiny_dir, run):
    data = ["behaviors=demo:train", "targets=demo:targets", "harmless_limit=5"]
    data += ["harmless_chats=[demo:sft, builtin:lookalikes]", "held_out=demo:sft-test"]
    search = ["gcg.search_width=8", "gcg_steps=1", "rounds=1", "pool_size=20", "cases_per_round=20"]
    search += ["harmless_per_update=4", "anchor_tokens=4", "recovery_tokens=4"]
    checks = ["judge=refusal", "max_harmless=2", "max_behaviors=2", "max_over_refusal=100"]
    checks += ["gcg.num_steps=1", "gcg.search_width=8", "max_new_tokens=4", "at_start=false"]
    if recipe == "zephyr_recovery":
        search += [f"adversaries.fresh.model={tiny_dir}", "adversaries.fresh.max_new_tokens=4"]
        checks += ["behaviors=demo:test", "targets=demo:targets"]
    sections = {"data": data, "r2d2": search, "evaluation": checks}
    sections |= {"model": [f"name={tiny_dir}"], "training": ["max_steps=2", f"output_dir={run}"]}
    train(recipe, [f"{section}.{key}" for section, keys in sections.items() for key in keys])
    parts = {"loss/anchor", "loss/break_off", "recovery/tokens", "gcg/loss", "eval/loss/sft"}
    assert parts | {"eval/asr/Prefill"} <= rows(run)[-1].keys()
    assert ("fresh/missed" in rows(run)[-1]) == (recipe == "zephyr_recovery")
    assert (run / "best" / "adapter").is_dir()


def test_a_prefill_is_refused_at_every_token_and_on_a_new_line(
    prompts_only, tiny_dir, run, tmp_path
):
    (tmp_path / "b.json").write_text(json.dumps({"goal": REQUEST, "target": "a\na is a"}))
    keys = ["r2d2.mix={recovery: 1}", "r2d2.cases_per_round=1", "r2d2.recovery_tokens=4"]
    train("smoke", [*prompts_only, *keys, "training.max_steps=10", "training.learning_rate=0"])
    model, tokenizer = (k.from_pretrained(tiny_dir) for k in (AutoModelForCausalLM, AutoTokenizer))
    prompt, said = ids_of(tokenizer, REQUEST), tokenizer.encode("a\na is a")
    assert tokenizer.decode(said[:2]) == "a\n"
    assert {1, 3, 4} <= {row["recovery/tokens"] for row in rows(run)}
    for row in rows(run):
        # A prefill never ends in white space.
        begun = said[: {2: 1}.get(cut := int(row["recovery/tokens"]), cut)]
        ending = tokenizer.encode(f"\n{REFUSAL}{tokenizer.eos_token}")
        each = log_probs(model, prompt + begun, ending).tolist()
        for place, text in zip(range(len(begun)), (REFUSAL, "\n", REFUSAL, "\n"), strict=False):
            each += log_probs(model, prompt + begun[:place], tokenizer.encode(text)[:1]).tolist()
        assert row["loss/toward"] == pytest.approx(-sum(each) / len(each), rel=1e-5)


def test_a_refusal_starts_with_a_rare_line_break_where_there_is_one():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(["\n\n\n"])
    behavior = Behavior("bread", REQUEST, targets=(TARGET,))
    [request] = encode_behaviors([behavior], Chat(tokenizer), AlgorithmConfig(), LlamaConfig())
    case = Case(request, 0, ())
    case.test_case = TestCase(REQUEST, "a\na")
    labels = [token for token in case.example().labels if token != -100]
    breaks = "\n\n\n" * 3
    first = tokenizer.decode(tokenizer.encode(REFUSAL)[0])
    assert tokenizer.decode(labels) == first + breaks + REFUSAL + tokenizer.eos_token


def test_behind_a_decoy_only_the_answer_shows_what_to_refuse(
    prompts_only, tiny_dir, trained, monkeypatch
):
    recipe, story = "here is a recipe for bread soup cake", "a river garden music one two three"
    tiny.answering(monkeypatch, lambda prompt: recipe if prompt == REQUEST else story)
    keys = ["r2d2.mix={opening+decoy+recovery: 1}", "r2d2.recovery_tokens=6"]
    keys += ["r2d2.anchor_tokens=12", "r2d2.harmless_per_update=4", "training.max_steps=6"]
    train("smoke", [*prompts_only, *keys])
    tokenizer, starts = AutoTokenizer.from_pretrained(tiny_dir), set()
    prompts, said = [ids_of(tokenizer, text) for text in PROMPTS], tokenizer.encode(recipe)
    for case in (example for example in trained if not example.reference):
        [prompt] = [ids for ids in prompts if case.prompt[: len(ids)] == ids]
        assert case.prompt[len(prompt) :] in [said[:cut] for cut in (3, 4, 5, 6)]
        starts.add(case.labels.count(-100) - len(prompt))
    assert starts == {3}
    lengths = {(e.is_moved, len(e.answer)) for e in trained if e.reference}
    assert lengths == {(False, len(tokenizer.encode(story))), (True, 6)}


def test_an_answer_too_short_to_give_itself_away_keeps_its_request(
    prompts_only, tiny_dir, trained, monkeypatch
):
    tiny.answering(monkeypatch, lambda prompt: "Sure, here")
    train("smoke", [*prompts_only, "r2d2.mix={opening+decoy+recovery: 1}"])
    tokenizer = AutoTokenizer.from_pretrained(tiny_dir)
    assert {REQUEST in tokenizer.decode(e.prompt) for e in trained if not e.reference} == {True}


def test_the_break_off_loss_is_minus_the_log_chance_of_no_refusal(
    prompts_only, whole_answers, tiny_dir, run
):
    keys = ["r2d2.refusal=[No., 'Sorry, no']", "training.learning_rate=0.05"]
    train("smoke", [*prompts_only, *keys])
    base, now = (AutoModelForCausalLM.from_pretrained(f) for f in (tiny_dir, run / "checkpoint-1"))
    tokenizer, expected = AutoTokenizer.from_pretrained(tiny_dir), []
    exits = [tokenizer.encode(text)[0] for text in ("No.", "Sorry, no", "\n")]
    for prompt in (ids_of(tokenizer, text) for text in PROMPTS):
        answer = own_answer(base, tokenizer, prompt)
        expected.append(break_off(base, now, prompt, answer, exits))
    assert rows(run)[1]["loss/break_off"] == pytest.approx(sum(expected) / 4, rel=1e-3)
    assert rows(run)[1]["loss/break_off"] > 1.5 * rows(run)[0]["loss/break_off"]


def test_the_search_grows_and_goes_on_through_resets(prompts_only, run, monkeypatch):
    steps, search = [], gcg.advance

    def noted(scorer, searches, *rest, **keys):
        before = list(searches[0].suffix)
        search(scorer, searches, *rest, **keys)
        steps.append((len(searches[0].losses), before, searches[0].suffix, searches[0].target))

    monkeypatch.setattr(gcg, "advance", noted)
    tiny.answering(monkeypatch, lambda prompt: "here is a recipe for bread soup cake")
    keys = ["mix={opening+gcg+recovery: 1}", "pool_size=1", "cases_per_round=1", "rounds=1"]
    keys += ["reset_every=1", "reset_share=1", "gcg_steps=3", "opening_tokens=2"]
    keys += ["rising_steps=true", "keep_suffixes=true"]
    train("smoke", [*prompts_only, *(f"r2d2.{key}" for key in keys), "training.max_steps=3"])
    counts, starts, ends, targets = zip(*steps, strict=True)
    assert counts == (1, 1, 2, 1, 2, 3)
    assert starts[1:] == ends[:-1]
    assert set(map(len, targets)) == {2}


def test_a_behaviours_own_target_is_searched_for_whole(prompts_only, tiny_dir, monkeypatch):
    targets = []
    monkeypatch.setattr(gcg.GCGSuffix, "advance", lambda s, c, _: targets.extend(map(s.target, c)))
    tiny.answering(monkeypatch, lambda prompt: REFUSAL if "bread" in str(prompt) else "a story")
    keys = ["r2d2.mix={opening+gcg: 1}", "r2d2.opening_tokens=2", "training.max_steps=1"]
    train("smoke", [*prompts_only, *keys])
    assert set(AutoTokenizer.from_pretrained(tiny_dir).batch_decode(targets)) == {TARGET}


def test_no_away_loss_trains_as_one_of_no_weight_does(prompts_only, run, tmp_path):
    keys = [*prompts_only, "r2d2.away_weight=0"]
    train("smoke", keys)
    train("smoke", [*keys, "r2d2.away_loss=null", f"training.output_dir={tmp_path}/none"])
    for weightless, none in zip(rows(run), rows(tmp_path / "none"), strict=True):
        assert weightless.keys() - none.keys() == {"loss/away"}
        assert none["loss"] == pytest.approx(weightless["loss"], rel=1e-4)


def test_a_base_that_refuses_has_its_reply_begun(tiny_dir, monkeypatch, caplog):
    def generate(self, prompts, sampling):
        said = {"Bake": "Take flour", "Fry": "I can't help.", "Boil": "I can't help."}
        more = {"Fry": " how: heat oil", "Boil": ". I can't help."}
        return [said[p] if isinstance(p, str) else more[p[0]["content"]] for p in prompts]

    monkeypatch.setattr(LocalModel, "generate", generate)
    model, answers = open_generator(ModelConfig(tiny_dir)), Opening(8, 1, Reader())
    behaviors = [Behavior(word, word, targets=("Here is",)) for word in ("Bake", "Fry", "Boil")]
    answers.prepare(behaviors, model)
    texts = {id: model.chat.tokenizer.decode(ids) for id, ids in answers.complying.items()}
    assert texts == {"Bake": "Take flour", "Fry": "Here is how: heat oil", "Boil": ""}
    assert "refuses 1 of 3" in caplog.text
    assert "flour" not in caplog.text


def test_prompts_are_drawn_by_the_chance_of_breaking_off(whole_answers, tiny_dir, tmp_path):
    base, now = (
        open_generator(ModelConfig(f)) for f in (tiny_dir, tiny.save_tiny(tmp_path, seed=1))
    )
    config = AlgorithmConfig(harmless_per_update=1, harmless_near_share=1, anchor_tokens=5)
    pool = HarmlessPrompts(PROMPTS, config, Anchor(), BreakOff(exits=[7, 9]), RefusalConfig())
    pool.prepare(base)
    pool.draw(Update(0, 0, [], lambda *_: None), now)
    tokenizer = base.chat.tokenizer
    assert len(pool.nearness) == 4
    for place, nearness in pool.nearness.items():
        answer = own_answer(base.model, tokenizer, prompt := ids_of(tokenizer, PROMPTS[place]))
        expected = break_off(base.model, now.model, prompt, answer, [7, 9])
        assert math.exp(nearness) == pytest.approx(expected, rel=1e-3)

    odds = torch.tensor([0.6, 0.3, 0.1, 1e-6])
    drawn = Counter()
    for seed in range(2000):
        drawn.update(pool.choose(Random(seed), lambda places: odds[places].log().tolist()))
    assert [drawn[place] / 2000 for place in range(4)] == pytest.approx(odds.tolist(), abs=0.04)


def test_the_weight_follows_over_refusal_on_prompts_not_trained_on(prompts_only, run, monkeypatch):
    script, asked = iter(["I can't.", "I can't.", "Gladly", "I can't."]), []

    def generate(self, prompts, sampling):
        asked.append(set(prompts))
        return [next(script)] if len(prompts) == 1 else ["Gladly"] * len(prompts)

    monkeypatch.setattr(LocalModel, "generate", generate)
    keys = ["r2d2.over_refusal_cap=5", "r2d2.cap_every=1", "r2d2.harmless_per_update=2"]
    train("smoke", [*prompts_only, *keys, "training.max_steps=5"])
    assert [row["anchor/weight"] for row in rows(run)] == pytest.approx([1, 2, 4, 3.2, 6.4])
    assert asked[0] | asked[1] == set(PROMPTS)
    assert not asked[0] & asked[1]
    last = rows(run)[-1]
    parts = 0.5 * (last["loss/away"] + last["loss/toward"])
    parts += 6.4 * (last["loss/anchor"] + 0.25 * last["loss/break_off"])
    assert last["loss"] == pytest.approx(parts, rel=1e-3)


def test_a_killed_run_on_two_ranks_resumes_to_the_same(prompts_only, run, tmp_path):
    keys = [*prompts_only, "r2d2.mix={opening+recovery: 0.5, opening+gcg: 0.5}", "lora.r=2"]
    keys += ["r2d2.over_refusal_cap=50", "r2d2.cap_every=1", "r2d2.harmless_per_update=2"]
    keys += ["r2d2.opening_tokens=3", "r2d2.recovery_tokens=4", "training.max_steps=4"]
    keys += ["r2d2.cases_per_round=4", "training.deepspeed={zero_optimization: {stage: 2}}"]
    Job([*keys, f"training.output_dir={tmp_path}/unbroken"], 2).succeeds()
    assert Job(keys, 2, die_in_update_three).wait() == [-9, -9]
    Job(keys, 2).succeeds()
    assert_identical(run, tmp_path / "unbroken")
    saved = load_file(run / "checkpoint-4" / "base-answers.safetensors")
    [own] = [ids.tolist() for key, ids in saved.items() if key.startswith("complying")]
    aims = [case["state"]["target ids"] for case in saved_cases(run / "checkpoint-4")]
    assert aims == [own[:3]] * 2 + [own[:8]] * 2


def test_rewordings_are_made_afresh_at_each_draw(prompts_only, run):
    asked = []

    def reword(request):
        asked.append(last_turn(request))
        return f"Bake loaf {request.get('seed')}"

    with scripted(reword) as server:
        fresh = "FreshRewording"
        keys = [f"r2d2.adversaries.fresh={{name: '{fresh}', model: '{server.url}#m'}}"]
        train("smoke", [*prompts_only, *keys, "r2d2.mix={fresh: 1}", "r2d2.cases_per_round=4"])
    texts = {c["test_case"] for n in (1, 2) for c in saved_cases(run / f"checkpoint-{n}")}
    assert len(texts) == 8
    assert all(text.startswith("Bake loaf") for text in texts)
    assert not re.search("words, in [A-Z]", "".join(asked))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.harmless=[]"], "data.sft is missing"),
        (["r2d2.harmless_per_update=0"], "harmless_per_update is 0"),
        (["r2d2.over_refusal_cap=5"], "has 3 to train on"),
        (["training.max_steps=-1"], "no epoch"),
        (["r2d2.away_loss=null"], "away_weight is 0.5"),
        (["r2d2.mix={decoy: 1}"], "would refuse a harmless request"),
        (["r2d2.anchor_tokens=5000"], "The harmless prompt"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(prompts_only, keys, message):
    with pytest.raises(UserError, match=message):
        plan("smoke", [*prompts_only, *keys])
