"""The modules that replace transformers' own in a loaded model."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.functional import pad

from octavo.errors import OctavoError
from octavo.kernels import dispatch
from octavo.kernels.cpu import float_ops, matmul, packing
from octavo.kernels.cuda import gpu_linear, gpu_matmul
from octavo.models import cache_hooks
from octavo.scheme import FP8, Scheme
from octavo.util.devices import CPU
from octavo.weight import QuantizedWeight, asymmetric_grid, code_dtype, power_of_two_above, quant_max, to_codes


def untraced(method: Callable[..., Any]) -> Callable[..., Any]:
    """Stop torch.compile from tracing a native call. `@torch.compiler.disable` would take seconds to import."""

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(method) if is_compiling() else method)(*args, **kwargs)

    return call


class _RefusedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, *inputs: Tensor | None) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise OctavoError(
            "No gradient passes through 8-bit layers, so a model from `octavo.load` cannot be trained. Train the "
            "original or an adapter on it, and quantize the result."
        )


def refusing_gradient(output: Tensor, *inputs: Tensor | None) -> Tensor:
    """The output, such that `backward` raises an error where it would otherwise skip these inputs in silence."""
    if torch.is_grad_enabled() and any(value is not None and value.requires_grad for value in inputs):
        return _RefusedGradient.apply(output, *inputs)
    return output


class _SchemeLinear(nn.Module):
    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.codes.shape
        self.scheme, self.bias = weight.scheme, bias

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, scheme={self.scheme}"


class QuantizedLinear(_SchemeLinear):
    """A linear layer on the CPU whose weight stays 8-bit. For inference only: no gradient passes through it."""

    codes: Tensor

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        super().__init__(weight, bias)
        # Not a buffer, so that casting the model leaves the scales in float32.
        self.packed = packing.pack(weight, bias=bias)
        self.matmul = matmul.Linear(self.packed)
        # The buffer shares that memory, so that `get_memory_footprint` counts it.
        self.register_buffer("codes", self.packed.codes)

    @untraced
    def forward(self, x: Tensor) -> Tensor:
        return refusing_gradient(self.matmul(x), x, self.bias)

    @property
    def weight(self) -> Tensor:
        """A float copy, for the few architectures that read a layer's weight directly."""
        return packing.unpack(self.packed).dequantize()

    def rows(self, numbers: Tensor) -> Tensor:
        return packing.take_rows(self.packed, numbers)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel={self.packed.kernel}"


