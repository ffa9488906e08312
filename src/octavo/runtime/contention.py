"""Decoding on fewer threads while other processes take some of the cores.

The threads meet hundreds of times for each token. Whenever one of them is preempted, all the others wait for it, so
beside one busy process two threads can be twice as slow as one. The number of threads never changes a result.
"""

import resource
import time
from typing import NamedTuple

from torch import Tensor

from octavo import _native

# Steps are judged in windows of at least this length.
WINDOW_SECONDS = 0.1
# A thread that shares its core is preempted every few milliseconds. The kernel's own threads can preempt as often, but
# they take almost no time, so at least this part of a core must be lost too.
PREEMPTIONS_PER_SECOND, LOST_CORES = 30, 0.2
# A choice stands for this long, and then the other is tried again.
HOLD_SECONDS = 5.0


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    preemptions: int


def usage() -> Usage:
    return Usage(time.perf_counter(), time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw)


class ThreadChooser:
    """A logits processor that changes no logit. It sets the threads of the calling thread, which must restore them."""

    def __init__(self, most: int) -> None:
        self._most = self.threads = most
        self._start: Usage | None = None
        self._steps = 0
        self._before_trial: tuple[int, float] | None = None  # the threads, and the seconds of a step with them
        self._no_fewer_until = self._no_more_until = 0.0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        now, self._steps = usage(), self._steps + 1
        if self._start is None or now.seconds - self._start.seconds >= WINDOW_SECONDS:
            if self._start:
                self._choose(self._start, now)
                _native.set_own_threads(self.threads)
            self._start, self._steps = now, 0
        return scores

    def _choose(self, start: Usage, now: Usage) -> None:
        seconds, before, self._before_trial = now.seconds - start.seconds, self._before_trial, None
        is_preempted = now.preemptions - start.preemptions > PREEMPTIONS_PER_SECOND * seconds
        cores = (now.cpu_seconds - start.cpu_seconds) / seconds
        is_crowded = is_preempted and cores < self.threads - LOST_CORES
        if before and seconds / self._steps > before[1]:
            self.threads, self._no_fewer_until = before[0], now.seconds + HOLD_SECONDS
        elif is_crowded and self.threads > 1 and now.seconds >= self._no_fewer_until:
            self._before_trial, self._no_more_until = (self.threads, seconds / self._steps), now.seconds + HOLD_SECONDS
            self.threads = max(1, min(self.threads - 1, int(cores)))
        elif now.seconds >= self._no_more_until:
            self.threads = self._most
