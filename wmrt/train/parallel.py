"""Training in several processes under `torchrun`. With one process, everything here does nothing."""

import logging
import os
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wmrt.cores import cores
from wmrt.errors import Error
from wmrt.kernels.card import NoCardError, card
from wmrt.kernels.torch_gpu import why_no_torch

log = logging.getLogger(__name__)


def processes() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if processes() > 1 else 0


def _why_no_gpu() -> Error | None:
    try:
        reason = why_no_torch(card())
    except Error as error:  # torch does not need wmrt's bindings, and on ROCm it has no NVIDIA card either
        return None if torch.cuda.is_available() else error
    return Error(reason) if reason else None


def pick_device(name: str | None = None) -> torch.device:
    """`cpu` or `cuda`; by default a GPU if there is one. Under `torchrun`, each process gets its own."""
    torch.set_num_threads(min(torch.get_num_threads(), cores()))  # torch does not know of a container's quota
    name = name.strip().lower() if name else None
    if name not in (None, "cpu", "cuda"):
        raise Error(f"Unknown device {name!r}. Choose cpu or cuda; CUDA_VISIBLE_DEVICES picks the GPU.")
    if name == "cpu":
        return torch.device(name)
    if fault := _why_no_gpu():
        if name == "cuda":
            raise Error(f"PyTorch cannot train on a GPU here. {fault} To go without, pass --device cpu.")
        if not isinstance(fault, NoCardError):
            log.warning("Training on the CPU, and not on the NVIDIA card. %s", fault)
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise Error(f"PyTorch finds no GPU {index} here. Use --device cpu, or one process a GPU.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def joined(device: torch.device) -> Generator[None]:
    """Join the other processes that `torchrun` started, unless the caller has done so."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def own(rows: Any) -> Any:
    """This process's share of a global batch."""
    if processes() == 1:
        return rows
    share = len(rows) // processes()
    return rows[rank() * share : (rank() + 1) * share]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(processes())]
        dist.all_gather(parts, rows)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (gradient,) = gradients
        # Every process's loss read these rows. DDP then divides by the number of processes.
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return own(total)


def gather(rows: Tensor) -> Tensor:
    """The global batch, from each process's share. Gradients flow back to their owners."""
    return rows if processes() == 1 else _Gather.apply(rows.contiguous())


def average(values: Tensor) -> Tensor:
    return gather(values[None]).mean(0)


def anywhere(*flags: bool) -> list[bool]:
    """Whether each flag is set in any process. It travels between hosts, so no GPU waits for it."""
    if processes() == 1:
        return list(flags)
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    counts = torch.tensor(flags, dtype=torch.int32, device=device)
    dist.all_reduce(counts)
    return counts.bool().tolist()


def barrier() -> None:
    anywhere(False)


class GlobalBatchNorm(nn.BatchNorm1d):
    """BatchNorm over the global batch, on any device: `SyncBatchNorm` rejects CPU tensors."""

    def forward(self, input: Tensor) -> Tensor:
        return own(super().forward(gather(input))) if self.training else super().forward(input)
