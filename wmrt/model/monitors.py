"""The collapse monitors, which training logs and evaluation reports. They need no PyTorch."""

import numpy as np


def collapse_monitors(latents: np.ndarray) -> dict[str, float]:
    """Of (N, D) latents: mean variance, RMS of the mean, and Roy–Vetterli effective rank over D."""
    centre = latents.mean(0, dtype=np.float64)
    values = np.linalg.svd(latents - centre, compute_uv=False)
    shares = values[values > 0] / (values.sum() or 1)
    rank = np.exp(-shares @ np.log(shares)) if len(shares) else 0
    return {
        "variance": float(np.square(values).sum() / latents.size),
        "mean_rms": float(np.sqrt(np.square(centre).mean())),
        "effective_rank": float(rank / latents.shape[1]),
    }
