"""The `adam` solver: gradient descent on actions, through the rollout in PyTorch."""

import logging
from collections.abc import Callable

import numpy as np

from wmrt.costs import Cost
from wmrt.errors import Error
from wmrt.kernels.card import card
from wmrt.kernels.costs import Rollouts
from wmrt.kernels.host import confine, limited, normals
from wmrt.kernels.torch_gpu import why_no_torch
from wmrt.model.graphs import ENCODER, READOUT, VALUE, Network
from wmrt.runtime.backends.base import Backend
from wmrt.runtime.prior import REACH
from wmrt.runtime.search import LATENTS, Problem, block_bounds, flat
from wmrt.runtime.solvers import Adam

try:
    import torch
except ImportError as error:
    raise Error("The adam solver needs PyTorch: pip install torch") from error

from wmrt.network.torch_ops import TorchOps, torch_weights

GPU_BLOCKS = 8192  # backpropagation keeps every activation

log = logging.getLogger(__name__)


class Descent:
    def __init__(self, backend: Backend, solver: Adam, cost: Cost, run: Callable[..., np.ndarray]) -> None:
        """`run` applies a network to arrays."""
        self.backend, self.run, self.solver, self.cost = backend, run, solver, cost
        if reason := backend.on_gpu and why_no_torch(card()):
            log.warning("The adam solver descends on the CPU, and not on the %s. %s", card(), reason)
        self.device = "cuda:0" if backend.on_gpu and not reason else "cpu"
        weights = backend.bundle.weights
        used = "predictor.", "readout.", "value."
        needed = {name: weights[name] for name in weights if name.startswith(used)}
        self.weights = torch_weights(needed, self.device, torch.float32)
        self.allowed = block_bounds(backend.spec, "true")
        prior = backend.bundle.prior
        self.span = prior.span(solver.horizon, solver.colour().tobytes()) if prior else None
        self.bounds = torch.tensor([-REACH, REACH] if prior else self.allowed[:2], device=self.device)

    def __call__(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        solver, (envs, history, _, encodes) = self.solver, problem.shape
        latents = self.run(ENCODER, *map(flat, problem.seen.values())) if encodes else problem.seen[LATENTS]
        latents = latents.reshape(envs, history + 1, -1)
        shape = (envs, solver.samples, solver.horizon, self.backend.spec.block_dim)
        first = problem.warm[:, :1] if problem.warm.shape[1] else None
        if solver.proposal:
            first = self.run(Network("proposal", history, solver.horizon), latents)[:, None]
        base = last = np.empty((envs, 0), np.float32)
        if self.span and problem.last is not None:
            shape, base, last = (
                (*shape[:2], 1, len(self.span.basis)),
                self.span.mean(problem.last),
                problem.last[:, 1],
            )
            if first is not None:
                first = self.span.coefficients(first.reshape(envs, 1, -1), base)[:, :, None]
        starts = normals(problem.keys, 0, np.prod(shape[1:]).item()).reshape(shape) * solver.initial_std
        starts[:, 0] = 0
        if first is not None:
            starts += first
        # On the CPU each environment descends alone, so that its arithmetic does not depend on its batch.
        size = 1 if self.device == "cpu" else max(1, GPU_BLOCKS // (solver.samples * solver.horizon))
        threads = torch.get_num_threads()
        torch.set_num_threads(self.backend.threads)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                parts = [
                    self.descend(*(x[at : at + size] for x in (starts, latents, problem.past, base, last)))
                    for at in range(0, envs, size)
                ]
        finally:
            torch.set_num_threads(threads)
        plans, costs = (np.concatenate(each) for each in zip(*parts, strict=True))
        best = np.arange(envs), costs.argsort(kind="stable")[:, 0]
        return plans[best][:, None], costs[best]

    def descend(self, starts: np.ndarray, *given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From actions, or from coefficients of the prior's modes. `given` has a row an environment."""
        envs, samples, *_ = starts.shape
        seen, before, base, last = (torch.tensor(x.repeat(samples, 0), device=self.device) for x in given)
        free = torch.tensor(starts, device=self.device).flatten(0, 1).clamp(*self.bounds).requires_grad_()
        network, ops = Network("rollout", seen.shape[1] - 1, self.solver.horizon), TorchOps(batching=True)
        spec, prior = self.backend.spec, self.backend.bundle.prior

        def planned(final: bool) -> torch.Tensor:
            """Discrete dimensions take their values only at the end, since those have no gradient."""
            if not (self.span and prior):
                return free.new_tensor(confine(free.cpu().numpy(), self.allowed)) if final else free
            steps = (base + free[:, 0] @ free.new_tensor(self.span.basis)).view(
                len(free), -1, spec.actions.dim
            )
            limits = free.new_tensor(prior.limits()[: None if final else 3])
            return limited(steps, last, limits, torch).reshape(len(free), -1, spec.block_dim)

        def read_out(latents: torch.Tensor) -> torch.Tensor | None:
            return READOUT.apply(ops, self.weights, spec, latents) if self.cost.reads_state else None

        def costs(actions: torch.Tensor) -> torch.Tensor:
            blocks = torch.cat([before, actions], 1)
            path = network.apply(ops, self.weights, spec, seen[:, :-1], blocks)
            rollouts = Rollouts(path, seen[:, -1], blocks, read_out(path), read_out(seen[:, -2]))
            if self.cost.reads_value:
                values = VALUE.apply(
                    ops, self.weights, spec, torch.cat([seen[:, -2:-1], path], 1), seen[:, -1:]
                )
                rollouts = rollouts._replace(values=values[:, 1:, 0], start_value=values[:, 0, 0])
            return self.cost.of(spec, rollouts, torch)

        optimiser = torch.optim.AdamW([free], self.solver.learning_rate)
        for _ in range(self.solver.iterations):
            optimiser.zero_grad()
            if not (total := costs(planned(False)).sum()).requires_grad:
                raise Error(f"The adam solver needs a cost with a gradient, and {self.cost} has none.")
            total.backward()
            optimiser.step()
            free.data.clamp_(*self.bounds)
        with torch.no_grad():
            actions = planned(True)
            plans, found = (
                each.unflatten(0, (envs, samples)).cpu().numpy() for each in (actions, costs(actions))
            )
            return plans, found
