"""One optimiser step, made as fast as the device allows. On a GPU, the host never waits for its result."""

import logging
import math
from collections import deque
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from wmrt.kernels.card import find_card
from wmrt.kernels.torch_gpu import why_no_compile
from wmrt.model.encoders.vit.module import BaseEncoderBlock, PatchEmbedding
from wmrt.model.layers import PixelNorm
from wmrt.model.predictors.transformer.module import PredictorBlock
from wmrt.train.memory import activation_bytes, capacity
from wmrt.train.muon import Muon
from wmrt.train.objective import Objective, Tensors, seed_for
from wmrt.train.parallel import average, processes, rank
from wmrt.train.recipe import Optimiser, Recipe, Switch

_STEPS_BEFORE_CAPTURE = 3  # they compile kernels, and create the optimiser's state
_STEPS_AHEAD = 2  # how far the host may run ahead of the GPU, which bounds the uploads in flight

log = logging.getLogger(__name__)

_COMPILED_TYPES: tuple[type[nn.Module], ...] = (BaseEncoderBlock, PredictorBlock, PatchEmbedding, PixelNorm)


def learning_rate(settings: Optimiser, step: int, steps: int) -> float:
    """The rate of step `step`, counted from 0, in a run of `steps`."""
    length = steps * settings.span
    warmup = math.ceil(length * settings.warmup)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    return settings.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (length - warmup))) / 2


def _decide(switch: Switch, automatic: bool) -> bool:
    return automatic if switch == "auto" else bool(switch)


def _compiles() -> bool:
    card = find_card()
    if reason := card and why_no_compile(card):
        log.warning("Training is not compiled, and so is slower. %s", reason)
    return bool(card and not reason)


def _optimisers(
    objective: Objective, settings: Optimiser, device: torch.device
) -> list[torch.optim.Optimizer]:
    """AdamW, and then Muon if it has any matrices to train."""
    cuda, model = device.type == "cuda", objective.model
    encoding = nn.ModuleList([model.encoder, model.projector.up]) if settings.muon and model.encoder else None
    matrices = {each: None for each in encoding.parameters() if each.ndim in (2, 4)} if encoding else {}
    others = [each for each in objective.parameters() if each.requires_grad and each not in matrices]
    rate, muon = (
        torch.tensor(x, device=device) if cuda else x for x in (settings.learning_rate, settings.muon)
    )
    adam = torch.optim.AdamW(others, rate, weight_decay=settings.weight_decay, fused=True, capturable=cuda)
    return [adam, Muon(matrices, muon, settings.muon_decay)] if matrices else [adam]


