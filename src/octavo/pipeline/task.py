"""What the steps of the block loop share while they work on one decoder block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from octavo.families.layer_names import expert_of
from octavo.formats.layout import Layer
from octavo.models.sites import Site
from octavo.models.streaming import Group
from octavo.pipeline.block_cache import BlockResult
from octavo.pipeline.calibration import BlockSamples
from octavo.pipeline.equivalence import EquivalenceCheck
from octavo.pipeline.job import Job, transformed_parameters
from octavo.pipeline.replayed_samples import ReplayedSamples
from octavo.util import devices
from octavo.util.progress import Clock

T = TypeVar("T")


@dataclass
class BlockTask:
    job: Job
    index: int
    samples: BlockSamples | ReplayedSamples | None  # None if the recipe needs no calibration
    equivalence: EquivalenceCheck
    clock: Clock
    scratch: Callable[[str], Path]  # a path for a temporary file, given a name that is unique within the block
    save_group: Callable[[int, BlockResult], None]  # takes the result of each group of streamed experts

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return self.job.layers_of(self.index)

    @cached_property
    def transformed(self) -> dict[str, str]:
        return transformed_parameters(self.job, self.index)

    @cached_property
    def expert_groups(self) -> list[Group]:
        return self.job.expert_groups(self.index)

    @cached_property
    def _group_of(self) -> dict[str | None, Group]:
        return {expert: group for group in self.expert_groups for expert in group.experts}

    def within(self, group: Group | None, named: Mapping[str, T]) -> dict[str, T]:
        """The layers or parameters of one group of streamed experts or, for None, those of the rest of the block."""
        return {name: value for name, value in named.items() if self._group_of.get(expert_of(name)) is group}

    def sites_within(self, group: Group | None) -> list[Site]:
        return [site for site in self.job.sites[self.index] if self._group_of.get(site.expert) is group]

    def run(self, stage: str, work: Callable[[], T], batched: bool = False) -> T:
        """Do `work`, count its time under `stage`, and repeat it with more room if the device runs out of memory.

        `batched` says that it passes the samples through the block, so that smaller batches help.
        """
        with self.clock(stage):
            return devices.retry_on_oom(work, lambda: self.samples is not None and self.samples.make_room(batched))
