import numpy as np
import pytest

from tests.models import tiny_bundle
from wmrt.model.graphs import Network
from wmrt.runtime.backends import cpu


@pytest.mark.parametrize(
    ("precision", "sizes"), [("fp32", {}), ("fp32", {"predictor": "mlp"}), ("int8", {"mlp": 4096})]
)
@pytest.mark.parametrize("history", [1, 3])
def test_the_second_session_gives_every_shorter_horizon_exactly(monkeypatch, precision, sizes, history):
    bundle, rng, horizons = tiny_bundle(**sizes), np.random.default_rng(0), (3, cpu.MOST_SHARED, 5, 2, 1)
    latents, actions = (rng.standard_normal(x, np.float32) for x in ((7, history, 16), (7, 20, 10)))

    def paths():
        backend = cpu.CpuBackend(bundle, precision, 1)
        found = [
            backend.run(Network("rollout", history, n), latents, actions[:, : history - 1 + n])
            for n in horizons
        ]
        return found, len(backend._sessions)

    plain, many = paths()
    monkeypatch.setattr(cpu, "LARGE_BYTES", 0)
    shared, two = paths()
    assert (many, two) == (5, 2) and all(map(np.array_equal, plain, shared))
