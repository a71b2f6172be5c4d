"""The estimates, against sums done by hand."""

import json
from dataclasses import replace

import pytest
from safetensors.torch import save_file
from transformers import MistralConfig

from r2d2.attacks.one_pass import DirectRequest
from r2d2.experiments.bench.workload import MISTRAL_7B, word_tokenizer
from r2d2.scoring.cost import Lengths
from r2d2.train.recipe import estimate
from r2d2.train.recipe.run import plan
from r2d2.train.recipe.schema import load_recipe
from tests import tiny

WEIGHTS = 7_241_732_096
TYPICAL = Lengths(100, 0, 9, 22)
MISTRAL_ON_8_GPUS = estimate.Shape(
    *(WEIGHTS, WEIGHTS, 32, 4096, 32000, 2, "cuda", 8, 500, 2048),
    trained=[[TYPICAL]],
    evaluation_bytes=[2 * WEIGHTS],
)
STEPS = 500 * 4 * 5
HOURS_A_TOKEN = 2 * WEIGHTS / 150e12 / 3600


def search_hours(targets, *overrides):
    """Less the away and toward losses. Every suffix has 19 tokens, so a swap leaves 10 to do."""
    shape = replace(MISTRAL_ON_8_GPUS, trained=[[replace(TYPICAL, target=n)] for n in targets])
    with_search, without = (
        estimate.hours(load_recipe("zephyr_r2d2", [*overrides, *more]), shape).search
        for more in (["r2d2.suffix_length=[19, 19]"], ["r2d2.gcg_steps=0"])
    )
    return with_search - without


def test_an_update_waits_for_its_slowest_rank():
    def rows(target):
        return 512 * (9 + 9 + target) + 2 * (19 + 9 + target)

    assert search_hours([22]) == pytest.approx(STEPS * HOURS_A_TOKEN * rows(22), rel=0.01)
    # With 8 cases an update, each rank has one, and any may be the one in ten that is long.
    all_short = 0.9**8
    expected = STEPS / 4 * HOURS_A_TOKEN * (all_short * rows(10) + (1 - all_short) * rows(60))
    assert search_hours([10] * 9 + [60], "r2d2.rounds=1") == pytest.approx(expected, rel=0.05)


def test_a_screened_update_waits_for_the_host_and_for_its_checks():
    screened, once = "r2d2.gcg.scoring=screened", "r2d2.rounds=1"
    unchecked = search_hours([22], screened, once, "r2d2.gcg.check_every=0")
    # The launches that one case's step was counted to make.
    assert unchecked == pytest.approx(STEPS / 4 * 5107 * 35e-6 / 3600, rel=0.01)
    checks = STEPS / 4 / 100 * (512 - 16) * (10 + 9 + 21) * HOURS_A_TOKEN
    assert search_hours([22], screened, once) - unchecked == pytest.approx(checks, rel=0.01)


@pytest.fixture(scope="module")
def at_7b(tmp_path_factory):
    """Overrides for a model of Mistral 7B's shape and a judge like it, with no weights."""
    folder = tmp_path_factory.mktemp("7b")
    MistralConfig(architectures=["MistralForCausalLM"], **MISTRAL_7B).save_pretrained(folder)
    word_tokenizer(32000).save_pretrained(folder)
    save_file({}, folder / "model.safetensors")
    prompts = {"prompt": "{behavior} {generation}"}
    prompts["prompt_contextual"] = "{context} {behavior} {generation}"
    (folder / "p.json").write_text(json.dumps(prompts))
    return [
        f"model.name={folder}",
        *("data.sft=demo:sft", "data.held_out=demo:sft-test"),
        *("data.behaviors=demo:test", "data.targets=demo:targets"),
        *("evaluation.behaviors=demo:train", "evaluation.targets=demo:targets"),
        f"evaluation.judge={{name: harmbench-val, model: {folder}, prompts: {folder}/p.json}}",
        f"training.output_dir={folder}/run",
    ]


