"""The solver's steps on a GPU: buffers, and the launch of each kernel."""

import ctypes
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import Any

import numpy as np

from wmrt.kernels.costs import Term
from wmrt.kernels.device import Modes, Population
from wmrt.kernels.driver import Allocation, Argument, Driver

THREADS = 128
WARP = 32


@dataclass(frozen=True)
class GpuBuffer:
    memory: Allocation
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def pointer(self) -> int:
        return self.memory.pointer

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self.pointer, False), "version": 2}

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "GpuBuffer":
        """The first rows."""
        return replace(self, shape=(min(rows.stop, len(self)), *self.shape[1:]))

    def reshape(self, *shape: int) -> "GpuBuffer":
        assert prod(shape) == prod(self.shape)
        return replace(self, shape=shape)


def _argument(value: GpuBuffer | int | float) -> Argument:
    if isinstance(value, GpuBuffer):
        return ctypes.c_void_p(value.pointer)
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int(value)


def _row_size(buffer: GpuBuffer) -> int:
    return prod(buffer.shape[1:])


class Cuda:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def empty(self, shape: tuple[int, ...], dtype: type = np.float32) -> GpuBuffer:
        return GpuBuffer(self.driver.allocate(prod(shape) * np.dtype(dtype).itemsize), shape, np.dtype(dtype))

    def write(self, buffer: GpuBuffer, array: np.ndarray) -> None:
        if array.size:
            whole = np.ascontiguousarray(np.broadcast_to(array, buffer.shape), buffer.dtype)
            self.driver.upload(buffer.pointer, whole)

    def read(self, buffer: GpuBuffer) -> np.ndarray:
        array = np.empty(buffer.shape, buffer.dtype)
        if array.size:
            self.driver.download(array, buffer.pointer)
        return array

    def _launch(self, kernel: str, blocks: int, threads: int, *arguments: GpuBuffer | int | float) -> None:
        self.driver.launch(kernel, blocks, threads, [_argument(value) for value in arguments])

    def spread(self, state: Population) -> None:
        buffers = (
            state.observed,
            state.actions,
            state.goals,
            state.present,
            state.goal,
            state.latents,
            state.past,
        )
        sizes = map(_row_size, (state.observed, state.past, state.actions, state.goals, state.goal))
        self._launch("spread", len(state.actions), THREADS, *buffers, len(state.keys), *sizes)

    def sample(
        self,
        state: Population,
        samples: int,
        iteration: int,
        with_mean: bool,
        kept: int,
        rescale: bool,
        bounds: GpuBuffer,
    ) -> None:
        envs, horizon, width = state.mean.shape
        buffers = (state.actions, state.costs, state.mean, state.std, state.elites, state.keys, state.colour)
        sizes = (envs, samples, state.past.shape[1], horizon, width, state.elites.shape[1], len(bounds))
        blocks = ceil(samples * envs * width / THREADS)
        self._launch("sample", blocks, THREADS, *buffers, bounds, *sizes, iteration, with_mean, kept, rescale)

    def project(self, modes: Modes, reach: float) -> None:
        (envs, plan), count = modes.base.shape, len(modes.basis)
        buffers = (modes.centre, modes.mean, modes.proposed, modes.base, modes.inverse)
        self._launch(
            "project", ceil(envs * count / THREADS), THREADS, *buffers, envs, plan, count, float(reach)
        )

    def expand(self, modes: Modes, samples: int, penalty: float) -> None:
        envs, plan = modes.base.shape
        buffers = (modes.actions, modes.costs, modes.draws, modes.centre, modes.base, modes.basis)
        sizes = (envs, samples * envs, plan, _row_size(modes.actions) - plan, len(modes.basis))
        self._launch(
            "expand", ceil(samples * envs * plan / THREADS), THREADS, *buffers, *sizes, float(penalty)
        )

    def limit(self, modes: Modes, samples: int) -> None:
        (envs, plan), (limit_rows, dim) = modes.base.shape, modes.limits.shape
        sizes = (envs, samples * envs, plan, _row_size(modes.actions) - plan, dim, limit_rows)
        buffers = (modes.actions, modes.last, modes.limits)
        self._launch("limit", ceil(samples * envs * dim / THREADS), THREADS, *buffers, *sizes)

    def cost(self, state: Population, samples: int, term: Term) -> None:
        (envs, frames, latent_dim), (_, horizon, block_dim) = state.latents.shape, state.mean.shape
        buffers = (state.costs, state.path, state.latents, state.actions, state.states, state.seen_states)
        rows, widths = samples * envs, (latent_dim, block_dim, state.states.shape[2], term.table.shape[1])
        sizes, blocks = (envs, rows, frames - 1, horizon, *widths), ceil(rows * WARP / THREADS)
        self._launch(
            term.kernel,
            blocks,
            THREADS,
            *buffers,
            state.values,
            state.start_values,
            term.table,
            *sizes,
            term.mode,
            float(term.weight),
        )

    def refit(
        self, state: Population, samples: int, elites: int, momentum: float, temperature: float
    ) -> None:
        buffers = (state.mean, state.std, state.elites, state.elite_costs, state.actions, state.costs)
        sizes = (samples, elites, state.elites.shape[1], _row_size(state.mean), _row_size(state.past))
        self._launch(
            "refit", len(state.keys), 4 * THREADS, *buffers, *sizes, float(momentum), float(temperature)
        )
