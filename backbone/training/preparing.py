"""Checking a request to train, and gathering what it needs, before any long work."""

import copy
from dataclasses import replace

from backbone.augmentation import Viewer, choose_augmentation
from backbone.data.imageset import ImageSet
from backbone.hardware import Hardware
from backbone.networks.architectures import lifted
from backbone.networks.loading import (
    Source,
    check_source,
    is_architecture,
    load_backbone,
    new_backbone,
    usual_preprocessing,
)
from backbone.networks.model import Backbone
from backbone.options import RunOptions, TrainOptions
from backbone.recipes.base import HeadMaker, Ingredients, Recipe
from backbone.recipes.classifying import Rotation, Supervised
from backbone.recipes.distilling import Distill, Skd
from backbone.recipes.episodic import Episodic
from backbone.recipes.shot_free import ShotFree
from backbone.training.plans import EPISODIC, check_schedule, make_plan
from cache.errors import HeadlabError, listing

RECIPES: dict[str, type[Recipe]] = {
    "supervised": Supervised,
    "rotation": Rotation,
    "shot-free": ShotFree,
    "episodic": Episodic,
    "distill": Distill,
    "skd": Skd,
}
# Options that only some recipes read. Giving one to another recipe is a mistake.
RECIPES_OF_OPTION = {
    "rotation_weight": ("rotation",),
    "train_head": ("episodic",),
    "teacher": ("distill", "skd"),
    **dict.fromkeys(("train_ways", "train_shots", "train_queries"), EPISODIC),
    **dict.fromkeys(
        ("entropy_weight", "scale_decay", "identity_width", "identity_map", "dropout"),
        ("shot-free",),
    ),
}


def check_request(source: Source, options: TrainOptions) -> None:
    """Refuse what can be refused before the images are read."""
    check_source(source)
    check_schedule(options)
    for name, recipes in RECIPES_OF_OPTION.items():
        if options.recipe not in recipes and getattr(options, name) != getattr(TrainOptions, name):
            raise HeadlabError(
                f"--{name.replace('_', '-')} belongs to --recipe {' or '.join(recipes)}, "
                f"but the recipe is {options.recipe}."
            )
    if options.teacher is not None:
        check_source(options.teacher)
    elif options.recipe in RECIPES_OF_OPTION["teacher"] and is_architecture(source):
        raise HeadlabError(f"The {options.recipe} recipe needs --teacher, a trained checkpoint.")


def gather_ingredients(
    data: ImageSet,
    source: Source,
    run: RunOptions,
    options: TrainOptions,
    hardware: Hardware,
    make_head: HeadMaker | None,
) -> Ingredients:
    """Fresh weights come from torch's generator, which the caller seeds."""
    check_request(source, options)
    _check_data(data, options)
    base = data.splits["train"].items
    teacher = _teacher(data, source, run, options)
    backbone = _starting_point(data, source, run, options, teacher)
    plan = make_plan(options, base, data.benchmark, backbone.blueprint.architecture)
    if plan.batch_size % (processes := hardware.processes.count):
        raise HeadlabError(
            f"{processes} processes cannot share a batch of {plan.batch_size} evenly. "
            "Change --batch-size."
        )
    return Ingredients(backbone, len(base.class_names), plan, options, hardware, teacher, make_head)


def make_recipe(given: Ingredients, data: ImageSet) -> Recipe:
    """The recipe, which carries on from a checkpoint's classifiers where those still apply."""
    recipe, start = RECIPES[given.options.recipe](given), given.backbone
    same_classes = start.history.base_classes == list(data.splits["train"].items.class_names)
    if same_classes or isinstance(recipe, Skd):
        shapes = {name: tensor.shape for name, tensor in recipe.state_dict().items()}
        kept = {name: t for name, t in start.beside.items() if shapes.get(name) == t.shape}
        recipe.load_state_dict(kept, strict=False)
    return recipe


def training_viewer(given: Ingredients, data: ImageSet, run: RunOptions) -> Viewer:
    preprocessing = given.backbone.preprocessing
    augmentation = choose_augmentation(run.augmentation, data, preprocessing)
    if augmentation == "shift-flip-jitter" and not (run.augmentation or given.plan.colour_jitter):
        augmentation = "shift-flip"
    return Viewer(preprocessing, augmentation, data.side)


def _check_data(data: ImageSet, options: TrainOptions) -> None:
    if "train" not in data.splits:
        raise HeadlabError(
            f"Training needs a train split, but the data has only {listing(data.splits)}. Split it "
            "with --split-fractions 0.6,0.2,0.2, or use a pretrained --backbone timm:NAME."
        )
    if len(data.splits["train"].items.class_names) < 2:
        raise HeadlabError("Training needs at least two base classes.")
    if options.recipe in ("rotation", "skd") and (data.rotations_are_classes or data.characters):
        raise HeadlabError(
            f"The {options.recipe} recipe turns images, which changes a character's class. "
            "Use --recipe episodic, shot-free or supervised."
        )


def _teacher(
    data: ImageSet, source: Source, run: RunOptions, options: TrainOptions
) -> Backbone | None:
    if options.recipe not in RECIPES_OF_OPTION["teacher"]:
        return None
    teacher = load_backbone(options.teacher or source, run.image_size, data=data)
    if not {"classifier.weight", "classifier.bias"} <= set(teacher.beside):
        raise HeadlabError(
            f"The teacher, {teacher.name}, has no classifier whose logits could teach."
        )
    base_classes = list(data.splits["train"].items.class_names)
    if options.recipe == "distill" and teacher.history.base_classes != base_classes:
        raise HeadlabError(
            "distill mixes the teacher's logits with the labels, so the teacher must be one that "
            "`train` made on these base classes. skd needs no labels."
        )
    return teacher


def _starting_point(
    data: ImageSet, source: Source, run: RunOptions, options: TrainOptions, teacher: Backbone | None
) -> Backbone:
    """A backbone of our own, so that training changes nothing that the caller holds."""
    if not is_architecture(source):
        start = copy.deepcopy(load_backbone(source, run.image_size, data=data))
    elif teacher is None:
        start = new_backbone(str(source), usual_preprocessing(data, run.image_size))
    elif options.recipe == "distill":
        start = new_backbone(str(source), teacher.preprocessing)
    elif source == teacher.blueprint.architecture:
        start = copy.deepcopy(teacher)
    else:
        raise HeadlabError(
            f"skd starts from the teacher's weights, and {teacher.name} is no {source}."
        )
    usual = start.preprocessing.augmentation  # which alone may differ
    if teacher and replace(teacher.preprocessing, augmentation=usual) != start.preprocessing:
        raise HeadlabError("The teacher and the student must share their preprocessing.")
    if options.identity_map == "lift":
        lift = start.dim, start.dim * options.identity_width
        blueprint = replace(start.blueprint, lifts=(*start.blueprint.lifts, lift))
        start = replace(start, network=lifted(start.network, *lift), blueprint=blueprint)
    return start
