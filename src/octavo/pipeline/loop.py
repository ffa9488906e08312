"""The block loop. One decoder block is in memory at a time, and a run that stops continues from the next block."""

from octavo.pipeline import steps
from octavo.pipeline.block_cache import BlockResult
from octavo.pipeline.rounding import round_block
from octavo.pipeline.schedule import Schedule
from octavo.pipeline.task import BlockTask


def quantize_blocks(schedule: Schedule) -> None:
    with schedule:
        for task in schedule.pending_blocks():
            schedule.save(task, quantize_block(task))


def quantize_block(task: BlockTask) -> BlockResult:
    """A large block's experts stay on disk. Each step reads them in turn, and the last saves them group by group."""
    block, original_output = steps.load(task)
    stats = steps.calibrate(task, block)
    steps.smooth(task, block, stats)
    steps.check_output(task, block, original_output)
    return round_block(task, block, stats)
