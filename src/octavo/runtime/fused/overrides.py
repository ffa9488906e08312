"""What all fused forwards share: standing in for a module's method, and noticing when its children have changed."""

import weakref
from collections.abc import Callable, Iterable
from copy import copy
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from octavo.kernels import dispatch
from octavo.kernels.cpu import float_ops, matmul
from octavo.models.experts import Experts
from octavo.models.sites import norm_offset
from octavo.runtime.modules import QuantizedLinear, untraced

# transformers renamed the argument in 5.24.
CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params"
# What a block may receive besides its input, and still run fused. Any other argument might change the result.
KNOWN_ARGUMENTS = {"position_embeddings", "attention_mask", "position_ids", "use_cache", "return_dict"}
KNOWN_ARGUMENTS |= {"output_attentions", "output_hidden_states", "output_router_logits", *CACHE_ARGUMENTS}
_OWN_HOOKS: list[Callable[..., Any]] = []


class Override:
    """Replaces a method of one module, and can be copied and pickled with it."""

    def __init__(self, module: nn.Module) -> None:
        # A reference cycle would keep each finished block in memory until the garbage collector ran.
        self.module: Any = weakref.ref(module)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=weakref.ref(state["module"]))


class Lasting(Override):
    """In `load(...).generate(...)`, the model is gone before the call. `spare` is a copy that shares all its parts."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.spare = copy(module)


class Fused(Override):
    def __init__(self, module: nn.Module, unfused: nn.Module | None = None) -> None:
        """`unfused` is a child that is still called as a module."""
        super().__init__(module)
        self.kernel = dispatch.cpu_kernel()
        modules = [child for _, child in module.named_modules({unfused} if unfused else None)]
        self._hooks = [hooks for child in modules[1:] for hooks in (child._forward_hooks, child._forward_pre_hooks)]
        self._unhooked_at: int | None = None  # torch's next hook id when the children were last seen without hooks
        self._children = [parent._modules for parent in modules if parent._modules]
        # Comparing the forwards of hundreds of experts would take as long as running the few that are chosen.
        experts = {part for stack in modules if type(stack) is Experts for part in list(stack.modules())[1:]}
        self._attributes = [vars(child) for child in modules[1:] if child not in experts]
        self._snapshot = [dict(children) for children in self._children], self._forwards()

    def _forwards(self) -> list[Any]:
        return list(map(dict.get, self._attributes, repeat("forward")))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_unhooked_at": None}

    def is_intact(self) -> bool:
        """A fused call skips the children, so it would miss a hook on one, or an adapter that has replaced one."""
        # Checking hundreds of experts for hooks is slow, so it is done only after torch has issued a new hook id.
        if self._unhooked_at != RemovableHandle.next_id:
            self._unhooked_at = None if any(self._hooks) else RemovableHandle.next_id
        return self._unhooked_at is not None and (self._children, self._forwards()) == self._snapshot

    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        can_fuse = self.is_intact() and not (
            torch.is_grad_enabled() and _needs_gradient(module, *args, *kwargs.values())
        )
        result = self.run_fused(module, *args, **kwargs) if can_fuse else None
        return type(module).forward(module, *args, **kwargs) if result is None else result

    def run_fused(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Returns None to fall back to the module's own `forward`."""
        raise NotImplementedError


def _needs_gradient(module: nn.Module, *arguments: Any) -> bool:
    """A fused call records none. The children's own calls either record it, or refuse it with an error."""
    return any(isinstance(value, Tensor) and value.requires_grad for value in (*arguments, *module.parameters()))


class FusedNorm(Fused):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.offset: float = norm_offset(module)
        self.epsilon: Any = vars(module).get("variance_epsilon", vars(module).get("eps"))

    def params(self) -> float_ops.RmsNorm:
        return float_ops.RmsNorm(self.module()._parameters["weight"], self.offset, self.epsilon)

    def run_fused(self, module: Any, /, x: Tensor) -> Tensor | None:
        norm = self.params()
        return float_ops.rms_norm(self.kernel, x, norm) if in_float32(x, norm.weight) else None


def fused_linear(*layers: Any) -> matmul.Linear | None:
    """None unless every layer is quantized."""
    packed = [layer.packed if type(layer) is QuantizedLinear else None for layer in layers]
    return matmul.Linear(*filter(None, packed)) if all(packed) else None


def project(fused: matmul.Linear | None, layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    """The outputs of layers that share an input, concatenated. `fused` is their `fused_linear`."""
    return fused(x) if fused else torch.cat([layer(x) for layer in layers], -1)


def in_float32(*tensors: Tensor) -> bool:
    """The kernels take nothing else, and a user may have cast the model."""
    return {tensor.dtype for tensor in tensors} <= {torch.float32}


def own_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a hook of Octavo's, which does not mind the faster paths."""
    _OWN_HOOKS.append(hook)
    return hook


def has_hooks(module: nn.Module) -> bool:
    return any(
        hook not in _OWN_HOOKS for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )


def cache_of(arguments: dict[str, Any]) -> Any:
    for name in CACHE_ARGUMENTS:
        if name in arguments:
            return arguments[name]
    return None
