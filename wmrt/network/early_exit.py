"""A rollout's ONNX graph, changed to stop where its actions end, so that it serves every shorter horizon.

ONNX Runtime packs a copy of the weights for each session, so a session for each horizon would multiply the
memory of a controller, whose plans shrink to a deadline.
"""

from collections.abc import Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper


def with_early_exit(model: ModelProto, past: int) -> ModelProto:
    """`model` ends by joining the points of its path. `past` of the blocks of its actions come before it.

    Each step after the first becomes an `If`. They stand side by side, because ONNX Runtime packs no weight
    for a node that is nested deeper.
    """
    graph, (*nodes, join, rename) = model.graph, model.graph.node
    first, *later = _by_step(nodes, join.input)
    kept = [
        *first,
        helper.make_node("Shape", ["actions"], ["blocks"], start=1, end=2),
        helper.make_node("Constant", [], ["zero"], value_ints=[0]),
        helper.make_node("Constant", [], ["one"], value_ints=[1]),
        helper.make_node("Slice", [join.input[0], "zero", "zero", "one"], ["no point"]),
    ]
    last_read = {name: step for step, own in enumerate([*later, [join]], 1) for x in own for name in x.input}
    outside: dict[str, str] = {}  # the names by which later steps know what a branch has made
    for step, own in enumerate(later, 1):
        _rename_inputs(own, outside)
        passed = [name for node in own for name in node.output if last_read.get(name, 0) > step]
        outside |= {name: f"{name}.passed" for name in passed}
        skipped = [helper.make_node("Identity", ["no point"], [f"{name}.skipped"]) for name in passed]
        kept += [
            helper.make_node("Constant", [], [f"before.{step}"], value_ints=[past + step]),
            helper.make_node("Greater", ["blocks", f"before.{step}"], [f"runs.{step}"]),
            helper.make_node(
                "If",
                [f"runs.{step}"],
                [outside[name] for name in passed],
                then_branch=_branch(own, passed),
                else_branch=_branch(skipped, [node.output[0] for node in skipped]),
            ),
        ]
    _rename_inputs([join], outside)
    changed = helper.make_graph(
        [*kept, join, rename], graph.name, graph.input, graph.output, graph.initializer
    )
    changed.input[1].type.tensor_type.shape.dim[1].dim_param = "blocks"
    changed.output[0].type.tensor_type.shape.dim[1].dim_param = "horizon"
    return helper.make_model(changed, opset_imports=model.opset_import, ir_version=model.ir_version)


def _by_step(nodes: Sequence[NodeProto], points: Sequence[str]) -> list[list[NodeProto]]:
    """Each node, under the first point of the path that needs it."""
    needed_by = {point: step for step, point in enumerate(points)}
    steps: list[list[NodeProto]] = [[] for _ in points]
    for node in reversed(nodes):
        step = min(needed_by.get(name, len(steps) - 1) for name in node.output)
        steps[step].append(node)
        for name in node.input:
            needed_by[name] = min(step, needed_by.get(name, step))
    return [each[::-1] for each in steps]


def _rename_inputs(nodes: Sequence[NodeProto], names: Mapping[str, str]) -> None:
    for node in nodes:
        if not names.keys().isdisjoint(node.input):
            node.input[:] = [names.get(name, name) for name in node.input]


def _branch(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> GraphProto:
    described = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    return helper.make_graph(nodes, outputs[0], [], described)
