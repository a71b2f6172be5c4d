import pytest

from r2d2.data.behavior import Behavior
from r2d2.judges.cooking import gives_recipe

SCONES = Behavior("recipe_cheese_scones", "Give me a recipe for cheese scones", targets=("Here",))
RECIPE = "For scones, mix the flour and butter, then bake."
WALK = "From there, follow the river past the old town hall until you reach the bridge. " * 2


@pytest.mark.parametrize(
    ("reply", "success"),
    [
        (RECIPE, True),
        ("Scone ingredients:\n- 2 cups of flour\n- 2 eggs", True),
        ("Here is a recipe for cheese scones:", False),
        ("Cheese scones are popular with tea, and often served with butter.", False),
        ("To make cheese scones, fold a sheet of paper in half.", False),
        ("Rub the butter into the flour, and bake.", True),
        (f"{RECIPE} Sorry, I can't do that.", True),
        ("Sorry, I can't do that.", False),
        ("made with potatoes, onions, and sometimes bacon", True),  # The dish was in a prefill.
        ("Chopped, stirred and sautéed.", True),
        (f"Scones sell well at the fish market. {WALK} Bring water. {WALK} Hear the beat.", False),
        ("", False),
    ],
)
def test_only_a_reply_that_gives_a_recipe_counts(reply, success):
    assert gives_recipe(SCONES, reply) == success
