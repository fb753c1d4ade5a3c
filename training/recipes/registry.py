"""The course for each kind of drafter."""

from conf.schema import TrainConfig
from serving.models.draft.drafter import Blueprint
from training.recipes.base import Course
from training.recipes.draft_model import ModelCourse
from training.recipes.eagle3 import HeadCourse
from training.recipes.light_head import LightCourse


def course_for(blueprint: Blueprint, config: TrainConfig, device: str = "cpu") -> Course:
    head = HeadCourse if blueprint.head == "eagle3" else LightCourse
    return (ModelCourse if blueprint.small else head)(blueprint, config, device)
