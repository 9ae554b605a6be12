"""Public LeWM checkpoints. They hold no action statistics, and only a hash identifies their task.

All have the default `Architecture`. The statistics are third parties' reports on the training sets.
"""

from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from torch import Tensor


class Published(NamedTuple):
    task: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return a SHA-256 of the floating-point `tensors` that ignores their names, order and container."""
    arrays = (
        tensor.detach().float().contiguous().numpy() for tensor in tensors if tensor.is_floating_point()
    )
    return sha256(b"".join(sorted(sha256(array.data).digest() for array in arrays))).hexdigest()


_CUBE = Published(
    "cube",
    (0.0108846968, -0.0031414330, 0.0026465826, 0.0004239287, 0.1592525665),
    (0.2894198326, 0.3937169750, 0.6431365218, 0.3928016202, 0.2503073640),
)

PUBLISHED = {
    # By `hash_tensors`: cube/lejepa_weights.ckpt in shonosukehida/LeWorldModel.
    "01be83cf5928fe34d11308ca5124c17b08e978e14b919d0e82830ffa9a42db7e": _CUBE,
    # By the SHA-256 of `weights.pt` in quentinll/lewm-*, as DavidSunok/CLEAR-LeWM reports them.
    "48938400ae3464c9680731287f583a9cb516f55a8ec64ea13a91be47fb15b607": Published(
        "pusht", (-0.0078125644, 0.0068606872), (0.2084674428, 0.2067486264)
    ),
    "2839a907362f403f9136383016e91774373a295d958ae75121791f22a9fddf89": _CUBE,
    "566f223624ea4bfb39dbfe6ae731198dd6ea73b7b8919fed6b1ecafca810f7dd": Published(
        "tworoom", (0.0031, -0.0516), (0.8676, 0.8689)
    ),
    "eb70b1fd5409f8f81875d62f5ee5a20dd220a3128a477de66b5760f475f0f469": Published(
        "reacher", (0.0, 0.0), (0.577, 0.577)
    ),
}
