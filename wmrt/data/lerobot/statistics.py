"""The per-feature statistics that a LeRobot dataset stores, for each episode and for all of them."""

import numpy as np

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_FRAME_STRIDE = 10  # image statistics come from a sample of the frames

Statistics = dict[str, list]


def compute_column_statistics(values: np.ndarray) -> Statistics:
    """Return the statistics of each dimension of a numeric column."""
    rows = values.reshape(len(values), -1).astype(np.float64)
    statistics = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    statistics |= {name: np.quantile(rows, quantile, axis=0) for name, quantile in _QUANTILES.items()}
    return {name: value.tolist() for name, value in statistics.items()} | {"count": [len(rows)]}


def compute_histograms(frames: np.ndarray) -> np.ndarray:
    """Return the (3, 256) counts of each channel's levels in uint8 RGB `frames`."""
    channels = frames[::_FRAME_STRIDE].reshape(-1, 3).T
    return np.stack([np.bincount(channel, minlength=256) for channel in channels])


def compute_image_statistics(histograms: np.ndarray, frame_count: int) -> Statistics:
    """Return the statistics of each channel, on a scale of 0 to 1 and with the shape (3, 1, 1)."""
    levels = np.linspace(0, 1, 256)
    weights = histograms / histograms.sum(1, keepdims=True)
    mean = weights @ levels
    statistics = {
        "min": levels[(histograms > 0).argmax(1)],
        "max": levels[::-1][(histograms[:, ::-1] > 0).argmax(1)],
        "mean": mean,
        "std": np.sqrt((weights * (levels - mean[:, None]) ** 2).sum(1)),
    }
    for name, quantile in _QUANTILES.items():
        statistics[name] = levels[(weights.cumsum(1) >= quantile).argmax(1)]
    nested = {name: value.reshape(3, 1, 1).tolist() for name, value in statistics.items()}
    return nested | {"count": [frame_count]}
