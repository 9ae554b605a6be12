"""The ONNX graphs that a bundle stores for other programs. docs/formats.md specifies their signatures."""

import numpy as np
from onnx import ModelProto

from wmrt.model.graphs import OUTPUT, Network, Signature, Store, build_model, declare_inputs
from wmrt.network.onnx_ops import FLOAT, OnnxOps, Value
from wmrt.runtime.prior import REACH, Prior
from wmrt.runtime.solvers import Solver
from wmrt.spec import Spec

UNREACHABLE_PENALTY = 1e6  # as in `kernels.host.limited`


class PriorGraph:
    """Writes the action prior and the motion limits as ONNX nodes. All actions are normalised."""

    def __init__(self, ops: OnnxOps, prior: Prior, solver: Solver) -> None:
        self._ops = ops
        self._spec = prior.spec
        self._horizon = solver.horizon
        self._span = prior.span(solver.horizon, solver.colour().tobytes())
        self._limits = prior.limits()
        self._is_position = prior.absolute
        self.mode_count = len(self._span.basis)

    def _add_array(self, name: str, array: np.ndarray) -> Value:
        self._ops.arrays[f"search.{name}"] = np.ascontiguousarray(array, np.float32)
        return self._ops.value(f"search.{name}", FLOAT, array.shape[-1])

    def _clip(self, values: Value, low: Value, high: Value) -> Value:
        return self._ops.node("Min", self._ops.node("Max", values, low), high)

    def compute_start(self, last_actions: Value) -> tuple[Value, Value]:
        """Return the prior's mean plan, (rows, steps * dim), and the last action, (rows, 1, dim)."""
        ops = self._ops
        # A position may start out of bounds, and other types may not.
        low = self._add_array("start_low", np.where(self._is_position, -np.inf, self._limits[1]))
        high = self._add_array("start_high", np.where(self._is_position, np.inf, self._limits[2]))
        previous, last = ops.split(self._clip(last_actions, low, high), 2, axis=1)
        carry = [self._add_array(f"carry.{index}", part) for index, part in enumerate(self._span.carry)]
        mean = previous * carry[0] + last * carry[1] + carry[2]
        return ops.reshape(mean, -1, self._span.basis.shape[1]), last

    def project_plans(self, plans: Value, mean: Value) -> Value:
        """Return the coefficients, (rows, mode_count), that come nearest to `plans`."""
        ops = self._ops
        offsets = ops.reshape(plans, -1, mean.width) - mean
        coefficients = ops.linear(offsets, self._add_array("inverse", self._span.inverse))
        return self._clip(coefficients, ops.constant(-REACH, np.float32), ops.constant(REACH, np.float32))

    def decode_plans(self, coefficients: Value, mean: Value, last: Value) -> Value:
        """Return the plans of `coefficients` within the limits, (rows, horizon, block_dim)."""
        ops = self._ops
        step_count = self._horizon * self._spec.frameskip
        plans = ops.linear(coefficients, self._add_array("basis", self._span.basis)) + mean
        plans = ops.reshape(plans, -1, step_count, self._spec.actions.dim)
        low = ops.node("Min", self._add_array("low", self._limits[1]), last)
        high = ops.node("Max", self._add_array("high", self._limits[2]), last)
        max_change = self._add_array("max_change", self._limits[0])
        actions = []
        for action in ops.split(self._clip(plans, low, high), step_count, axis=1):
            last = self._snap(self._clip(action, last - max_change, last + max_change), last, max_change)
            actions.append(last)
        return ops.reshape(ops.node("Concat", *actions, axis=1), -1, self._horizon, self._spec.block_dim)

    def _snap(self, action: Value, last: Value, max_change: Value) -> Value:
        """Round each discrete dimension to its nearest value that is within `max_change` of `last`."""
        ops = self._ops
        nearest = action
        min_distance = ops.constant(np.inf, np.float32)
        for index, row in enumerate(self._limits[3:]):
            values = self._add_array(f"values.{index}", row)  # NaN, where there are no more, is never nearer
            jump = ops.node("Abs", values - last)
            is_unreachable = ops.node("Cast", ops.node("Greater", jump, max_change), to=FLOAT)
            penalty = jump * is_unreachable * ops.constant(UNREACHABLE_PENALTY, np.float32)
            distance = ops.node("Abs", action - values) + penalty
            is_nearer = ops.node("Less", distance, min_distance)
            nearest = ops.node("Where", is_nearer, values, nearest)
            min_distance = ops.node("Where", is_nearer, distance, min_distance)
        return nearest


def _describe_last_actions(spec: Spec) -> Signature:
    return {"last_actions": ((2, spec.actions.dim), np.float32)}


def build_network_graph(
    network: Network, spec: Spec, ops: OnnxOps, prior: Prior | None, solver: Solver, store: Store
) -> ModelProto:
    """Write `network`. A rollout also gives its last latent, and a proposal keeps to the `prior`'s limits."""
    signature = network.inputs(spec)
    result = network.apply(ops, ops.weights, spec, *declare_inputs(ops, signature))
    shape = network.output(spec)
    outputs = {OUTPUT: (result, shape)}
    if network.kind == "rollout":
        outputs = {OUTPUT: (ops.take(result, network.horizon - 1), shape[1:]), "path": (result, shape)}
    elif network.kind == "proposal" and prior:
        signature |= _describe_last_actions(spec)
        graph = PriorGraph(ops, prior, solver)
        mean, last = graph.compute_start(*declare_inputs(ops, _describe_last_actions(spec)))
        coefficients = graph.project_plans(result, mean)
        outputs = {
            OUTPUT: (graph.decode_plans(coefficients, mean, last), shape),
            "coefficients": (coefficients, (graph.mode_count,)),
        }
    return build_model(ops, str(network), signature, outputs, store)


def build_prior_graph(prior: Prior, solver: Solver, store: Store) -> ModelProto:
    """Write the map from the coefficients that a search samples to plans within the limits."""
    ops = OnnxOps({})
    graph = PriorGraph(ops, prior, solver)
    signature: Signature = {"coefficients": ((graph.mode_count,), np.float32)}
    signature |= _describe_last_actions(prior.spec)
    coefficients, last_actions = declare_inputs(ops, signature)
    plans = graph.decode_plans(coefficients, *graph.compute_start(last_actions))
    return build_model(
        ops, "prior", signature, {OUTPUT: (plans, (solver.horizon, prior.spec.block_dim))}, store
    )
