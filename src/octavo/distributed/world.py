"""The ranks of a run, and the messages among them. A single process is a world of size one."""

import heapq
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.errors import OctavoError, summary

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    group: Any = None  # gloo's process group
    local_size: int = 1  # the ranks on this machine

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def assign(self, costs: Sequence[float]) -> list[int]:
        """A rank for each piece of work: the largest first, to the least loaded. Every rank computes the same."""
        loads, ranks = [(0.0, rank) for rank in range(self.size)], [0] * len(costs)
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            load, ranks[index] = loads[0]
            heapq.heapreplace(loads, (load + costs[index], ranks[index]))
        return ranks

    def share(self, items: Sequence[T], cost: Callable[[T], float]) -> list[T]:
        """The items that are assigned to this rank."""
        ranks = self.assign([cost(item) for item in items])
        return [item for item, rank in zip(items, ranks, strict=True) if rank == self.rank]

    def all_gather(self, value: T) -> list[T]:
        """Each rank's value. They are sent as JSON, because torch's own function would unpickle the network's bytes."""
        if self.size == 1:
            return [value]
        data = json.dumps(value).encode()
        longest = torch.tensor([len(data)])
        _call(dist.all_reduce, longest, dist.ReduceOp.MAX, group=self.group)
        message = torch.frombuffer(bytearray(data.ljust(int(longest))), dtype=torch.uint8)
        messages = [torch.empty_like(message) for _ in range(self.size)]
        _call(dist.all_gather, messages, message, group=self.group)
        return [json.loads(received.numpy().tobytes()) for received in messages]

    def on_main(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the work, and every rank gets the result."""
        return cast(T, self.all_gather(work() if self.is_main else None)[0])

    def barrier(self) -> None:
        self.all_gather(None)

    def send_to_next(self, tensor: Tensor) -> None:
        """The last rank's next is rank 0. It returns when that rank has taken the tensor."""
        _call(dist.send, tensor, (self.rank + 1) % self.size, group=self.group)

    def receive_from_previous(self, into: Tensor) -> Tensor:
        _call(dist.recv, into, (self.rank - 1) % self.size, group=self.group)
        return into


SINGLE_PROCESS = World()


def _call(operation: Callable[..., Any], *args: Any, group: Any) -> None:
    try:
        operation(*args, group=group)
    except RuntimeError as error:
        raise OctavoError(
            "Another rank has died or cannot be reached. Run the same command again, with any number of ranks, to "
            f"continue. ({summary(error)})"
        ) from None
