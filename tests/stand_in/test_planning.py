"""Whole plans through the real cuda-bindings and the real kernels, and the checks that guard them."""

import ctypes
import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import wmrt
from tests.models import MANY, images, tiny_bundle
from tests.runtime.lockstep import SOLVERS, assert_same_search
from tests.runtime.test_costs import EVERY, last_distance
from tests.runtime.test_inputs import cameras, observation
from tests.stand_in import driver, libraries
from wmrt.cli.plan import SHIPPED
from wmrt.costs import StepsToGoal
from wmrt.kernels.cuda import Cuda
from wmrt.model.graphs import Network
from wmrt.runtime import executor
from wmrt.runtime.backends.base import Call
from wmrt.runtime.backends.engines import with_engines
from wmrt.runtime.backends.triton import TritonBackend

EACH = pytest.mark.parametrize("backend", ["tensorrt", "onnx-cuda", "torch"])
BOTH = pytest.mark.parametrize("backend", ["tensorrt", "onnx-cuda"])
SMALL = wmrt.CEM(samples=12, elites=3, iterations=2)
OBS, GOAL = images(2)


def chosen(planner):
    return planner.backend, planner.precision


@EACH
def test_each_round_is_the_cpus(cuda_torch, backend):
    runner = wmrt.Planner(tiny_bundle(proposal=True), backend=backend, precision="fp32").executor.backend
    with runner.active():
        for solver in SOLVERS:
            assert_same_search(runner, solver, 1e-4)


@EACH
def test_a_plan_is_one_graph_between_its_uploads_and_downloads(cuda_torch, backend):
    bundle, solver, (obs, goal) = tiny_bundle(proposal=True), SOLVERS[2], images(2, 2)
    planner = wmrt.Planner(bundle, solver, backend, precision="fp32")
    planner.prepare(2)
    with driver.counted() as calls:
        plan = planner.plan(goal, obs, 7)
    assert calls == Counter(cuMemcpyHtoDAsync=4, cuGraphLaunch=1, cuMemcpyDtoHAsync=2)
    assert_allclose(plan.actions, wmrt.Planner(bundle, solver, "cpu").plan(goal, obs, 7).actions, atol=1e-4)


@EACH
def test_every_built_in_cost_and_several_inputs_are_in_that_one_graph(cuda_torch, backend):
    bundle, obs, goal = (
        tiny_bundle(readout=True, value=9, **MANY),
        observation(2),
        cameras(observation(seed=1)),
    )
    cost = EVERY + StepsToGoal()
    planner, cpu = (wmrt.Planner(bundle, SMALL, x, precision="fp32", cost=cost) for x in (backend, "cpu"))
    planner.prepare(2)
    with driver.counted() as calls:
        plan = planner.plan(obs, goal)
    assert calls == Counter(cuMemcpyHtoDAsync=6, cuGraphLaunch=1, cuMemcpyDtoHAsync=2)
    assert_allclose(plan.actions, cpu.plan(obs, goal).actions, atol=1e-4)
    mine = [x.with_cost(EVERY + last_distance).plan(obs, goal) for x in (planner, cpu)]
    assert_allclose(mine[0].cost, mine[1].cost, 1e-3)
    acted = [wmrt.Controller(x) for x in (planner, cpu)]
    for controller in acted:
        controller.reset(goal)
    assert_allclose(*(controller.act(obs) for controller in acted), atol=1e-4)


@EACH
def test_a_compact_model_plans_as_on_the_cpu(cuda_torch, backend):
    bundle = tiny_bundle(encoder="keypoint", predictor="mlp", patch_size=4)
    plan, right = (wmrt.Planner(bundle, SMALL, x, precision="fp32").plan(OBS, GOAL) for x in (backend, "cpu"))
    assert_allclose(plan.actions, right.actions, atol=1e-4)


def test_a_trained_model_passes_every_check_in_fp16(caplog):
    controller = wmrt.Controller(wmrt.Planner.load(SHIPPED), replan_every=5)
    controller.prepare()
    assert chosen(controller.planner) == ("tensorrt", "fp16") and not caplog.text


