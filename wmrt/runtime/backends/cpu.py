"""ONNX Runtime on the CPU.

Each core runs the whole network on its own tile of rows, in a single-threaded session. Cores then never
wait for each other between layers, activations stay in cache, and a row's result depends on that row alone.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from onnx import parser

from wmrt.kernels.host import Host
from wmrt.model.graphs import Network, external, gpu_ops, onnx_model
from wmrt.network.cpu_ops import CpuOps
from wmrt.network.early_exit import with_early_exit
from wmrt.network.int8_ops import Int8Ops
from wmrt.network.onnx_ops import OnnxOps
from wmrt.network.ops import Precision
from wmrt.runtime.backends.base import Backend, Work
from wmrt.runtime.bundle import Bundle

PROVIDERS = ["CPUExecutionProvider"]
TILE_FLOATS = 5 * 2**17  # of the widest activation
SHARE_FLOATS = 2**12  # the least of it that is worth another thread
KEPT_SESSIONS = 16
LARGE_BYTES = 2**23  # of weights
MOST_SHARED = 16  # blocks of a horizon


@cache
def weight_levels() -> int:
    """The largest int8 weight. Without VNNI, x86 adds pairs of products in 16 bits, which 127 overflows."""
    graph = "(uint8[8, 64] x, int8[64, 16] w) => (int32[8, 16] y) { y = MatMulInteger(x, w) }"
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> largest {graph}')
    session = ort.InferenceSession(model.SerializeToString(), session_options(), PROVIDERS)
    (sums,) = session.run(None, {"x": np.full((8, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)})
    return 127 if np.all(sums == 64 * 255 * 127) else 64


def session_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # as written: a weight's uses are adjacent
    return options


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so it gets its own."""
    return ThreadPoolExecutor(threads, "wmrt")


class Graph(NamedTuple):
    network: Network
    exits_early: bool  # if so, it serves every shorter horizon too

    def serves(self, network: Network) -> bool:
        longest = max(self.network.horizon, network.horizon) if self.exits_early else network.horizon
        return self.network == replace(network, horizon=longest)


class CpuBackend(Backend):
    most_blocks = 40_000

    def __init__(self, bundle: Bundle, precision: Precision, threads: int) -> None:
        super().__init__(bundle, precision, threads)
        self.device = Host()
        self._large = sum(each.nbytes for each in bundle.weights.values()) > LARGE_BYTES
        self._sessions: dict[Graph, ort.InferenceSession] = {}  # least recent first

    def preload(self, networks: Sequence[Network]) -> None:
        missing = [graph for graph in map(self._graph, networks) if graph not in self._sessions]
        self._sessions.update(zip(missing, self._map(self._session, missing), strict=True))

    def session(self, network: Network) -> ort.InferenceSession:
        graph = self._graph(network)
        session = self._sessions[graph] = self._sessions.pop(graph, None) or self._session(graph)
        for old in list(self._sessions)[:-KEPT_SESSIONS]:
            del self._sessions[old]
        return session

    def _graph(self, network: Network) -> Graph:
        """A loaded graph that serves `network`, or else the one to load.

        An early exit saves a large model's memory and slows its loading, so the first rollout has none.
        """
        exits_early = (
            self._large
            and network.kind == "rollout"
            and network.horizon <= MOST_SHARED
            and self.precision != "fp16"
            and any(each.network.kind == "rollout" for each in self._sessions)
        )
        return next((each for each in self._sessions if each.serves(network)), Graph(network, exits_early))

    def _map[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        shared = self.threads > 1 and len(items) > 1
        return list((_pool(self.threads, os.getpid()).map if shared else map)(function, items))

    def _session(self, graph: Graph) -> ort.InferenceSession:
        weights, network = self.bundle.weights, graph.network
        ops: OnnxOps = CpuOps(weights)
        if self.precision == "int8" and network.kind == "rollout":
            ops = Int8Ops(weights, weight_levels())
        elif self.precision == "fp16":  # only export's check of the GPU's graph asks for this
            ops = gpu_ops(weights, "fp16")
        model = onnx_model(network, self.spec, ops, lambda name, array: external(name, array, name))
        if graph.exits_early:
            model = with_early_exit(model, network.history - 1)
        names = [tensor.name for tensor in model.graph.initializer if tensor.external_data]
        arrays, options = [np.ascontiguousarray(ops.arrays[name]) for name in names], session_options()
        options.add_external_initializers_from_files_in_memory(names, arrays, [x.nbytes for x in arrays])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        if self._large and network.kind == "rollout" and 1 < network.history < self.spec.architecture.window:
            # A controller passes through this history once an episode, which is not worth a packed copy.
            options.add_session_config_entry("session.disable_prepacking", "1")
        session = ort.InferenceSession(model.SerializeToString(), options, PROVIDERS)
        vars(session)["arrays"] = arrays  # it reads them in place, and does not keep them alive
        return session

    def tiles(self, network: Network, rows: int) -> list[slice]:
        arch = self.spec.architecture
        if network.kind == "encoder":
            floats = rows * arch.patches * arch.encoder_mlp * max(1, len(self.spec.cameras))
        elif network.kind in ("readout", "value"):
            floats = rows * getattr(self.spec, network.kind).hidden
        else:
            floats = rows * max(arch.mlp, arch.heads * arch.head_dim, arch.projector_hidden)
        threads = max(1, min(self.threads, floats // SHARE_FLOATS))
        count = min(rows, threads * ceil(floats / (threads * TILE_FLOATS)))
        return [slice(*edges) for edges in pairwise(rows * index // count for index in range(count + 1))]

    def bind(self, network: Network, inputs: Sequence[np.ndarray], output: np.ndarray) -> Work:
        session, names = self.session(network), list(network.inputs(self.spec))
        results = output.reshape(len(inputs[0]), *network.output(self.spec))
        tiles = self.tiles(network, len(results))
        doubled = self.precision == "int8" and network.kind == "rollout"

        def run(tile: slice) -> None:
            rows = tile.stop - tile.start
            # ONNX Runtime rounds a lone int8 row in another way, so it is given two.
            picked = [tile.start] * 2 if rows == 1 and doubled else tile
            (found,) = session.run(None, {name: x[picked] for name, x in zip(names, inputs, strict=True)})
            results[tile] = np.asarray(found)[:rows]

        def work() -> None:
            self._map(run, tiles)

        return work
