"""A container's limit on processor time, which neither torch nor OpenMP sees."""

import math
import os
from contextlib import suppress
from pathlib import Path


def quota(root: Path = Path("/")) -> int | None:
    """The tightest limit of this process's control groups and their parents, in cores, rounded up."""
    groups, limits = [Path()], []
    with suppress(OSError, IndexError):
        lines = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
        named = [line.split(":", 2) for line in lines]
        groups += [Path(parts[2].lstrip("/")) for parts in named if {"", "cpu"} & set(parts[1].split(","))]
    mount = root / "sys/fs/cgroup"
    for group in {part for own in groups for part in (own, *own.parents)}:
        old = [mount / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in [mount / group / "cpu.max"], old:
            with suppress(OSError, ValueError):  # No limit is "max", or -1.
                allowed, period = (int(word) for file in files for word in file.read_text().split())
                limits += [math.ceil(allowed / period)] if allowed > 0 and period > 0 else []
    return min(limits, default=None)


def hold_to_quota() -> None:
    """Before torch is imported, keep its threads within the quota, unless the user has chosen a number."""
    limit = quota()
    if limit and limit < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(limit))
