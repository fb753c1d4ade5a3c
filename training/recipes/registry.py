"""The course for each kind of drafter."""

from conf.schema import TrainConfig
from serving.models.draft.drafter import DrafterSpec
from training.recipes.base import Recipe
from training.recipes.draft_model import DraftModelRecipe
from training.recipes.eagle3 import Eagle3Recipe
from training.recipes.light_head import LightHeadRecipe


def recipe_for(drafter_spec: DrafterSpec, config: TrainConfig, device: str = "cpu") -> Recipe:
    head = Eagle3Recipe if drafter_spec.head == "eagle3" else LightHeadRecipe
    return (DraftModelRecipe if drafter_spec.small else head)(drafter_spec, config, device)
