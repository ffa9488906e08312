"""Smoothing: moves the activations' outliers into the weights, and keeps the float output.

Dividing channel j of a layer's input by s[j] and multiplying column j of its weight by s[j] changes nothing in
float. The division is folded into whatever made the input, so it costs nothing at run time.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from octavo.models.families import Site

# Rounding a token costs (its peak)^2 times the weights' energy. With the peak taken as a fourth-power norm, the
# scale that minimises that product is activation^(2/3) / column^(1/3).
STRENGTH = 2 / 3
# No channel moves further than this from the typical one, which keeps float16 activations in range.
LIMIT = 64.0


@contextmanager
def observe(block: nn.Module, sites: Sequence[Site]) -> Iterator[dict[Site, Tensor]]:
    """Sum each input channel's fourth power over the tokens that pass through the block.

    Each token is first brought to unit length, because the engine scales each on its own. Plain channel maxima would
    follow a few tokens with huge activations, whose size those scales already absorb.
    """
    sums: dict[Site, Tensor] = {}

    def add(site: Site, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        x = nn.functional.normalize(args[0].flatten(0, -2), eps=1e-30)
        sums[site] = sums.get(site, 0) + x.square_().square_().sum(0)

    with ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(block.get_submodule(site.readers[0]).register_forward_pre_hook(partial(add, site)))
        yield sums


def fold(block: nn.Module, sums: Mapping[Site, Tensor], dtypes: Mapping[str, torch.dtype]) -> None:
    """Smooth the block in place. `dtypes` says how each parameter will be stored."""
    # All scales come from the original weights: a site's rescaled rows say nothing of how much they matter.
    scales = {site: _scales(block, site, total) for site, total in sums.items()}
    for site, scale in scales.items():
        source = dict(block.get_submodule(site.source).named_parameters(site.source))
        weight = source[f"{site.source}.weight"]
        if weight.ndim == 1:
            # A norm's gain is stored in 16 bits. Rounding it first lets the readers make up for that exactly.
            gain = (weight / scale).to(dtypes[f"{site.source}.weight"]).float()
            usable = gain.isfinite() & (gain != 0)
            scale = torch.where(usable, weight / gain, 1)
            weight.copy_(torch.where(usable, gain, weight))
        else:
            weight.div_(scale[:, None])
        if (bias := source.get(f"{site.source}.bias")) is not None:
            bias.div_(scale)
        for name in site.readers:
            block.get_parameter(f"{name}.weight").mul_(scale[_channels(block, site)])


def _scales(block: nn.Module, site: Site, total: Tensor) -> Tensor:
    weights = [block.get_parameter(f"{name}.weight") for name in site.readers]
    energy = torch.stack([torch.einsum("nk,nk->k", weight, weight) for weight in weights]).sum(0)
    channels = _channels(block, site)
    activation, column = (
        _floored(torch.bincount(channels, values) ** (1 / power)) for values, power in ((total, 4), (energy, 2))
    )
    scale = activation**STRENGTH / column ** (1 - STRENGTH)
    return (scale / scale.median()).clamp(1 / LIMIT, LIMIT)


def _floored(sizes: Tensor) -> Tensor:
    """A channel that the text never woke may wake later, so none counts as far smaller than the rest."""
    return sizes.clamp_min(sizes.median() / 16 + 1e-20)


def _channels(block: nn.Module, site: Site) -> Tensor:
    """For each input channel of the readers, the output channel of the source that feeds it."""
    outputs = torch.arange(len(block.get_parameter(f"{site.source}.weight")))
    if not site.by_head:
        return outputs
    head_dim: int = block.get_submodule(site.source.rpartition(".")[0]).head_dim  # type: ignore[assignment]
    sharing = block.get_parameter(f"{site.readers[0]}.weight").shape[1] // len(outputs)
    return outputs.view(-1, head_dim).repeat_interleave(sharing, 0).flatten()