@EACH
def test_a_callers_own_gpu_stays_current_and_everything_is_released(cuda_torch, backend):
    gc.collect()
    before, other = driver.live(), 0xC0FFEE

    def work():
        driver.library().cuCtxPushCurrent(ctypes.c_void_p(other))
        planner = wmrt.Planner(tiny_bundle(), SMALL, backend)
        planner.plan(OBS, GOAL), planner.encode(OBS)
        during, planner.cycle = driver.live(), planner
        del planner
        gc.collect()
        return during, driver.context()

    with ThreadPoolExecutor(1) as thread:
        during, context = thread.submit(work).result()
    assert context == other and driver.context() is None
    assert during > before + 10 and driver.live() == before


def test_calls_reuse_their_contexts_and_leave_the_disk_alone(machine, monkeypatch):
    planner, actions = wmrt.Planner(tiny_bundle()), np.random.default_rng(0).uniform(-1, 1, (16, 25, 2))
    cpu = wmrt.Planner(tiny_bundle(), backend="cpu").costs(OBS, GOAL, actions)
    planner.costs(OBS, GOAL, actions)
    contexts = machine.contexts
    monkeypatch.setattr("os.fsync", lambda _: pytest.fail("a call wrote to the disk"))
    with driver.counted() as calls:
        for rows in range(9, 17):
            assert_allclose(planner.costs(OBS, GOAL, actions[:rows]), cpu[:rows], 1e-2)
    assert machine.contexts == contexts and not calls["cuMemAlloc"]


@BOTH
def test_a_failed_capture_plans_step_by_step(machine, monkeypatch, caplog, backend):
    expected = wmrt.Planner(tiny_bundle(), SMALL, backend).plan(OBS, GOAL).actions
    launch = Cuda.cost
    monkeypatch.setattr(Cuda, "cost", lambda self, *rest: (self.empty((1,)), launch(self, *rest)))
    planner = wmrt.Planner(tiny_bundle(), SMALL, backend)
    assert_array_equal(planner.plan(OBS, GOAL).actions, expected)
    assert "runs step by step. The GPU reported CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED" in caplog.text


def test_running_out_of_memory_is_one_line_and_the_planner_goes_on():
    planner = wmrt.Planner(tiny_bundle(), SMALL)
    with pytest.raises(wmrt.Error, match="out of memory"):
        planner.executor.backend.device.empty((2**29,))
    assert np.isfinite(planner.plan(OBS, GOAL).cost)


def test_torchs_graphs_outlive_each_other(cuda_torch, monkeypatch, caplog):
    monkeypatch.setattr(executor, "KEPT_GRAPHS", 2)
    planner = wmrt.Planner(tiny_bundle(), SMALL, "torch", precision="fp32")
    planner.prepare()
    first = planner.plan(OBS, GOAL).actions
    for horizon in (1, 2, 3, 1):
        planner.with_solver(replace(SMALL, horizon=horizon)).plan(OBS, GOAL)
        torch.cuda.empty_cache()
        with driver.counted() as calls:
            assert_array_equal(planner.plan(OBS, GOAL).actions, first)
        assert calls["cuGraphLaunch"] == 1
    assert "step by step" not in caplog.text


def test_tritons_graphs_outlive_each_other(cuda_torch):
    backend, network = TritonBackend(tiny_bundle(), "fp16", 1), Network("rollout", 1, 2)
    rng = np.random.default_rng(0)
    inputs = [
        rng.standard_normal((3, *shape), np.float32) for shape, _ in network.inputs(backend.spec).values()
    ]
    right = wmrt.Planner(tiny_bundle(), backend="cpu").executor.run(network, *inputs)
    with backend.active():
        call = Call(backend, network, 3)
        call(*inputs)
        backend.capture(call.work)
        kept, call.work = call.work, backend.capture(call.work)
        backend.capture(kept)
        torch.cuda.empty_cache()
        assert_allclose(call(*(each[::-1] for each in inputs)), right[::-1], atol=2e-2)


def trt_file(**changes):
    bundle = with_engines(tiny_bundle(proposal=True).with_settings(replace(SMALL, proposal=True)), "fp16")
    return bundle.changed(engines=bundle.manifest.engines.model_copy(update=changes))


@pytest.mark.parametrize("every", [None, 1, 5, 7])
def test_a_trt_file_holds_all_that_its_control_loop_needs(machine, monkeypatch, every):
    bundle = trt_file()
    machine.built.clear()
    monkeypatch.setattr("wmrt.runtime.backends.engines.cached", libraries.own_cache())
    wmrt.Controller(wmrt.Planner(bundle), every).prepare()
    assert not machine.built


