"""Smoothing: moves the activations' outliers into the weights, and keeps the float output.

Dividing channel j of a layer's input by s[j] and multiplying column j of its weight by s[j] changes nothing in
float. The division is folded into whatever made the input, so it costs nothing at run time.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from octavo.models.families import Site

# Rounding a token costs (its peak)^2 times the weights' energy. With the peak taken as a fourth-power norm, the
# scale that minimises that product is activation^(2/3) / column^(1/3).
STRENGTH = 2 / 3
# No channel moves further than this from the typical one, which keeps float16 activations in range.
LIMIT = 64.0
# An expert that saw fewer tokens than this is left as it is: they say too little about the rest.
MIN_TOKENS = 16


@dataclass
class Seen:
    """What the readers of one site were given."""

    tokens: int = 0
    powers: Tensor | int = 0  # for each channel, the sum of fourth powers


@contextmanager
def observe(block: nn.Module, sites: Sequence[Site]) -> Iterator[dict[Site, Seen]]:
    """Gather each site's statistics from the tokens that pass through the block.

    Each token is first brought to unit length, because the engine scales each on its own. Plain channel maxima would
    follow a few tokens with huge activations, whose size those scales already absorb.
    """
    seen = {site: Seen() for site in sites}

    def add(total: Seen, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        x = nn.functional.normalize((*args, *kwargs.values())[0].flatten(0, -2), eps=1e-30)
        total.tokens += len(x)
        total.powers = total.powers + x.square_().square_().sum(0)

    with ExitStack() as hooks:
        for site, total in seen.items():
            reader = block.get_submodule((site.gates + site.readers)[0])
            hooks.enter_context(reader.register_forward_pre_hook(partial(add, total), with_kwargs=True))
        yield seen


def fold(block: nn.Module, seen: Mapping[Site, Seen], dtypes: Mapping[str, torch.dtype]) -> None:
    """Smooth the block in place. `dtypes` says how each parameter will be stored."""
    # All scales come from the original weights: a site's rescaled rows say nothing of how much they matter.
    scales = {site: _scales(block, site, total) for site, total in seen.items() if total.tokens >= MIN_TOKENS}
    for site, scale in scales.items():
        source = block.get_submodule(site.source)
        weight = source.get_parameter("weight")[-len(scale) :]
        if weight.ndim == 1:
            # A norm's gain is stored in 16 bits. Rounding it first lets the readers make up for that exactly.
            centre = float(site.zero_centred)
            stored = ((weight + centre) / scale - centre).to(dtypes[f"{site.source}.weight"]).float()
            usable = stored.isfinite() & (stored + centre != 0)
            scale = torch.where(usable, (weight + centre) / (stored + centre), 1)
            weight.copy_(torch.where(usable, stored, weight))
        else:
            weight.div_(scale[:, None])
        if (bias := getattr(source, "bias", None)) is not None:
            bias[-len(scale) :].div_(scale)
        columns = scale[_channels(block, site)]
        for name in site.gates + site.readers:
            block.get_parameter(f"{name}.weight").mul_(columns)


def _scales(block: nn.Module, site: Site, seen: Seen) -> Tensor:
    channels = _channels(block, site)
    energy = torch.zeros(len(channels))
    for name in site.readers:
        for rows in block.get_parameter(f"{name}.weight").split(256):
            energy += rows.square().sum(0)
    activation = _floored(torch.bincount(channels, torch.as_tensor(seen.powers)) ** (1 / 4))
    column = _floored(torch.bincount(channels, energy).sqrt())
    scale = activation**STRENGTH / column ** (1 - STRENGTH)
    return (scale / scale.median()).clamp(1 / LIMIT, LIMIT)


def _floored(sizes: Tensor) -> Tensor:
    """A channel that the text never woke may wake later, so none counts as far smaller than the rest."""
    return sizes.clamp_min(sizes.median() / 16 + 1e-20)


def _channels(block: nn.Module, site: Site) -> Tensor:
    """For each input channel of the readers, which of the site's scales it takes."""
    width = block.get_parameter(f"{site.readers[0]}.weight").shape[1]
    source = block.get_parameter(f"{site.source}.weight")
    if not site.by_head:
        return torch.arange(width)
    if source.ndim == 1:  # one norm for all heads
        return torch.arange(width) % len(source)
    attention: Any = block.get_submodule(site.source.rpartition(".")[0])
    sharing = attention.num_key_value_groups
    return torch.arange(width // sharing).view(-1, attention.head_dim).repeat_interleave(sharing, 0).flatten()
