"""Fused MLPs and mixtures of experts."""

from typing import Any, Self

from torch import Tensor, nn

from octavo.kernels.cpu import blocks, matmul, onednn
from octavo.runtime.fused.overrides import Fused, fused_linear, in_float32

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh", "GELUActivation": "gelu"}


def fused_mlps(activation: nn.Module, layers: list[list[nn.Module]]) -> matmul.Mlps | None:
    """`layers` has each MLP's, with down_proj last. None unless all are quantized and the activation has a kernel."""
    name, pairs = _ACTIVATIONS.get(type(activation).__name__), []
    for *inputs, output in layers:
        first, down = fused_linear(*inputs), fused_linear(output)
        if not (first and down):
            return None
        pairs.append((first, down))
    return matmul.Mlps(pairs, name) if name else None


def _layers(mlp: Any) -> list[nn.Module]:
    inputs = [mlp.gate_up_proj] if hasattr(mlp, "gate_up_proj") else [mlp.gate_proj, mlp.up_proj]
    return [*inputs, mlp.down_proj]


class _WithMlps(Fused):
    def __init__(self, module: nn.Module, mlps: matmul.Mlps) -> None:
        super().__init__(module)
        self.mlps = mlps


class FusedMlp(_WithMlps):
    @classmethod
    def build(cls, module: Any) -> Self | None:
        mlps = fused_mlps(getattr(module, "act_fn", None) or module.activation_fn, [_layers(module)])
        return cls(module, mlps) if mlps else None

    def native(self) -> blocks.FeedForward | None:
        return blocks.feed_forward(self.mlps)

    def run_fused(self, module: Any, /, x: Tensor) -> Tensor | None:
        return None if self.mlps.pairs[0][0].may_use_onednn and onednn.has_enough_rows(x) else self.mlps(x)


class FusedExperts(_WithMlps):
    @classmethod
    def build(cls, module: Any) -> Self | None:
        if not module.is_plain:
            return None
        mlps = fused_mlps(module.act_fn, [_layers(module.get_submodule(str(i))) for i in range(module.num_experts)])
        return cls(module, mlps) if mlps else None

    def run_fused(
        self, module: Any, /, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor | None:
        return self.mlps.route(hidden_states, top_k_index, top_k_weights) if hidden_states.ndim == 2 else None


class FusedMoe(Fused):
    """A router that takes the top k of a softmax, its experts, and Qwen's shared expert if there is one."""

    def __init__(self, module: Any, router: nn.Module) -> None:
        super().__init__(module)
        self.router, self.experts = router, module.experts.forward.mlps
        self.shared = module.shared_expert.forward.mlps if hasattr(module, "shared_expert") else None

    @classmethod
    def build(cls, module: Any) -> Self | None:
        children = dict(module.named_children())
        router = children.pop("gate", None) or children.pop("router", None)
        if not type(router).__name__.endswith("TopKRouter") or list(router.state_dict()) != ["weight"]:
            return None
        if type(children.pop("experts").forward) is not FusedExperts:
            return None
        has_fused_shared_expert = (
            children.keys() == {"shared_expert", "shared_expert_gate"}
            and type(module.shared_expert.forward) is FusedMlp
            and type(module.shared_expert_gate) is nn.Linear
            and module.shared_expert_gate.bias is None
        )
        return cls(module, router) if has_fused_shared_expert or not children else None

    def native(self) -> blocks.FeedForward | None:
        router: Any = self.router
        gate = self.module().shared_expert_gate.weight if self.shared else None
        if not in_float32(router.weight, router.weight if gate is None else gate):
            return None
        routing = blocks.Router(router.weight, router.top_k, vars(router).get("norm_topk_prob", True))
        return blocks.feed_forward(self.experts, routing, self.shared, gate)

    def run_fused(self, module: Any, /, x: Tensor) -> Tensor | None:
        layer = self.native() if in_float32(x) else None
        return blocks.run_feed_forward(layer, x) if layer else None
