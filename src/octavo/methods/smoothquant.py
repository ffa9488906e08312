"""Smoothing, after SmoothQuant (Xiao et al., 2022, arXiv:2211.10438): activation outliers move into the weights.

Dividing channel j of a layer's input by s[j] and multiplying column j of its weight by s[j] leaves the float output
unchanged. The division is folded into the module that produces the input, so it costs nothing at run time.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from octavo.families.layer_names import expert_of
from octavo.methods import scale_fit
from octavo.methods.observers import MIN_TOKENS, BlockStats
from octavo.methods.scale_fit import Noise
from octavo.models import streaming
from octavo.models.sites import Site, Source
from octavo.scheme import Scheme


def noise_of(scheme: Scheme, error_feedback: bool) -> Noise:
    """A weight's error is the same for every token, and proved twice as costly. GPTQ's error feedback halves it."""
    # An error budget may move layers to W8A16, and FP8's error does not depend on the scales. Both are fitted as int8.
    return Noise(activations=0 if scheme.weight_only else 1, weights=1 if error_feedback else 2)


def choose_scales(block: nn.Module, stats: BlockStats, noise: Noise, powers_of_two: bool = False) -> dict[str, Tensor]:
    """By source, a scale for each of its outputs. Powers of two change a 16-bit layer without rounding it again."""
    by_source: dict[str, list[Site]] = defaultdict(list)
    for site, inputs in stats.sites.items():
        if site.source and inputs.tokens >= MIN_TOKENS:
            by_source[site.source.name].append(site)
    # All scales are computed before any is applied, because rescaled rows no longer show how much they matter.
    scales = {name: _scales(block, name, sites, stats, noise) for name, sites in by_source.items()}
    return {name: scale.log2().round().exp2() for name, scale in scales.items()} if powers_of_two else scales


def fold(
    block: nn.Module,
    sites: Sequence[Site],
    stats: BlockStats,
    scales: Mapping[str, Tensor],
    dtypes: Mapping[str, torch.dtype],
) -> None:
    """Smooth the block and its statistics in place. `dtypes` says how each parameter that changes will be stored."""
    applied: dict[str, Tensor] = {}
    for site in sites:
        if not (source := site.source) or source.name not in scales:
            continue
        if source.name not in applied:
            scale = applied[source.name] = _divide_outputs(block, source, scales[source.name], dtypes)
            for name in source.cached.keys() & stats.cache_peaks.keys():
                # The index -1, of a channel that the source does not reach, picks the added 1.
                stats.cache_peaks[name] /= nn.functional.pad(scale, (0, 1), value=1)[
                    _beside(source.cached[name], scale)
                ]
        column_scales = applied[source.name][_beside(source.channels, applied[source.name])] ** source.degree
        for name in site.gates + site.readers:
            streaming.update_parameter(block, f"{name}.weight", partial(Tensor.mul_, other=column_scales))
        if site in stats.sites:
            stats.sites[site].divide(column_scales)


def _divide_outputs(block: nn.Module, source: Source, scale: Tensor, dtypes: Mapping[str, torch.dtype]) -> Tensor:
    """Returns what they were really divided by."""
    name = f"{source.name}.weight"
    # An expert has only linear layers, and may be on disk.
    if not expert_of(name) and (weight := block.get_parameter(name)).ndim == 1:
        # A norm's gain is stored in 16 bits. Rounding it first lets the readers make up for that exactly.
        offset = float(source.zero_centred)
        stored = ((weight + offset) / scale - offset).to(dtypes[name]).float()
        usable = stored.isfinite() & (stored + offset != 0)
        scale = torch.where(usable, (weight + offset) / (stored + offset), 1)
        weight.copy_(torch.where(usable, stored, weight))
    else:
        streaming.update_parameter(block, name, partial(Tensor.div_, other=scale[:, None]))
    if f"{source.name}.bias" in dtypes:
        streaming.update_parameter(block, f"{source.name}.bias", partial(Tensor.div_, other=scale))
    return scale


def _scales(block: nn.Module, source: str, sites: list[Site], stats: BlockStats, noise: Noise) -> Tensor:
    """Outputs that no site reads, such as the queries of a fused layer, get a scale of 1."""
    weight = streaming.parameter(block, f"{source}.weight")
    totals = weight.new_zeros(4, len(weight))
    for site in sites:
        assert site.source
        degree, inputs = site.source.degree, stats.sites[site].moments / stats.sites[site].tokens
        readers = (streaming.parameter(block, f"{name}.weight") for name in site.readers)
        moments = torch.cat([inputs, scale_fit.weight_moments(readers, inputs[1])])
        # Each row holds the input channels that come from one output. A GPU would sum them by index in any order.
        outputs = _beside(site.source.channels.unique(), weight)
        members = _beside(site.source.channels.argsort(stable=True), weight).view(len(outputs), -1)
        totals[:, outputs] += moments[:, members].sum(2)
    scale = scale_fit.fit(totals[:2, outputs], totals[2:, outputs], noise) ** (1 / degree)
    return torch.ones_like(totals[0]).index_copy_(0, outputs, scale)


def _beside(indices: Tensor, other: Tensor) -> Tensor:
    return indices.to(other.device, non_blocking=True)
