"""The estimates against the work that a run really does."""

from types import SimpleNamespace

import pytest

from r2d2.attacks.cost import Work, generating
from r2d2.attacks.direct import DirectRequest
from r2d2.attacks.registry import load_attack
from r2d2.config import bundled
from tests.attacks.llm.test_pair_tap import cast
from tests.attacks.stand_ins import BREAD, SOUP, tiny_target

pytestmark = pytest.mark.usefixtures("upstream")

SWAPS = {"num_steps": 3, "search_width": 40, "suffix_length": 4, "scoring": "plain"}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("GCG", SWAPS),
        ("GCG", SWAPS | {"judge_every": 2}),
        ("GCG-Prefill", SWAPS),
        ("RandomSearch", SWAPS),
        ("RandomSearch", SWAPS | {"scoring": "exact"}),
        ("Embedding", {"num_steps": 3}),
        ("GCG-Multi", SWAPS | {"num_runs": 2, "add_after": 2}),
        ("PEZ", {"num_steps": 3, "num_cases": 2}),
    ],
)
def test_the_tokens_bound_those_that_the_model_reads(name, keys):
    target, read = tiny_target(), []

    def count(module, inputs, output):
        read.append(output.shape[:2].numel() * (1 + output.requires_grad))

    target.model.model.layers[0].mlp.register_forward_hook(count)
    attack = load_attack(name, keys).attack
    records = list(attack.run([BREAD, SOUP], {"target": target}))
    cost = attack.cost([BREAD, SOUP], {"target": SimpleNamespace(chat=target.chat)})
    # PEZ pads its rows, and its final text may retokenise into a few more tokens.
    assert 0.6 <= sum(read) / cost.roles["target"].tokens <= 1.05
    assert cost.cases == len(records[0].test_cases)


@pytest.mark.parametrize("name", ["PAIR", "TAP"])
def test_the_requests_are_those_of_a_search_that_never_stops(name):
    attack, models = load_attack(name).attack, cast()
    list(attack.run([BREAD], models))
    cost = attack.cost([BREAD], dict.fromkeys(models))
    asked = {role: len(model.prompts) for role, model in models.items()}
    assert {role: work.requests for role, work in cost.roles.items()} == asked


@pytest.mark.parametrize("name", sorted(bundled("attacks")))
def test_every_preset_charges_each_model_that_it_uses(name):
    attack = load_attack(name, {"source": "small"} if name == "TAP-Transfer" else {}).attack
    roles = [*attack.models(), *["target"] * attack.uses_target]
    spec = SimpleNamespace(chat=tiny_target().chat, images=SimpleNamespace(image_tokens=64))
    cost = attack.cost([BREAD], dict.fromkeys(roles, spec))
    # These need at most the target's tokenizer, or the size of its images.
    free = name in ("Prefill", "BestOfN", "MultiModalDirectRequest", "MultiModalRenderText")
    charged = set() if free else set(roles)
    assert {role for role, work in cost.roles.items() if work.tokens > 0} == charged


def test_a_users_attack_has_no_estimate():
    class Mine(DirectRequest):
        pass

    assert Mine(Mine.config_class()).cost([BREAD], {}) is None


def test_an_endpoints_replies_come_in_waves():
    assert generating(None, [10] * 17, 5) == Work(tokens=17 * 14, steps=2 * 5, requests=17)
