"""Taking the calibration samples through a block whose experts are streamed, reading each expert only once.

A first pass records the tokens that reach a stack of experts, and their routes. Then each group of experts runs on its
tokens from every sample. In later passes the stack only hands back those results. Every product and sum is the one that
the whole block would have made, so the statistics and outputs are the same.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn

from octavo.models import streaming
from octavo.models.experts import Dispatch, Experts, Routes
from octavo.models.streaming import Group
from octavo.pipeline.activation_store import RowFile
from octavo.pipeline.task import BlockTask


class _Recording:
    """Every call of one stack in a pass."""

    def __init__(self, scratch: Callable[[str], Path], name: str, device: torch.device) -> None:
        self.inputs, self.outputs = (RowFile(scratch(f"{name}-{side}"), device) for side in ("inputs", "outputs"))
        self.routes: list[Routes] = []
        self.next_call = 0

    def record(self, dispatch: Dispatch) -> None:
        self.inputs.append(dispatch.x)
        self.outputs.append(torch.zeros_like(dispatch.x))
        self.routes.append(dispatch.routes)

    def run(self, stack: Experts, group: Group) -> None:
        for number in group.numbers:
            for call, routes in enumerate(self.routes):
                if number in routes:
                    rows, weights = routes[number]
                    self.outputs.add(call, rows, stack.run_expert(number, self.inputs.read(call, rows)) * weights)

    def replay(self) -> Tensor:
        call, self.next_call = self.next_call, (self.next_call + 1) % len(self.routes)
        return self.outputs.read(call)

    def delete(self) -> None:
        self.inputs.delete()
        self.outputs.delete()


@contextmanager
def precomputed(
    task: BlockTask, block: nn.Module, around: Callable[[Group], AbstractContextManager[object]]
) -> Iterator[None]:
    """Run the streamed experts, each group within `around`. A pass in the context then uses their results."""
    assert task.samples
    stacks, device = streaming.streamed_stacks(block), task.job.model.device
    recordings = {name: _Recording(task.scratch, name, device) for name in stacks}
    pending, called = list(stacks), list[str]()

    def forward(name: str, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        dispatch = stacks[name].dispatch(*args, **kwargs)
        if name not in pending:
            return dispatch.combine(recordings[name].replay())
        # A stack may read another's output, so a pass records only the first pending one that it calls.
        called.append(name)
        if name == called[0]:
            recordings[name].record(dispatch)
        return dispatch.combine(torch.zeros_like(dispatch.x))

    with ExitStack() as cleanup:
        for name, stack in stacks.items():
            cleanup.callback(recordings[name].delete)
            cleanup.enter_context(patch.object(stack, "forward", partial(forward, name)))
        while pending:
            called.clear()
            task.samples.run(block, task.job.model.blocks[task.index], keep=False)
            name = (called or pending)[0]  # A stack that no sample reaches must still list its experts' sites.
            pending.remove(name)
            for group in (group for group in task.expert_groups if group.stack == name):
                with ExitStack() as held:
                    with task.clock("read"):
                        held.enter_context(streaming.holding(block, group))
                    with around(group):
                        recordings[name].run(stacks[name], group)
        yield
