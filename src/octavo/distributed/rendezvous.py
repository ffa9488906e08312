"""Joining the other ranks that torchrun started, and stopping when one of them fails."""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from octavo.distributed.launch import Launch
from octavo.distributed.world import SINGLE_PROCESS, World
from octavo.errors import InternalError, OctavoError, from_os_error, summary
from octavo.util.progress import log

RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
# A killed process closes its sockets, which the next heartbeat notices. A vanished machine only causes a timeout.
HEARTBEAT_SECONDS, HEARTBEAT_TIMEOUT = 1, timedelta(seconds=60)
# The other ranks wait while rank 0 verifies, however long that takes. It is the heartbeat that detects a failure.
COLLECTIVE_TIMEOUT = timedelta(days=7)


@contextmanager
def join_world(launch: Launch | None, device: torch.device) -> Iterator[World]:
    if launch is None or launch.size == 1:
        yield SINGLE_PROCESS
        return
    try:
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=RENDEZVOUS_TIMEOUT)
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        heartbeat_group = dist.new_group(backend="gloo", timeout=HEARTBEAT_TIMEOUT)
        if len(set(World(launch.rank, launch.size, group).all_gather(device.type))) > 1:
            raise OctavoError("Only some ranks have a GPU. Repair the others, or give all --device cpu.")
    except (RuntimeError, ValueError) as error:
        raise OctavoError(
            f"The {launch.size} ranks could not meet ({summary(error)}). Check torchrun's address, and name the "
            "network interface in GLOO_SOCKET_IFNAME."
        ) from None

    heartbeat = _Heartbeat(World(launch.rank, launch.size, heartbeat_group))
    try:
        yield World(launch.rank, launch.size, group, launch.local_world_size)
    except BaseException as error:
        heartbeat.stop(from_os_error(error) if isinstance(error, OSError) else error)
        raise
    heartbeat.stop(None)
    dist.destroy_process_group(heartbeat_group)
    dist.destroy_process_group(group)


class _Heartbeat:
    """A thread on each rank that exchanges its state with all the others.

    When another rank fails, the main thread may be deep in a block, where nothing can interrupt it.
    So this thread ends the process as a kill would. The work folder is designed to survive that.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._state: dict[str, Any] = {}  # empty while this rank is running
        self._stopped = threading.Event()
        self._reporter = threading.Lock()  # Whichever thread takes it reports how this rank ended.
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self, error: BaseException | None) -> None:
        self._reporter.acquire()
        if error is None:
            message = None
        elif isinstance(error, OctavoError):
            message = str(error)
        else:
            message = f"{type(error).__name__}: {summary(error)}"
        self._state = {"error": message, "status": getattr(error, "exit_status", InternalError.exit_status)}
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            failure = self._wait_for_failure()
        except OctavoError as error:
            failure = str(error), error.exit_status
        if failure and self._reporter.acquire(blocking=False):
            _exit(*failure)

    def _wait_for_failure(self) -> tuple[str, int] | None:
        """The first failed rank's message and exit status, or None once every rank has finished."""
        while True:
            states = self._world.all_gather(self._state)
            for rank, state in enumerate(states):
                if state.get("error"):
                    return f"Rank {rank} stopped: {state['error']}", state["status"]
            if all(states):
                return None
            if self._stopped.is_set():
                time.sleep(0.02)
            else:
                self._stopped.wait(HEARTBEAT_SECONDS)


def _exit(message: str, status: int) -> NoReturn:
    log.error("%s", message)
    # torchrun kills all of a machine's ranks when the first one ends, so the others need time to print their messages.
    time.sleep(HEARTBEAT_SECONDS)
    os._exit(status)
