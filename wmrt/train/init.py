"""Fine-tuning: a run that starts from another model, wmrt's or imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wmrt.calibrate.action_types import get_stored_declaration
from wmrt.calibrate.names import with_dimension_names
from wmrt.data import Dataset
from wmrt.data.split import by_content, new_split, unused, with_used
from wmrt.errors import Error
from wmrt.model.checkpoint import Checkpoint
from wmrt.spec import ActionSpace, Spec
from wmrt.tasks import simulated
from wmrt.train.objective import Objective
from wmrt.train.presets import FINE_TUNING, GENTLE, preset_recipe
from wmrt.train.recipe import METHODS, Recipe, Settings, flatten

# Settings that a run does not copy from the recipe of its initial model. Nor does it copy the schedule.
_RUN_SPECIFIC_KEYS = {"method", "preset", "task", "init", "seed", "data.action_types", "data.targets"}


def recipe_for(start: Checkpoint, given: Settings, task: str | None) -> Recipe:
    """The recipe that `start` was trained with, where it is known, on a shorter and gentler schedule."""
    spec, stored = start.spec, (start.training or {}).get("recipe", {})
    recipe = preset_recipe(given["method"], given.get("preset", stored.get("preset", "paper")), task)
    rates, refit = recipe.optimiser, recipe.refit.steps
    shorter = {
        "steps": recipe.steps and round(recipe.steps * FINE_TUNING),
        "epochs": recipe.epochs * FINE_TUNING,
    }
    shorter |= {"refit.steps": round(refit * FINE_TUNING), "optimiser.span": 1.0}
    shorter |= {
        "optimiser.learning_rate": GENTLE * rates.learning_rate,
        "optimiser.muon": GENTLE * rates.muon,
    }
    kept: Settings = {f"model.{key}": value for key, value in spec.architecture.model_dump().items()}
    kept |= {"data.frameskip": spec.frameskip, "data.inputs": list(spec.inputs)}
    for key in kept.keys() & given.keys():
        if not np.array_equal(given[key], kept[key]):
            raise Error(f"The model of --init has {key} = {kept[key]!r}, which cannot change.")
    if given.get("data.action_types") is None and given.get("data.targets") is None:
        kept["data.action_types"], kept["data.targets"] = get_stored_declaration(start)
    return recipe.changed(_get_overrides(stored, recipe.method) | shorter | kept)


def _get_overrides(stored: Mapping[str, Any], method: str) -> Settings:
    """Return the settings in which a `stored` recipe differs from its preset, for a run of `method`."""
    earlier = Recipe().changed(stored, "the recipe of --init")
    defaults = preset_recipe(earlier.method, earlier.preset, simulated(earlier.task)).settings()
    dropped_sections = {"run", *(set(METHODS[earlier.method]) - set(METHODS[method]))}
    stored_keys = flatten(stored)
    overrides = {
        key: value
        for key, value in earlier.settings().items()
        if key in stored_keys
        and value != defaults[key]
        and key not in _RUN_SPECIFIC_KEYS
        and key.partition(".")[0] not in dropped_sections
    }
    return overrides | {"psg.column": earlier.psg.column}


def spec_for(start: Spec, fresh: Spec, dataset: Dataset, recipe: Recipe) -> Spec:
    """`fresh`, with the scales that the model knows. No episode that it has met is held out."""
    ours, theirs = fresh.actions, start.actions
    if (ours.dim, fresh.vector_dim) != (theirs.dim, start.vector_dim):
        raise Error(
            f"{dataset.path} has {ours.dim} action and {fresh.vector_dim} sensor dimensions, and the model "
            f"of --init has {theirs.dim} and {start.vector_dim}."
        )
    if start.fps and fresh.fps and start.fps != fresh.fps:
        raise Error(
            f"{dataset.path} has {fresh.fps:g} steps a second, and the model learnt at {start.fps:g}."
        )
    earlier = start.split and by_content(start.split, dataset)
    if earlier and not earlier.by_content:
        raise Error(
            "This model knows its episodes only by their places. Run `wmrt train readout` on it first."
        )
    drawn = new_split(dataset, recipe.data.held_out, recipe.data.split_seed)
    new = np.flatnonzero(unused(earlier, dataset))
    held_out = new[unused(drawn, dataset)[new]]
    if recipe.data.held_out and not len(held_out):
        held_out = new[: min(1, len(dataset.lengths) - 1)]
    split = with_used(earlier, dataset, np.setdiff1d(np.arange(len(dataset.lengths)), held_out))
    facts = {"dataset": dataset.fingerprint, "held_out": tuple(held_out.tolist()), "by_content": True}
    bounds = {
        "low": np.minimum(ours.low, theirs.low).tolist(),
        "high": np.maximum(ours.high, theirs.high).tolist(),
    }
    actions = ActionSpace(mean=theirs.mean, std=theirs.std, values=ours.values, **bounds)
    kept = {
        "actions": actions,
        "vectors": start.vectors,
        "fps": fresh.fps or start.fps,
        "action_names": start.action_names,
        "sensor_names": start.sensor_names,
        "split": split.model_copy(update=facts),
    }
    spec = fresh.model_copy(update=kept)
    return with_dimension_names(spec, dataset)


def load_into(objective: Objective, start: Checkpoint) -> None:
    """The model's weights, and those of each term's head that `start` has in the same shape."""
    objective.model.load_state_dict(start.model.state_dict())
    own, stored = objective.terms.state_dict(), (start.training or {}).get("heads", {})
    alike = {name: each for name, each in stored.items() if name in own and own[name].shape == each.shape}
    objective.terms.load_state_dict(alike, strict=False)
