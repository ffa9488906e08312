"""A float embedding or head on the CPU, in memory or left on disk."""

from functools import cached_property

import torch
from torch import Tensor, nn

from octavo.checkpoint.store import Stored
from octavo.kernels import dispatch
from octavo.kernels.cpu import float_ops
from octavo.runtime.modules import StoredLinear, untraced
from octavo.runtime.screening import SELECTION, Screen, Selection


def _selection_for(head: nn.Module, x: Tensor) -> Selection | None:
    selection = SELECTION.get()
    return selection if selection and selection.head is head and x.is_cpu and x.dtype is torch.float32 else None


class Head(StoredLinear):
    """It gets its 8-bit copy the first time that `generate` can use one."""

    _screen: tuple[tuple[int, int], Screen] | None = None

    @untraced
    def _native(self, x: Tensor) -> Tensor:
        weight, selection = self.weight, _selection_for(self, x)
        if not selection or self.bias is not None:
            return float_ops.linear(self.kernel, x, weight)
        # A tensor that was made in inference mode does not count its changes.
        version = weight.data_ptr(), 0 if weight.is_inference() else weight._version
        if not self._screen or self._screen[0] != version:
            self._screen = version, Screen.build(lambda start, stop: weight[start:stop], len(weight))
        return self._screen[1].logits(x, selection, weight.__getitem__)


class TableOnDisk(nn.Module):
    """Rows are read as they are needed. As a head, it is read whole only if every logit has to be exact."""

    bias = None

    def __init__(self, stored: Stored) -> None:
        super().__init__()
        self.stored, self.kernel = stored, dispatch.cpu_kernel()
        self.out_features, self.in_features = stored.shape

    @cached_property
    def weight(self) -> Tensor:
        return self.stored.read()

    @cached_property
    def screen(self) -> Screen:
        return Screen.build(self.stored.rows, self.out_features)

    def rows(self, numbers: Tensor) -> Tensor:
        return self.stored.take(numbers.tolist())

    def forward(self, x: Tensor) -> Tensor:
        if selection := _selection_for(self, x):
            return self.screen.logits(x, selection, self.stored.take)
        return float_ops.linear(self.kernel, x, self.weight)