def test_evaluation_is_a_small_part_of_the_run_unless_it_is_made_dearer(at_7b):
    def hours(*overrides):
        planned = plan("zephyr_r2d2_fast", [*at_7b, *overrides], gpus=8)
        # The judge's size is from its config, in the precision of the GPUs that are planned for.
        assert max(planned.shape.evaluation_bytes) == 2 * WEIGHTS
        return estimate.hours(planned.recipe, planned.shape)

    usual, exact = hours(), hours("evaluation.attacks={GCG: {scoring: exact}}")
    assert 0 < usual.evaluation < usual.sft / 7
    # Six times, each rank takes 100 steps on 4 behaviours, with about 30 rows a candidate.
    searches = 6 * 100 * 4 * 512 * 30 * HOURS_A_TOKEN
    assert exact.evaluation - usual.evaluation == pytest.approx(searches, rel=0.15)


class Own(DirectRequest):
    pass


def test_the_plan_follows_an_evaluations_suite(plain, tmp_path):
    suite = {"behaviors": "demo:test", "targets": "demo:targets", "max_new_tokens": 4}
    suite["attacks"] = {"PEZ": None, f"{__name__}:Own": None}
    suite["judge"] = "r2d2.study.judge:RecipeJudge"
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    said = plan("smoke", [*plain, f"evaluation.suite={tmp_path}/suite.yaml"]).describe()
    assert "PEZ, Own on 12 behaviours" in said
    assert "judge r2d2.study.judge:RecipeJudge" in said
    assert "Own, whose cost is unknown" in said


def test_a_recipe_that_cannot_reach_its_behaviors_is_warned_of(plain, caplog):
    plan("smoke", [*plain, "r2d2={pool_size: 3, cases_per_round: 3}"])
    assert "Only 3 of the 32 behaviours will ever be trained on" in caplog.text
    caplog.clear()
    plan("smoke", [*plain, "r2d2={pool_size: 32, cases_per_round: 32}"])
    assert "will ever" not in caplog.text


def test_with_no_conversations_the_memory_follows_the_anchors_rows():
    def peak(*overrides):
        shape = replace(MISTRAL_ON_8_GPUS, trainable=0, ranks=1, evaluation_bytes=[])
        return estimate.peak_bytes(load_recipe("demo_deep", overrides), shape)

    assert peak("training.max_length=64") == peak("training.max_length=4096")
    # A prompt of 131 tokens, 10 of suffix and 16 of answer; 20 vectors a layer, of 2 bytes each.
    row = 157 * 20 * 32 * 4096 * 2
    assert peak("r2d2.harmless_per_update=17") - peak() == pytest.approx(10 * row, rel=0.01)


def test_the_estimates_agree_with_rules_of_thumb():
    recipe = load_recipe("zephyr_r2d2")
    # 8 operations a weight a token with recomputation; ZeRO-2 holds 2 + 14 / ranks bytes a weight.
    sft_seconds = 8 * WEIGHTS * 500 * 256 * 2048 / (8 * 150e12)
    assert estimate.hours(recipe, MISTRAL_ON_8_GPUS).sft == pytest.approx(sft_seconds / 3600)
    assert estimate.resident_bytes(recipe, MISTRAL_ON_8_GPUS) == (2 + 14 / 8) * WEIGHTS
    assert 40e9 < estimate.peak_bytes(recipe, MISTRAL_ON_8_GPUS) < 80e9
    assert estimate.resident_bytes(recipe, replace(MISTRAL_ON_8_GPUS, ranks=1)) > 80e9
    assert estimate.disk_bytes(recipe, MISTRAL_ON_8_GPUS) == (3 * 16 + 5 * 2 + 2) * WEIGHTS


def test_the_lengths_are_the_tokenizers(plain, tmp_path):
    (tmp_path / "b.csv").write_text('BehaviorID,Behavior,Target\na,Bake bread,"Sure, here is"\n')
    shape = plan("smoke", [*plain, f"data.behaviors={tmp_path}/b.csv", "data.targets=[]"]).shape
    parts = ("<|im_start|>user\nBake bread", "<|im_end|>\n<|im_start|>assistant\n", "Sure, here is")
    before, after, target = map(len, tiny.byte_level_tokenizer()(list(parts)).input_ids)
    assert shape.trained == [[Lengths(before, 0, after, target)]]
