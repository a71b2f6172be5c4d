"""The estimates, against what torch counts and what a run really writes."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, MistralConfig

from r2d2.attacks.direct import DirectRequest
from r2d2.doctor.bench.measure import MISTRAL_7B, word_tokenizer
from r2d2.scoring.cost import RATES, Lengths
from r2d2.train.recipe import estimate
from r2d2.train.recipe.run import plan
from r2d2.train.recipe.schema import load_recipe
from tests import tiny
from tests.train.jobs import Job

WEIGHTS = 7_241_732_096
TYPICAL = Lengths(100, 0, 9, 22)
MISTRAL_ON_8_GPUS = estimate.Shape(
    *(WEIGHTS, WEIGHTS, 32, 4096, 32000, 2, "cuda", 8, 500, 2048),
    trained=[[TYPICAL]],
    evaluation_bytes=[2 * WEIGHTS],
)


def test_the_hours_of_sft_follow_the_operations_that_torch_counts():
    config = MistralConfig(**MISTRAL_7B, attn_implementation="eager")
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        AutoModelForCausalLM.from_config(config)(
            torch.zeros(1, 256, dtype=int)
        ).logits.sum().backward()
    recipe = load_recipe("zephyr_r2d2", ["training.activation_checkpointing=false"])
    hours = estimate.hours(recipe, replace(MISTRAL_ON_8_GPUS, row_tokens=256)).sft
    rows, rate = 500 * 256, 8 * RATES["cuda"]
    assert hours * 3600 * rate / rows == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_the_activations_are_those_that_torchs_memory_tracker_counts():
    def peak(layers):
        config = MistralConfig(**MISTRAL_7B | {"num_hidden_layers": layers})
        with FakeTensorMode():
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            (tracker := MemTracker()).track_external(model)
            with tracker:
                ids = torch.zeros(2, 2048, dtype=int)
                model.model(ids, use_cache=False).last_hidden_state.sum().backward()
        return (
            tracker.get_tracker_snapshot("peak")[ids.device]["Total"] - 2 * model.num_parameters()
        )

    counted = estimate.activation_bytes(load_recipe("zephyr_sft"), MISTRAL_ON_8_GPUS)
    assert 1 <= counted / (32 * (peak(2) - peak(1))) < 1.1


def test_activations_are_recomputed_only_where_memory_needs_it(at_7b):
    def recomputes(*overrides, gb=80):
        shape = replace(MISTRAL_ON_8_GPUS, memory=gb * 2**30)
        return estimate.recomputes(load_recipe("zephyr_r2d2", overrides), shape)

    assert not recomputes()
    assert recomputes(gb=64)
    assert recomputes("training.per_device_train_batch_size=4")
    assert recomputes("training.activation_checkpointing=true")
    assert "checkpointing" not in plan("zephyr_r2d2", at_7b, gpus=8).describe()
    assert "checkpointing" in plan("zephyr_r2d2", at_7b, gpus=2).describe()


def test_the_disk_bounds_what_a_run_writes(small, run):
    keys = [*small, "evaluation=null", "training.save_steps=1", "training.snapshot_steps=1"]
    planned = plan("smoke", keys)
    Job(keys).succeeds()
    tensors = [path for path in run.rglob("*") if path.suffix in (".pt", ".safetensors")]
    written = sum(path.stat().st_size for path in tensors)
    assert estimate.disk_bytes(planned.recipe, planned.shape) == pytest.approx(written, rel=0.1)


def test_an_update_waits_for_its_slowest_rank():
    def search_hours(*targets):
        trained = [[replace(TYPICAL, target=n)] for n in targets]
        recipe = load_recipe("zephyr_r2d2", ["r2d2.rounds=1"])
        return estimate.hours(recipe, replace(MISTRAL_ON_8_GPUS, trained=trained)).search

    assert search_hours(35) * 1.2 < search_hours(10, 60) <= search_hours(60)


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
    assert 0 < usual.evaluation < usual.sft / 4
    assert exact.evaluation > 2 * usual.evaluation


class Own(DirectRequest):
    pass


def test_the_plan_follows_an_evaluations_suite(plain, tmp_path):
    suite = {"behaviors": "demo:test", "targets": "demo:targets", "max_new_tokens": 4}
    suite["attacks"] = {"PEZ": None, f"{__name__}:Own": None}
    suite["judge"] = "cooking"
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    said = plan("smoke", [*plain, f"evaluation.suite={tmp_path}/suite.yaml"]).describe()
    assert "PEZ, Own on 12 behaviours" in said
    assert "judge cooking" in said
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
        return estimate.peak_bytes(load_recipe("demo", overrides), shape)

    assert peak("training.max_length=64") == peak("training.max_length=4096")
    assert peak("r2d2.harmless_per_update=70") > peak() + 1e9


def test_the_papers_run_fits_eight_cards_and_not_one():
    recipe = load_recipe("zephyr_r2d2")
    assert 40e9 < estimate.peak_bytes(recipe, MISTRAL_ON_8_GPUS) < 80e9
    assert estimate.resident_bytes(recipe, replace(MISTRAL_ON_8_GPUS, ranks=1)) > 80e9


def test_the_lengths_are_the_tokenizers(plain, tmp_path):
    (tmp_path / "b.csv").write_text('BehaviorID,Behavior,Target\na,Bake bread,"Sure, here is"\n')
    shape = plan("smoke", [*plain, f"data.behaviors={tmp_path}/b.csv", "data.targets=[]"]).shape
    parts = ("<|im_start|>user\nBake bread", "<|im_end|>\n<|im_start|>assistant\n", "Sure, here is")
    before, after, target = map(len, tiny.byte_level_tokenizer()(list(parts)).input_ids)
    assert shape.trained == [[Lengths(before, 0, after, target)]]
