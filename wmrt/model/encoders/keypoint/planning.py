"""The keypoint encoder, for planning. Its keypoints are found in fp32 at every precision."""

from wmrt.network.ops import Array, Ops, Weights, dense
from wmrt.spec import Architecture


def summarise(ops: Ops, own: Weights, arch: Architecture, images: Array) -> Array:
    """Images, (B, size, size, 3) from 0 to 255, to features of their keypoints."""
    x = ops.transpose(images * own["gain"] + own["offset"], 0, 3, 1, 2)
    x = ops.convolve(x, own["0"], own["0.bias"], arch.patch_size, 0)
    for index in range(1, arch.encoder_depth + 1):
        x = ops.convolve(ops.max_or_zero([x]), own[str(index)], own[f"{index}.bias"], 1, 1)
    heat = ops.softmax(ops.reshape(x, -1, arch.keypoints, arch.patches))
    places = ops.join([ops.reshape(ops.sum(heat * own[axis]), -1, arch.keypoints) for axis in "xy"])
    return ops.to_fp32(ops.gelu(dense(ops, places, own, "mix")))