class GpuLinear(_SchemeLinear):
    """A linear layer on a GPU whose weight stays 8-bit, in the layout that it is stored in."""

    codes: Tensor
    scales: Tensor
    input_scale: Tensor | None
    code_sums: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        super().__init__(weight, bias)
        # Integer buffers move with the model, but are not cast with it.
        self.register_buffer("codes", weight.codes.contiguous().view(torch.int8))
        self.register_buffer("code_sums", gpu_matmul.sum_codes(weight))
        for name, value in ("scales", weight.scales), ("input_scale", weight.input_scale):
            self.register_buffer(name, None if value is None else value.float().contiguous().view(torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.detach()
        output = gpu_linear.linear(
            x.detach(), self.codes, self.scales, self.input_scale, self.code_sums, bias, self.scheme
        )
        return refusing_gradient(output, x, self.bias)

    @property
    def weight(self) -> Tensor:
        codes, scales = self.codes.view(code_dtype(self.scheme)), self.scales.view(torch.float32)
        return QuantizedWeight(codes, scales, self.scheme).dequantize()

    def rows(self, numbers: Tensor) -> Tensor:
        codes, scales = self.codes[numbers].view(code_dtype(self.scheme)), self.scales[numbers].view(torch.float32)
        return QuantizedWeight(codes, scales, self.scheme).dequantize()


class DequantizedLinear(_SchemeLinear):
    """For a scheme that has no kernel. The weight is dequantized to float32, and activations are fake-quantized."""

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        super().__init__(weight, bias)
        self.weight = nn.Parameter(weight.dequantize(), False)
        self.input_scale, self.input_zero = weight.input_scale, weight.input_zero

    def forward(self, x: Tensor) -> Tensor:
        inputs = x if self.scheme.weight_only else self._fake_quantize(x.float())
        bias = None if self.bias is None else self.bias.to(self.weight.dtype)
        return refusing_gradient(nn.functional.linear(inputs.to(self.weight.dtype), self.weight, bias).to(x.dtype), x)

    def _fake_quantize(self, x: Tensor) -> Tensor:
        scheme, zero = self.scheme, x.new_zeros(1) if self.input_zero is None else self.input_zero.float()
        size = scheme.input_group_size
        x = pad(x, (0, -self.in_features % (size or 1))).unflatten(-1, (-1, size or self.in_features))
        if self.input_scale is not None:
            scale = self.input_scale.float()
        elif scheme.asymmetric_activations:
            scale, zero = asymmetric_grid(x)
        else:
            scale = (x.abs().amax(-1, keepdim=True) / quant_max(scheme)).clamp_min(1e-30)
            scale = power_of_two_above(scale) if scheme.microscaled else scale
        return ((to_codes(x / scale + zero, scheme).float() - zero) * scale).flatten(-2)[..., : self.in_features]


class Prescaled(nn.Module):
    """A quantized layer whose input channels are first multiplied by factors."""

    factors: Tensor

    def __init__(self, factors: Tensor, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("factors", factors.float())

    def forward(self, x: Tensor) -> Tensor:
        return self.layer((x * self.factors).to(x.dtype))

    @property
    def weight(self) -> Tensor:
        return cast(Tensor, self.layer.weight) * self.factors


def has_kernel(scheme: Scheme, device: torch.device) -> bool:
    return scheme.native if device == CPU else scheme.native_on_gpu


def linear_for(weight: QuantizedWeight, original: nn.Module) -> nn.Module:
    """The module that replaces a float layer, on the weight's device."""
    if weight.input_factors is not None:
        plain = replace(weight, scheme=replace(weight.scheme, prescaled=False), input_factors=None)
        return Prescaled(weight.input_factors, linear_for(plain, original))
    bias = cast(nn.Parameter | None, original.bias)
    if not has_kernel(weight.scheme, weight.codes.device):
        return DequantizedLinear(weight, bias)
    return QuantizedLinear(weight, bias) if weight.codes.device == CPU else GpuLinear(weight, bias)


class StoredLinear(nn.Linear):
    """A float layer, such as the head, that keeps its stored dtype and computes in that of its input."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight, self.kernel = weight, dispatch.cpu_kernel()
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        needs_gradient = torch.is_grad_enabled() and (x.requires_grad or self.weight.requires_grad)
        logits = (
            self._native(x) if x.is_cpu and not needs_gradient else nn.functional.linear(x, self.weight.to(x.dtype))
        )
        return logits if self.bias is None else logits + self.bias

    @untraced
    def _native(self, x: Tensor) -> Tensor:
        return float_ops.linear(self.kernel, x, self.weight)


class WithoutWeight(nn.Module):
    """A linear layer that shows no weight, so that its parent does not have one dequantized only to look at it."""

    weight = None

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


def with_fp8_cache(scales: Iterable[Tensor], device: torch.device, attention: nn.Module) -> nn.Module:
    """Fake-quantize keys and values as an FP8 KV cache would. This shows the loss in quality, but saves no memory."""
    k_scale, v_scale = (scale.float().to(device) for scale in scales)

    def fake_quantize(states: Tensor, scale: Tensor) -> Tensor:
        return to_codes(states.float() / scale, FP8).float().mul_(scale).to(states.dtype)

    cache_hooks.register_kv_hook(
        attention, lambda keys, values: (fake_quantize(keys, k_scale), fake_quantize(values, v_scale))
    )
    return attention