@pytest.mark.parametrize("fault", [{"version": "0.1"}, {"target": "sm_75"}, {"graphs": 0}, {}], ids=str)
def test_other_engines_are_rebuilt_once_and_the_user_is_told(machine, monkeypatch, caplog, fault):
    bundle = trt_file(**fault)
    if not fault:  # only loading them shows that they are not for this card
        bundle = replace(bundle, engines=dict.fromkeys(bundle.engines, b"\x08\x00"))
    machine.built.clear()
    monkeypatch.setattr("wmrt.runtime.backends.engines.cached", libraries.own_cache())
    for _ in range(2):
        wmrt.Planner(bundle).plan(OBS, GOAL)
    assert set(Counter(machine.built).values()) == {1} and "rebuilt" in caplog.text


@BOTH
@pytest.mark.parametrize("fault", ["zeros", "left out of the graph"])
def test_a_wrong_backend_refuses_to_plan(machine, caplog, backend, fault):
    machine.unrecorded = fault != "zeros"
    machine.fault = lambda graph, result: result * (fault != "zeros")
    with pytest.raises(wmrt.Error, match=f"{backend} backend cannot plan.*disagrees with"):
        wmrt.Planner(tiny_bundle(proposal=True), backend=backend)
    assert wmrt.Planner(tiny_bundle(proposal=True)).backend == "cpu"
    assert "Planning on the CPU, and not on the GeForce RTX 4090" in caplog.text


@pytest.mark.parametrize(
    ("step", "change"),
    [
        ("sample", lambda state, samples, iteration, *rest: (state, samples, 0, *rest)),
        ("refit", lambda state, samples, elites, momentum, *rest: (state, samples, elites, 0.5, *rest)),
        ("cost", lambda state, samples, term: (state, samples - 1, term)),
    ],
)
def test_a_wrong_solver_kernel_is_caught_at_load(monkeypatch, step, change):
    launch = getattr(Cuda, step)
    monkeypatch.setattr(Cuda, step, lambda self, *arguments: launch(self, *change(*arguments)))
    with pytest.raises(wmrt.Error, match=f"the {step} kernel disagrees"):
        wmrt.Planner(tiny_bundle(), backend="tensorrt")


def test_a_failure_in_fp16_tries_fp32_before_the_next_backend(machine, caplog):
    machine.fault = lambda graph, result: result * (1 + graph.half)
    for bundle in (tiny_bundle(), trt_file()):
        assert chosen(wmrt.Planner(bundle)) == ("tensorrt", "fp32")
    assert "Planning on tensorrt in fp32" in caplog.text
    with pytest.raises(wmrt.Error, match="Use --precision fp32"):
        wmrt.Planner(tiny_bundle(), backend="tensorrt", precision="fp16")


@pytest.mark.parametrize("rows", [50, 49, 32], ids=["first round", "later round", "call"])
def test_a_graph_that_is_wrong_at_one_size_alone_never_gives_a_result(machine, rows):
    def last_row_is_wrong(graph, result):
        result[-1] *= 1 + (graph.half and len(result) == rows)
        return result

    def use(planner):
        return planner.costs(OBS, GOAL, np.zeros((32, 25, 2))), planner.plan(OBS, GOAL).actions

    machine.fault, solver = last_row_is_wrong, wmrt.ICEM(samples=50, elites=3, iterations=4, decay=1.03)
    assert [each.samples for each in solver.rounds()][:2] == [50, 49]
    planner, fixed = (wmrt.Planner(tiny_bundle(), solver, "tensorrt", 1, each) for each in (None, "fp16"))
    assert planner.precision == "fp16"
    use(planner.with_solver(solver))
    assert planner.precision == "fp32"
    for _ in range(2):
        with pytest.raises(wmrt.Error, match="disagrees with the CPU"):
            use(fixed)


def test_onnx_runtimes_own_fallback_to_the_cpu_is_refused(monkeypatch):
    def on_the_cpu(model, options, providers, **_):
        return libraries.Session(model, options, ["CPUExecutionProvider"])

    monkeypatch.setattr(ort, "InferenceSession", on_the_cpu)
    with pytest.raises(wmrt.Error, match="CUDA provider does not start"):
        wmrt.Planner(tiny_bundle(), backend="onnx-cuda")
