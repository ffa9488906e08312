"""Choosing the fused forward for each module of a block."""

from torch import nn

from octavo.families.family import Family
from octavo.families.layer_names import ATTENTION
from octavo.models.experts import Experts
from octavo.runtime.fused.attention import FusedAttention
from octavo.runtime.fused.decoder_block import FusedDecoderBlock
from octavo.runtime.fused.delta_net import FusedDeltaNet
from octavo.runtime.fused.encoder_block import FusedEncoderBlock
from octavo.runtime.fused.feed_forward import FusedExperts, FusedMlp, FusedMoe
from octavo.runtime.fused.overrides import Fused, FusedNorm


def fuse(family: Family | None, block: nn.Module) -> nn.Module:
    """Install the fused forwards. A decoder's family must opt in, except for our own `Experts`."""
    # Children come first, because each fused forward records the forwards of its children.
    for name, module in reversed(list(block.named_modules())):
        if forward := _forward_for(name, module, bool(family and family.fused_kernels)):
            module.forward = forward
    return block


def _forward_for(name: str, module: nn.Module, opted_in: bool) -> Fused | None:
    kind = type(module).__name__
    if type(module) is Experts:
        return FusedExperts.build(module)
    if not opted_in:
        return None if name else FusedEncoderBlock.build(module)
    if not name:
        return FusedDecoderBlock.build(module)
    if name == ATTENTION:
        return FusedAttention(module)
    if kind.endswith("RMSNorm"):
        return FusedNorm(module)
    if kind.endswith("MLP"):
        return FusedMlp.build(module)
    if kind.endswith("GatedDeltaNet"):
        return FusedDeltaNet.build(module)
    return FusedMoe.build(module) if hasattr(module, "experts") else None
