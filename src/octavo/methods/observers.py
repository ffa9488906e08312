"""The statistics that calibration collects in one pass through a block, for smoothing, GPTQ and static scales."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy
import torch
from torch import Tensor, nn

from octavo.methods.scale_fit import typical
from octavo.models import cache_hooks, streaming
from octavo.models.sites import Site

# An expert that saw fewer tokens than this is rounded to nearest and not smoothed.
MIN_TOKENS = 16
# The first token counts as if it were this much longer. Every token attends to it, so an error there reaches them all.
FIRST_TOKEN_LENGTH = 4.0
# Tokens are buffered until there are this many, or as many as channels, because a small product is bound by memory.
GRAM_ROWS = 2048

# Adds XᵀX to a Hessian, or at least to its upper triangle.
AddGram = Callable[[Tensor, Tensor], None]


@dataclass
class ActivationStats:
    """Statistics of the input that one site's readers share."""

    moments: Tensor  # [2, K]: each channel's squares and fourth powers, summed over tokens
    tokens: int = 0
    peaks: Tensor | None = None  # for each channel, the largest magnitude
    hessian: Tensor | None = None
    buffered: list[Tensor] = field(default_factory=list)  # rows that are not yet in the Hessian
    spilled: Path | None = None  # the file that has the Hessian instead. It is empty if there is none.

    def divide(self, scales: Tensor) -> None:
        """Follow smoothing, which divides each channel by its scale."""
        if self.peaks is not None:
            self.peaks /= scales
        with self.in_memory():
            if self.hessian is not None:
                self.hessian.div_(scales).div_(scales[:, None])

    def spill(self, path: Path) -> None:
        """Move the Hessian to a file, as those of streamed experts would otherwise fill the memory."""
        path.write_bytes(b"" if self.hessian is None else self.hessian.cpu().numpy().data)
        self.hessian, self.spilled = None, path

    def restore(self) -> None:
        if not self.spilled:
            return
        if len(values := torch.from_numpy(numpy.fromfile(self.spilled, numpy.float32))):
            self.hessian = values.view(self.moments.shape[1], -1).to(self.moments.device)
        self.spilled.unlink()
        self.spilled = None

    @contextmanager
    def in_memory(self) -> Iterator[None]:
        path = self.spilled
        self.restore()
        yield
        if path:
            self.spill(path)


@dataclass
class BlockStats:
    sites: dict[Site, ActivationStats] = field(default_factory=dict)
    # For "k" and for "v", the largest magnitude in each channel as it enters the KV cache.
    cache_peaks: dict[str, Tensor] = field(default_factory=dict)

    @property
    def expert_tokens(self) -> list[int]:
        """How many tokens each routed expert saw."""
        return list({site.expert: inputs.tokens for site, inputs in self.sites.items() if site.expert}.values())


@contextmanager
def observe(
    block: nn.Module, sites: Sequence[Site], add_gram: AddGram | None = None, peaks: bool = False
) -> Iterator[dict[Site, ActivationStats]]:
    """Collect each site's statistics from unpadded samples that pass through the block. `add_gram` asks for Hessians.

    Each token is first scaled to unit norm. A few tokens have huge activations and would otherwise decide everything,
    although the engine's per-token scale and the next norm both absorb their size. In that norm, each channel counts
    as much as its weights do, so that a large channel with small weights does not decide it.
    """
    sample_length = 0

    def note_length(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal sample_length
        sample_length = args[0].shape[min(1, args[0].ndim - 2)]

    def flush(stats: ActivationStats) -> None:
        rows, stats.buffered = torch.cat(stats.buffered), []
        if stats.hessian is None:
            stats.hessian = rows.new_zeros(rows.shape[1], rows.shape[1])
        assert add_gram
        add_gram(stats.hessian, rows)

    def add(
        site: Site, importance: Tensor, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> None:
        stats, x = by_site[site], (*args, *kwargs.values())[0]
        x = x.reshape(-1, x.shape[-1])
        if not len(x):
            return
        stats.tokens += len(x)
        if peaks:
            stats.peaks = _running_peaks(stats.peaks, x)
        squares = x.square()
        # The floor is for a token of zeros.
        inverse = (squares @ importance).clamp_min_(1e-30).reciprocal_()
        counts = torch.ones_like(inverse)
        if not site.expert:
            counts[::sample_length].mul_(FIRST_TOKEN_LENGTH**2)
        stats.moments[0] += counts @ squares.mul_(inverse[:, None])
        stats.moments[1] += counts @ squares.square_()
        if add_gram:
            stats.buffered.append(x * (inverse * counts).sqrt_()[:, None])
            if sum(map(len, stats.buffered)) >= min(GRAM_ROWS, x.shape[1]):
                flush(stats)

    by_site: dict[Site, ActivationStats] = {}
    with ExitStack() as hooks:
        hooks.enter_context(block.register_forward_pre_hook(note_length))
        for site in (site for site in sites if site.readers):
            importance = column_sizes(streaming.parameter(block, f"{site.readers[0]}.weight")).square_()
            zeros = importance.new_zeros(3, len(importance))
            by_site[site] = ActivationStats(zeros[:2], peaks=zeros[2] if peaks else None)
            hook = partial(add, site, importance)
            hooks.enter_context(block.get_submodule(site.observed).register_forward_pre_hook(hook, with_kwargs=True))
        yield by_site
    for stats in by_site.values():
        if stats.buffered:
            flush(stats)
        if stats.hessian is not None:
            stats.hessian.triu_().add_(stats.hessian.triu(1).T)


def column_sizes(weight: Tensor) -> Tensor:
    """The norm of each column, relative to the median. A column of zeros gets a small one."""
    energy = torch.stack([rows.square().sum(0) for rows in weight.split(256)]).sum(0)
    return (energy / typical(energy)).sqrt_().clamp_(2.0**-16, 2.0**16)


@contextmanager
def observe_cache(block: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collect `BlockStats.cache_peaks`, which stays empty for a block without a KV cache."""
    peaks: dict[str, Tensor] = {}

    def add(name: str, states: Tensor) -> None:
        peaks[name] = _running_peaks(peaks.get(name), states)

    with cache_hooks.watching(block, add):
        yield peaks


def _running_peaks(earlier: Tensor | None, rows: Tensor) -> Tensor:
    peaks = rows.abs().amax(0)
    return peaks if earlier is None else torch.maximum(earlier, peaks)
