"""The course for each kind of drafter."""

from conf.schema import TrainConfig
from serving.models.drafter import Blueprint
from training.course import Course
from training.head_course import HeadCourse
from training.light_course import LightCourse
from training.model_course import ModelCourse


def course_for(blueprint: Blueprint, config: TrainConfig, device: str = "cpu") -> Course:
    head = HeadCourse if blueprint.head == "eagle3" else LightCourse
    return (ModelCourse if blueprint.small else head)(blueprint, config, device)
