"""Running a model in bfloat16, as engines do, on any hardware."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from octavo.models import float32
from octavo.models.model import Model
from octavo.models.walker import Walker
from octavo.util import devices

_PRODUCTS = {
    *(functional.linear, functional.scaled_dot_product_attention, functional.conv1d, functional.conv2d),
    *(functional.conv3d, torch.matmul, torch.bmm, torch.baddbmm, torch.addmm, torch.einsum),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.baddbmm),
}


def is_native(device: torch.device) -> bool:
    if device != devices.CPU:
        return devices.is_at_least(device, devices.AMPERE)
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class _ProductsInFloat32(TorchFunctionMode):
    """Hardware sums bfloat16 products in float32 and rounds the result. Without it, torch does that very slowly."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not any(map(_is_bfloat16, tree_leaves(args))):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(_is_bfloat16, Tensor.float, (args, kwargs))
        return (float32.linear if func is functional.linear else func)(*args, **kwargs).bfloat16()


def _is_bfloat16(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.bfloat16


class BFloat16Walker(Walker):
    """Its `model` loads blocks in bfloat16."""

    def __init__(self, model: Model) -> None:
        super().__init__(replace(model, compute_dtype=torch.bfloat16))

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if is_native(self.model.device) else _ProductsInFloat32():
            return super()._forward(*args, **kwargs)
