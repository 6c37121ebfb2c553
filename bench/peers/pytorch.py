"""PyTorch: stacked weights, `baddbmm` and fused Adam; on a GPU, each step is a CUDA graph."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.peers import Device, Run
from bench.workloads import LEARNING_RATE, Hidden, Workload

_STREAMS = 8
_WARM_UP_STEPS = 3


def prepare(workload: Workload, device: Device) -> Run:
    """One stack per shape, each member with its own row order."""
    target = torch.device({"cpu": "cpu", "gpu": "cuda"}[device])
    torch.set_float32_matmul_precision("highest")
    host_X, host_y = map(torch.from_numpy, workload.data())
    # A graph replays fixed addresses, so every run copies into the same tensors.
    X, y = torch.zeros_like(host_X, device=target), torch.zeros_like(host_y, device=target)

    @cache
    def build() -> list[_Stack]:
        shapes = workload.shapes.items()
        if device == "cpu":
            return [_Stack(workload, hidden, members, X, y) for hidden, members in shapes]
        # One small stack cannot fill a GPU, so stacks of different shapes overlap.
        lanes = cycle([_Lane() for _ in range(_STREAMS)])
        return [_GraphStack(workload, *shape, X, y, next(lanes)) for shape in shapes]

    def run() -> float:
        stacks = build()
        X.copy_(host_X)
        y.copy_(host_y)
        generator = torch.Generator(target).manual_seed(0)
        for stack in stacks:
            stack.reset(generator)
        _synchronize(target)
        for _ in range(workload.epochs):
            for stack in stacks:
                with stack.on_stream():
                    stack.epoch(generator)
        _synchronize(target)
        _, losses = zip(*(stack.fetch() for stack in stacks), strict=True)
        return sum(losses) / workload.members

    return run


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


class _Stack:
    """Members of one shape, with the member axis first."""

    def __init__(
        self, workload: Workload, hidden: Hidden, members: int, X: Tensor, y: Tensor
    ) -> None:
        self.workload, self.members, self.X, self.y = workload, members, X, y
        self.layers = [
            (
                X.new_zeros((members, fan_in, fan_out), requires_grad=True),
                X.new_zeros((members, 1, fan_out), requires_grad=True),
            )
            for fan_in, fan_out in workload.layers(hidden)
        ]
        self.params = [param for layer in self.layers for param in layer]
        self.optimizer = torch.optim.Adam(
            self.params, lr=LEARNING_RATE, fused=True, capturable=X.is_cuda
        )
        self.rows = X.new_zeros((members, workload.batch), dtype=torch.int64)
        self.loss_sum = X.new_zeros(())

    @torch.no_grad()
    def reset(self, generator: torch.Generator) -> None:
        """Start again, in place."""
        for W, b in self.layers:
            bound = (6 / (W.shape[1] + W.shape[2])) ** 0.5
            W.uniform_(-bound, bound, generator=generator)
            b.zero_()
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def on_stream(self) -> AbstractContextManager[object]:
        """The context in which to call `epoch`."""
        return nullcontext()

    def epoch(self, generator: torch.Generator) -> None:
        """Train on every row once."""
        self.loss_sum.zero_()
        if self.workload.steps == 1:
            # Order cannot matter within a single batch.
            self.step()
            return
        for rows in self.shuffle(generator).split(self.workload.batch, dim=1):
            self.rows.copy_(rows)
            self.step()

    def shuffle(self, generator: torch.Generator) -> Tensor:
        """A row order for each member, `(members, rows)`."""
        rows = self.workload.rows
        return torch.stack([torch.randperm(rows, generator=generator) for _ in range(self.members)])

    def step(self) -> None:
        """Update every member on its batch in `self.rows`."""
        x, y = self.gather(self.X), self.gather(self.y)
        for W, b in self.layers[:-1]:
            x = torch.baddbmm(b, x, W).relu_()
        W, b = self.layers[-1]
        # Summed over members, so that each gets the gradient of its own mean.
        squares = torch.nn.functional.mse_loss(torch.baddbmm(b, x, W), y, reduction="sum")
        loss = squares / (self.workload.batch * self.workload.outputs)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        self.loss_sum.add_(loss.detach())

    def gather(self, table: Tensor) -> Tensor:
        """Each member's batch of `table`, `(members, batch, columns)`."""
        if self.workload.steps == 1:
            return table.expand(self.members, -1, -1)
        return table.index_select(0, self.rows.view(-1)).view(*self.rows.shape, -1)

    def fetch(self) -> tuple[list[NDArray[np.float32]], float]:
        """The weights, and the sum over members of the last epoch's mean loss."""
        weights = [param.detach().cpu().numpy() for param in self.params]
        return weights, self.loss_sum.item() / self.workload.steps


class _Lane:
    """A CUDA stream and scratch memory for its graphs, which never overlap and so can share it."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()


class _GraphStack(_Stack):
    """A stack whose step is one launch."""

    def __init__(
        self, workload: Workload, hidden: Hidden, members: int, X: Tensor, y: Tensor, lane: _Lane
    ) -> None:
        super().__init__(workload, hidden, members, X, y)
        # cuBLAS has a workspace per stream, so a graph must replay where it was captured.
        self.stream = lane.stream
        self.stream.wait_stream(torch.cuda.current_stream())
        # Adam's state must exist before the capture, or every replay would zero it.
        with self.on_stream():
            for _ in range(_WARM_UP_STEPS):
                super().step()
        self.graph = torch.cuda.CUDAGraph()
        # In the global mode, a CUDA call from one of JAX's threads would abort the capture.
        with torch.cuda.graph(
            self.graph, pool=lane.pool, stream=self.stream, capture_error_mode="thread_local"
        ):
            super().step()

    def on_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self.stream)

    def shuffle(self, generator: torch.Generator) -> Tensor:
        # One sort, where `randperm` would cost several launches per member.
        size = (self.members, self.workload.rows)
        return torch.rand(size, generator=generator, device=self.X.device).argsort(dim=1)

    def step(self) -> None:
        self.graph.replay()
