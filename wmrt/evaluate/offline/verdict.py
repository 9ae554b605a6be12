"""From the offline measures to checks that a person can act on. docs/evaluation.md says how they were set."""

from typing import Any, NamedTuple

import numpy as np

MOST_ERROR = 0.6  # of the last prediction, against copying the frame
LEAST_BEATEN = 0.9  # the share of other actions that the recorded ones must beat
LEAST_SEEN = 0.25
MOST_GOAL_ERROR = 0.25
MOST_DRIFT = 0.25
MOST_JUMP = 1.05
MAX_ROUGHNESS = 1.4  # the root mean square change of an action, relative to the recordings'


class Check(NamedTuple):
    name: str
    found: str
    passed: bool
    cure: str
    required: bool = True  # if not, it is advice


def checks(results: dict[str, Any], collapsed: bool) -> list[Check]:
    ratio, model, blind = (
        results["prediction"]["ratio"],
        results["ranking"]["model"],
        results["ranking"]["blind"],
    )
    plans, steadiness, seen = results["plans"], results["steadiness"], results["seen"]
    jump = float(np.max(np.divide(plans["planned"]["jump"], np.add(plans["largest_jump"], 1e-6))))
    every = [
        Check(
            "It predicts",
            f"its error is {ratio:.0%} of that of copying the frame (at most {MOST_ERROR:.0%})",
            ratio <= MOST_ERROR and not collapsed,
            "Train for longer, or record more episodes. Check that each action is in the row of the frame "
            "that it was taken from.",
        ),
        Check(
            "It knows what actions do",
            f"the true ones beat {model['beats']:.0%} (at least {LEAST_BEATEN:.0%}; "
            f"blind, {blind['beats']:.0%})",
            model["beats"] >= max(LEAST_BEATEN, blind["beats"]),
            "Record more varied motion: other speeds, directions and starting places, and some mistakes.",
        ),
        Check(
            "Its plans are no rougher than the recordings",
            f"their actions change {plans['roughness']:.2f} times as fast (at most {MAX_ROUGHNESS:g}), and "
            f"their largest jump is {jump:.2f} times the recordings'",
            jump <= MOST_JUMP and plans["roughness"] <= MAX_ROUGHNESS,
            "Export with --data, so that the bundle has an action prior, and use no swm- solver on a robot. "
            "Or add Smooth() to --cost.",
        ),
    ]
    if steadiness is None:
        return every
    drift, unsensed = max(steadiness["light"], steadiness["position"]), steadiness["without_sensors"]
    return [
        *every,
        Check(
            "It sees the largest motion",
            f"its latents hold {seen:.0%} of the change of picture (at least {LEAST_SEEN:.0%})",
            seen >= LEAST_SEEN,
            "Train for longer, or with a state column. Move the camera closer, and keep other motion away.",
        ),
        Check(
            "A picture is enough for a goal",
            f"it is off by {unsensed:.0%} of a plan's length (at most {MOST_GOAL_ERROR:.0%})",
            unsensed <= MOST_GOAL_ERROR,
            "Train for longer, or add a camera that shows every joint. Or give goals with their sensors.",
        ),
        Check(
            "It bears a change of light or position",
            f"one moves the latent by {drift:.0%} of a plan's length (at most {MOST_DRIFT:.0%})",
            drift <= MOST_DRIFT,
            "Keep the light and the camera as they were, or raise augment.light and augment.shift.",
            required=False,
        ),
    ]
