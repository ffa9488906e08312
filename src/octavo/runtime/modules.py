"""The modules that stand in for transformers' own in a loaded model."""

from torch import Tensor, nn

from octavo.kernels import cpu
from octavo.models import cache
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, to_codes


class QuantizedLinear(nn.Module):
    """A linear layer whose weight stays 8-bit. For inference only: no gradient passes through it."""

    codes: Tensor

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.codes.shape
        # Not a buffer, so that casting the model leaves the scales in float32.
        self.packed = cpu.pack(weight)
        # The same memory again, for `get_memory_footprint`.
        self.register_buffer("codes", self.packed.codes)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return cpu.linear(x, self.packed, self.bias)

    @property
    def weight(self) -> Tensor:
        """A float copy, for the few architectures that reach past `forward`."""
        return cpu.unpack(self.packed).dequantize()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, scheme={self.packed.scheme}, kernel={self.packed.kernel}"


class Head(nn.Linear):
    """An output head that keeps its stored dtype and gives float32 logits."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = weight
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        logits = cpu.float_linear(x, self.weight)
        return logits if self.bias is None else logits + self.bias


def with_fp8_cache(scales: Tensor, attention: nn.Module) -> nn.Module:
    """Round keys and values as an FP8 cache does. They stay floats, so this shows the loss and saves no memory."""
    k_scale, v_scale = scales.float().tolist()

    def rounded(states: Tensor, scale: float) -> Tensor:
        return to_codes(states / scale, Scheme("fp8")).to(states.dtype) * scale

    cache.tap(attention, lambda keys, values: (rounded(keys, k_scale), rounded(values, v_scale)))
    return attention
