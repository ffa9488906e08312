"""Combining the statistics that the ranks took from their own samples, and assigning the layers to ranks."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from octavo.distributed.world import World
from octavo.formats.layout import Layer
from octavo.methods.observers import BlockStats
from octavo.models.sites import Site

# The cost of rounding one weight and moving it about, in multiplications, besides the solver's products.
COST_PER_WEIGHT = 1500


def assign_layers(layers: Mapping[str, Layer], sites: list[Site], world: World) -> dict[str, int]:
    """The rank that rounds each layer. A solve costs N K², and a site's readers share K³ / 3 for factoring."""
    readers = {name: len(site.readers) for site in sites for name in site.readers}

    def cost(name: str) -> float:
        n, k = layers[name].shape
        return n * k * (k + COST_PER_WEIGHT) + k**3 / 3 / readers.get(name, 1)

    return dict(zip(layers, world.assign(list(map(cost, layers))), strict=True))


def reduce_stats(stats: BlockStats, device: torch.device, world: World) -> None:
    """Every rank gets everything but the Hessians. A rank may have had no token for an expert, or no sample at all."""
    sites, cache_peaks = list(stats.sites.values()), stats.cache_peaks
    own_widths = {name: len(peaks) for name, peaks in cache_peaks.items()}
    token_counts, widths = zip(*world.all_gather(([site.tokens for site in sites], own_widths)), strict=True)
    for site, *counts in zip(sites, *token_counts, strict=True):
        site.tokens = sum(counts)
    for name, width in widths[0].items():
        cache_peaks.setdefault(name, torch.zeros(width, device=device))
    world.all_reduce(site.moments.view(-1) for site in sites)
    peaks = [site.peaks for site in sites if site.peaks is not None]
    world.all_reduce([*peaks, *(cache_peaks[name] for name in sorted(cache_peaks))], dist.ReduceOp.MAX)


def reduce_hessians(stats: BlockStats, rank_of: Mapping[str, int], world: World) -> None:
    """Each Hessian goes to the ranks that round one of its readers. The other ranks free theirs."""
    for site, inputs in stats.sites.items():
        if inputs.tokens:
            ranks, width = {rank_of[name] for name in site.readers if name in rank_of}, inputs.moments.shape[1]
            with inputs.in_memory():
                hessian = inputs.moments.new_zeros(width, width) if inputs.hessian is None else inputs.hessian
                world.reduce(hessian, ranks)
                inputs.hessian = hessian if world.rank in ranks else None
