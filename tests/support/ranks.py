"""Ranks without torchrun, forked from one process that has the imports, so that a run takes seconds."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from octavo.cli.main import main
from octavo.formats import sharding
from octavo.models import streaming
from octavo.pipeline import block_cache, steps, workspace

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "octavo.cli.main",
        "octavo.pipeline.quantize",
        "octavo.evaluation.evaluate",
        "octavo.card.plots",
        "transformers.models.llama.modeling_llama",
    ]
)


@dataclass
class Ended:
    status: int
    stdout: str
    stderr: str


def run(size, *arguments, command="quantize", before=None, timeout=120):
    """`before` is called in each rank, with its number. Nothing kills the others when one ends."""
    with tempfile.TemporaryDirectory() as scratch:
        words = [str(word) for word in arguments]
        started = [
            _context.Process(target=_rank, args=(at, size, scratch, command, words, before)) for at in range(size)
        ]
        for process in started:
            process.start()
        deadline = time.monotonic() + timeout
        for process in started:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in started]
        for process in started:
            process.kill()
        texts = [[Path(scratch, f"{at}.{stream}").read_text() for stream in (1, 2)] for at in range(size)]
        assert None not in statuses, ("a rank hung", texts)
        return [Ended(status, *text) for status, text in zip(statuses, texts, strict=True)]


def _rank(rank, size, scratch, command, words, before):
    for stream in 1, 2:
        os.dup2(os.open(f"{scratch}/{rank}.{stream}", os.O_WRONLY | os.O_CREAT), stream)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=size)
    sharding.SHARD_BYTES = 40_000
    sys.argv = ["octavo", command, *(word.replace("{rank}", str(rank)) for word in words)]
    workspace.SHARING_SECONDS = 0
    if before:
        before(rank)
    main()


def die(victim, index, rank):
    """Just before it would save this block, and once the block before it is saved."""
    real = block_cache.save

    def save(work, at, *rest):
        if rank == victim and at == index:
            while index and not block_cache.read_report(work, index - 1):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        real(work, at, *rest)

    block_cache.save = save


def die_beside_a_busy_rank(rank):
    def load(*_):
        time.sleep(1000) if rank == 0 else os.kill(os.getpid(), signal.SIGKILL)

    steps._load_finite = load


def stream_experts(rank):
    streaming.GROUP_WEIGHTS = 1


def fill_the_disk(rank):
    def save(*_):
        raise OSError(28, "No space left on device")

    block_cache.save = save if rank else block_cache.save


def die_at_change(count, folder, rank):
    """Just before the process makes, opens to write, renames or removes a file in `folder` for the `count`th time."""
    changes = itertools.count(1)

    def watch(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
            # rmtree names its files from their folder.
            inside = str(args[0]).startswith(str(folder)) or "/" not in str(args[0])
            if inside and next(changes) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
