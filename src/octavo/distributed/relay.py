"""Passing tensors round the ring of ranks, each to the next."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

import torch
from torch import Tensor

from octavo.distributed.world import World


class Sender:
    """Sends numbered tensors, in order."""

    def __init__(self, world: World) -> None:
        self._world, self._sent = world, 0

    def __call__(self, number: int, value: Tensor) -> None:
        # A pass that runs out of memory starts again from its first tensor.
        if number == self._sent:
            self._world.send_to_next(value.contiguous().cpu())
            self._sent += 1


class Receiver:
    """Takes float32 tensors from the previous rank in the background, so that that rank never waits for this one."""

    def __init__(
        self,
        world: World,
        shapes: Sequence[tuple[int, ...]],
        keep: Callable[[int, Tensor], None],
        after: "Receiver | None" = None,
    ) -> None:
        """`keep` is given each tensor with its number. The tensors of the receiver `after` are sent before these."""
        self._arrivals = arrivals = [Future[None]() for _ in shapes]
        earlier = after._arrivals[-1:] if after else []

        def receive() -> None:
            wait(earlier)
            for number, shape in enumerate(shapes):
                try:
                    keep(number, world.receive_from_previous(torch.empty(shape, dtype=torch.float32)))
                except Exception as error:
                    for arrival in arrivals[number:]:
                        arrival.set_exception(error)
                    return
                arrivals[number].set_result(None)

        # After an error nothing more arrives, and an executor's thread would then keep the process from ending.
        threading.Thread(target=receive, daemon=True).start()

    def wait_for(self, number: int) -> None:
        """Return once `keep` has been given this tensor."""
        self._arrivals[number].result()
