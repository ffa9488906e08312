"""The W8A16 product that vLLM's CPU build lacks. vLLM still reads the config, and loads and fuses the tensors."""

from unittest.mock import Mock

import torch
from vllm.model_executor.kernels.linear import MPLinearKernel, register_linear_kernel
from vllm.model_executor.layers.quantization import auto_gptq
from vllm.model_executor.layers.quantization.inc.schemes import inc_wna16_linear, inc_wna16_scheme
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.model_executor.parameter import permute_param_layout_
from vllm.platforms import PlatformEnum


class Plain(MPLinearKernel):
    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, config):
        return not config.zero_points, "it takes symmetric weights"

    def process_weights_after_loading(self, layer):
        packed, scales, _ = self._get_weight_params(layer)
        permute_param_layout_(packed, input_dim=1, output_dim=0, packed_dim=1)
        permute_param_layout_(scales, input_dim=1, output_dim=0)
        kind = self.config.weight_type
        codes = unpack_quantized_values_into_int32(packed.data, kind, packed_dim=1) - kind.bias
        layer.plain = (codes.unflatten(1, (scales.shape[1], -1)) * scales.data.float()[:, :, None]).flatten(1)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x.float(), layer.plain, None if bias is None else bias.float()).to(x.dtype)


register_linear_kernel(Plain, PlatformEnum.CPU, "mp")

# The readers of GPTQ and AutoRound turn 8 bits away on a CPU before they look for a kernel.
auto_gptq.verify_marlin_supported = lambda *args, **kwargs: None
inc_wna16_linear.check_marlin_supported = lambda *args, **kwargs: True
inc_wna16_scheme.current_platform = Mock(
    **{f"is_{name}.return_value": False for name in ("cpu", "xpu", "cuda", "rocm")}
)