class TrainStep:
    """Trains an objective, one call a step. The losses add up on the device until `drain` reads them."""

    def __init__(self, objective: Objective, recipe: Recipe, device: torch.device) -> None:
        self.objective, self.recipe, self.device = objective.to(device).train(), recipe, device
        cuda, run = device.type == "cuda", recipe.run
        modern = cuda and torch.cuda.get_device_capability(device) >= (8, 0)
        self.bf16 = _decide(run.bf16, modern)
        self.compiled = (modern and _compiles()) if run.compile == "auto" else bool(run.compile)
        self.recomputed = _decide(
            run.recompute, activation_bytes(recipe, objective.sizes, self.bf16) > capacity(device) / 2
        )
        self.graphed = run.cuda_graph and cuda and processes() == 1
        for module in objective.modules():
            # Blocks of one kind share their kernels, so this compiles many times faster than the whole.
            if self.compiled and isinstance(module, _COMPILED_TYPES):
                module.forward = torch.compile(module.forward, dynamic=False)
            if self.recomputed and isinstance(module, BaseEncoderBlock):
                module.forward = partial(
                    checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False
                )
        self._forward: nn.Module = objective
        if processes() > 1:
            self._forward = nn.parallel.DistributedDataParallel(objective, broadcast_buffers=False)
        self._parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self._optimisers = _optimisers(objective, recipe.optimiser, device)
        self._names = ["loss", *objective.weights, "gradient_norm"]
        self._totals, self._count = torch.zeros(len(self._names), device=device), 0
        if cuda:
            self._upload_stream, self._graph_stream = torch.cuda.Stream(), torch.cuda.Stream()
        self._finished: deque[torch.cuda.Event] = deque()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_inputs: dict[str, Tensor] = {}
        self._warm_steps = 0

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False)

    def __call__(self, step: int, inputs: Tensors) -> None:
        """Take step `step`, counted from 0, on inputs in host memory."""
        assert self.recipe.steps is not None
        settings, dropout_seed = self.recipe.optimiser, seed_for(self.recipe.seed, "dropout", step, rank())
        rate = learning_rate(settings, step, self.recipe.steps)
        rates = rate, rate * settings.muon / settings.learning_rate
        groups = [(x.param_groups[0], rate) for x, rate in zip(self._optimisers, rates, strict=False)]
        self._count += 1
        if self.device.type == "cpu":
            for group, rate in groups:
                group["lr"] = rate
            torch.default_generator.manual_seed(dropout_seed)
            self._update(inputs)
            return
        if len(self._finished) == _STEPS_AHEAD:
            self._finished.popleft().synchronize()
        for group, rate in groups:
            group["lr"].fill_(rate)
        torch.cuda.manual_seed(dropout_seed)
        (self._replay if self.graphed else self._update)(self._upload(inputs))
        self._finished.append(torch.cuda.current_stream().record_event())

    def _zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _update(self, inputs: Tensors) -> None:
        self._zero_grad()
        with self.autocast():
            losses, _ = self._forward(inputs)
        losses["loss"].backward()
        norm = nn.utils.clip_grad_norm_(self._parameters, self.recipe.optimiser.clip, foreach=True)
        for optimiser in self._optimisers:
            optimiser.step()
        with torch.no_grad():
            self._totals += torch.stack([*losses.values(), norm])

    def _upload(self, inputs: Tensors) -> Tensors:
        """Copy on a stream of its own, while the previous step still runs."""
        with torch.cuda.stream(self._upload_stream):
            uploaded = {name: tensor.to(self.device, non_blocking=True) for name, tensor in inputs.items()}
        main = torch.cuda.current_stream()
        main.wait_stream(self._upload_stream)
        for tensor in uploaded.values():
            tensor.record_stream(main)
        return uploaded

    def _replay(self, inputs: Tensors) -> None:
        """Run the whole update as one CUDA graph, once it is warm."""
        if not self._graph_inputs:
            self._graph_inputs = {name: torch.empty_like(tensor) for name, tensor in inputs.items()}
        for name, tensor in inputs.items():
            self._graph_inputs[name].copy_(tensor)
        if self._warm_steps < _STEPS_BEFORE_CAPTURE:
            self._warm_steps += 1
            self._graph_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._graph_stream):
                self._update(self._graph_inputs)
            torch.cuda.current_stream().wait_stream(self._graph_stream)
            return
        if self._graph is None:
            self._zero_grad()
            self._graph = torch.cuda.CUDAGraph()
            # The loader's threads go on pinning memory meanwhile, which a global capture would forbid.
            with torch.cuda.graph(self._graph, stream=self._graph_stream, capture_error_mode="thread_local"):
                self._update(self._graph_inputs)
        self._graph.replay()

    def drain(self) -> dict[str, float]:
        """Each loss and the gradient's norm, averaged over the steps since the last call."""
        means = (average(self._totals) / self._count).tolist()
        self._totals.zero_()
        self._count = 0
        return dict(zip(self._names, means, strict=True))

    def optimiser_state(self) -> dict[int | str, Any]:
        """AdamW's by the parameter's number, and Muon's under its name."""
        adam, *muon = (each.state_dict()["state"] for each in self._optimisers)
        return adam | ({"muon": muon[0]} if muon else {})

    def load_optimiser_state(self, state: dict[int | str, Any]) -> None:
        parts = {key: each for key, each in state.items() if key != "muon"}, state.get("muon")
        for optimiser, part in zip(self._optimisers, parts, strict=False):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": part})
