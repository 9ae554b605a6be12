from dataclasses import replace

import pytest

from tests.models import tiny_checkpoint
from wmrt import Error
from wmrt.spec import Architecture
from wmrt.tasks import task_names
from wmrt.train.init import recipe_for
from wmrt.train.objective import Objective
from wmrt.train.presets import preset_recipe
from wmrt.train.recipe import METHODS, Recipe, parse_settings, read_settings
from wmrt.train.term import Sizes


@pytest.mark.parametrize(
    ("task", "weights", "details"),
    [
        ("cube", [0.25, 0.10, 0.05, 0.02, 0.01], [0.04, 0.03, 0.08, 1.0, 0.10, 0.03, 0.35]),
        ("tworoom", [0.20, 0.08, 0.03, 0.02, 0.01], [0.03, 0.02, 0.08, 1.0, 0.10, 0.05, 0.35]),
        ("reacher", [0.045, 0.025, 0.030, 0.015, 0.005], [0.012, 0.008, 0.025, 0.35, 0.025, 0.05, 0.10]),
        ("pusht", [0.090, 0.035, 0.060, 0.010, 0.005], [0.03, 0.02, 0.08, 1.0, 0.08, 0.05, 0.30]),
    ],
)
def test_phylatent_has_the_papers_settings_for_each_task(task, weights, details):
    recipe = preset_recipe("PhyLatent", "paper", task.upper())
    svic, casc, ld = recipe.svic, recipe.casc, recipe.ld
    assert [recipe.psg.weight, recipe.fra.weight, svic.weight, casc.weight, ld.weight] == weights
    assert [
        svic.brightness,
        svic.colour,
        casc.scale,
        casc.cap,
        casc.noise,
        ld.sigma_low,
        ld.sigma_high,
    ] == details
    assert recipe.prediction.detach_target and (recipe.model, recipe.task) == (Architecture(), task)


def test_lewm_and_tdv_have_their_papers_weights():
    recipes = (preset_recipe(method, "paper") for method in ("lewm", "tdv"))
    lewm, tdv = (Objective(recipe, Sizes(recipe.model, 10, 0)) for recipe in recipes)
    assert lewm.weights == {"prediction": 1, "sigreg": 0.09}
    assert tdv.weights == {"prediction": 1, "sigreg": 0.25, "tdv": 1}
    assert sum(parameter.numel() for parameter in tdv.model.parameters()) == 18_034_478


@pytest.mark.parametrize("task", [None, *task_names()])
def test_small_presets_give_each_method_the_same_model_and_budget(task):
    recipes = [preset_recipe(method, "small", task) for method in METHODS]
    assert len({(recipe.model, recipe.steps, recipe.batch_size, recipe.optimiser) for recipe in recipes}) == 1


def test_a_saved_recipe_reads_back_also_as_windows_saves_it(tmp_path):
    recipe = preset_recipe("phylatent", "small", "cube").changed({"psg.column": 'é "x"'})
    recipe.save(path := tmp_path / "recipe.toml")
    assert Recipe().changed(read_settings(path)) == recipe
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Recipe().changed(read_settings(path)) == recipe


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("batch_sise = 4", "Did you mean 'batch_size'"),
        ("[optimizer]\nlearning_rate = 1", "Did you mean 'optimiser.learning_rate'"),
        ("lr = 1", "Did you mean 'optimiser.learning_rate'"),
        ("[tdv]\nalpha = 1", "Did you mean 'tdv.weight'"),
        ("[model]\nsteps = 1", "Did you mean 'steps'"),
        ("psg = 0", "Did you mean 'psg.weight'"),
        ("[casc]\nzzz = 0", "Choose from: casc.weight, casc.scale"),
        ("steps = true", "steps: .*integer"),
        ("[psg]\nweight = -1", "psg.weight: .*greater than or equal to 0"),
        ("[psg]\nweight = nan", "psg.weight: .*finite"),
        ("[model]\npatch_size = 15", "multiple of patch_size"),
        ("batch_size = 100_000_000", "batch_size: .*65536"),
        ("[sigreg]\ndirections = 100_000_000", "sigreg.directions: .*32768"),
        ("[ld]\nhidden = 100_000_000", "ld.hidden: .*32768"),
        ("[tdv]\ndepth = 100_000", "tdv.depth: .*256"),
        ("steps = ", "not valid TOML"),
        ("steps = 1\nSteps = 2", "'steps' is set twice"),
    ],
)
def test_a_faulty_recipe_names_the_fault(tmp_path, text, cause):
    (path := tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(Error, match=cause):
        Recipe().changed(read_settings(path))


def test_settings_on_a_command_line_are_typed():
    recipe = Recipe().changed(parse_settings(["psg.weight=1", "psg.column = qpos", "run.compile=False"]))
    assert (recipe.psg.weight, recipe.psg.column, recipe.run.compile) == (1.0, "qpos", False)


def test_fine_tuning_keeps_the_initial_models_settings_but_not_its_schedule():
    kept = {"sigreg.weight": 0.5, "augment.shift": 7, "data.held_out": 0.3, "data.targets": (1,)}
    schedule = {"steps": 77, "seed": 4, "optimiser.learning_rate": 0.5, "run.log_every": 3}
    stored = preset_recipe("phylatent", "compact").changed(kept | schedule | {"casc.weight": 0.7})
    start = replace(tiny_checkpoint(), training={"recipe": stored.model_dump(mode="json")})

    settings = recipe_for(start, {"method": "phylatent"}, None).settings()
    assert settings.items() >= (kept | {"casc.weight": 0.7}).items()
    assert not settings.items() & schedule.items()
    assert (
        recipe_for(start, {"method": "lewm"}, None).settings().items() >= (kept | {"casc.weight": 0}).items()
    )
