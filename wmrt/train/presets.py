"""The `paper`, `small` and `compact` recipes of each method and task."""

from wmrt.errors import choose
from wmrt.tasks import get_task
from wmrt.train.recipe import METHODS, Recipe, Settings

FINE_TUNING = 0.12  # the share of a schedule that a run from another model takes
GENTLE = 0.15  # and of each learning rate

_PHYLATENT_KEYS = (
    *(f"{term}.weight" for term in METHODS["phylatent"]),
    *("casc.scale", "casc.cap", "casc.noise", "ld.sigma_low", "ld.sigma_high"),
)
# Weights from the paper's table, and the rest from its public code. Other data gets TwoRoom's.
_PHYLATENT = {
    "cube": (0.25, 0.10, 0.05, 0.02, 0.01, 0.08, 1.0, 0.10, 0.03, 0.35),
    "tworoom": (0.20, 0.08, 0.03, 0.02, 0.01, 0.08, 1.0, 0.10, 0.05, 0.35),
    "reacher": (0.045, 0.025, 0.030, 0.015, 0.005, 0.025, 0.35, 0.025, 0.05, 0.10),
    "pusht": (0.090, 0.035, 0.060, 0.010, 0.005, 0.08, 1.0, 0.08, 0.05, 0.30),
}

_SMALL: Settings = {
    "steps": 3000,
    "batch_size": 32,
    "model": {
        "image_size": 64,
        "patch_size": 16,
        "encoder_width": 64,
        "encoder_depth": 2,
        "encoder_heads": 2,
        "encoder_mlp": 128,
        "latent_dim": 32,
        "projector_hidden": 256,
        "width": 64,
        "depth": 2,
        "heads": 4,
        "head_dim": 16,
        "mlp": 128,
        "action_hidden": 64,
        "dropout": 0.0,
    },
    "optimiser": {"learning_rate": 2e-3, "warmup": 0.1, "span": 1.0},
    "run": {"save_every": 500, "calibration_batches": 8, "validation_batches": 8, "compile": False},
    "prediction.detach_target": False,
    "sigreg.directions": 64,
    "tdv.depth": 1,
    "psg.hidden": 64,
    "fra.hidden": 32,
    "ld.hidden": 64,
}
# On a small budget, four patches and a larger batch learn more than sixteen patches in the same time.
_FOUR_PATCHES: Settings = {"batch_size": 64, "model": {"image_size": 32, "width": 32}}
_SMALL_BY_TASK: dict[str, Settings] = {
    "tworoom": {
        "steps": 1500,
        "sigreg.weight": 0.03,  # with TDV's 0.083, the room folds
        "model": {"image_size": 32, "encoder_width": 48, "width": 32},
    },
    "cube": _FOUR_PATCHES,
    "reacher": _FOUR_PATCHES,
    "pusht": _FOUR_PATCHES,
}
# A scene with few degrees of freedom must fold to fill a Gaussian, and folds mislead the planner.
_SMALL_SIGREG = 1 / 3
_WHOLE_SIGREG = {("cube", "lewm")}  # where the paper's own weight did better on validation episodes
_COMPACT: Settings = {
    "steps": 5000,
    "batch_size": 48,
    "model": {
        "encoder": "keypoint",
        "predictor": "mlp",
        "patch_size": 4,
        "encoder_width": 32,
        "latent_dim": 8,
        "projector_hidden": 128,
        "window": 1,
        "width": 256,
        "action_channels": 32,
    },
    "optimiser": {"learning_rate": 4e-3, "muon": 0.01, "muon_decay": 0.2},
    "augment": {"shift": 2, "light": 0.3, "colour": 0.05},
    "run.save_every": 1000,
    "tdv.patch_size": 16,
    "svic.share": 0.125,
    "sigreg.weight": 0.01,
    "cameras": {"weight": 4.0, "knee": 0.02},
    "inverse.weight": 0.3,
    "refit": {"steps": 7000, "blocks": 2, "knee": 0.03},
    "psg": {"features": True, "linear": True, "knee": 0.03},
}
_COMPACT_BY_TASK: dict[str, Settings] = {"tworoom": {"steps": 1500, "refit.steps": 3000}}


def preset_recipe(method: str, preset: str, task: str | None = None) -> Recipe:
    method = choose("method", method, {name: name for name in METHODS})
    preset = choose("preset", preset, {name: name for name in ("small", "compact", "paper")})
    recipe = Recipe(method=method, preset=preset)
    if task is not None:
        found = get_task(task)
        task, (brightness, colour) = found.name, found.appearance_noise
        recipe = recipe.changed({"task": task, "svic": {"brightness": brightness, "colour": colour}})
    phylatent = dict(zip(_PHYLATENT_KEYS, _PHYLATENT.get(task or "", _PHYLATENT["tworoom"]), strict=True))
    by_method: dict[str, Settings] = {
        "lewm": {"optimiser.span": 10.0},  # scheduled for 100 epochs, and stopped at 10
        "tdv": {"tdv.weight": 1.0, "sigreg.weight": 0.25},
        "phylatent": {**phylatent, "prediction.detach_target": True},
    }
    recipe = recipe.changed({key: value for key, value in phylatent.items() if "weight" not in key})
    recipe = recipe.changed(by_method[method])
    if preset == "paper":
        return recipe
    if preset == "compact":
        # A task's state holds all of its scene. A robot's leaves out the things around it.
        grounding = {"psg.weight": 1.5, "scene.weight": 0.0 if task else 0.05}
        recipe = recipe.changed(_SMALL).changed(_COMPACT)
        recipe = recipe.changed(grounding if recipe.psg.weight else {"scene.weight": 1.0})
        return recipe.changed(_COMPACT_BY_TASK.get(task or "", {}))
    share = 1 if (task, method) in _WHOLE_SIGREG else _SMALL_SIGREG
    recipe = recipe.changed(_SMALL | {"sigreg.weight": round(share * recipe.sigreg.weight, 3)})
    return recipe.changed(_SMALL_BY_TASK.get(task or "", {}))
