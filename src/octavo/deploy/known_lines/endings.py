"""How a process ends: its signals and exit statuses, and other processes' reports of its end."""

import re

from octavo.deploy.known_lines.known_line import PLAN, KnownLine

# fmt: off
# The signals that end a process, by their numbers on Linux. Each pattern has the words of the shell, the kernel,
# Python's faulthandler and the supervisors. A shell pads its word with spaces before the command.
CRASHES = {
    11: KnownLine("segmentation-fault", "error",
                  r"Segmentation fault(?:$|:|  | \(core)|segmentation fault(?:  | \(core)|Segfault encountered"
                  r"|segfault at |SIGSEGV(?: received|[:)]|$| \()",
                  "Native code crashed, often because a library was built for another version of torch or CUDA.",
                  "Install vLLM in a fresh environment. PYTHONFAULTHANDLER=1 shows where it crashes."),
    4: KnownLine("illegal-instruction", "error",
                 r"Illegal instruction(?:$|:|  | \(core)|illegal hardware instruction|trap invalid opcode"
                 r"|SIGILL(?: received|[:)]|$| \()",
                 "vLLM or torch was built for instructions that this CPU lacks, such as AVX-512.",
                 "Use a build for this CPU, or build vLLM on this machine."),
    7: KnownLine("bus-error", "error",
                 r"Bus error(?:$|:|  | \(core)|bus error(?:  | \(core)|SIGBUS(?: received|[:)]|$| \()",
                 "Shared memory ran out, or a weight file changed while it was mapped.",
                 "In a container, add --ipc=host or a larger --shm-size."),
    9: KnownLine("out-of-memory", "error",
                 r"Killed(?<!\wKilled)(?:$|  |: 9)| killed  |Killed process \d|OOMKilled(?!\W+false)|oom[-_]kill(?!_)"
                 r"|OOM killer\.|Out Of Memory|(?<!-9 \()SIGKILL(?:[:)]| \()",
                 "The process was killed, most often because the host or its container ran out of memory.",
                 "Raise the memory limit, or lower --max-num-seqs or --max-model-len. On a CPU, lower "
                 "--kv-cache-memory-bytes.", PLAN, sglang="Raise the memory limit."),
    6: KnownLine("aborted", "error",
                 r"Aborted(?:$|  | \(core)|abort(?:  | \(core)|terminate called |Fatal Python error: |\(core dumped\)"
                 r"|SIGABRT(?: received|[:)]|$| \()|(?:free|malloc|realloc|munmap_chunk)\(\): [a-z]"
                 r"|double free or corruption|stack smashing detected|Memory access fault by GPU|' panicked at ",
                 "Native code gave up, and the lines around this one usually say why.",
                 "Run again with --enforce-eager and PYTHONFAULTHANDLER=1 to see where."),
}
DEAD_WORKER = KnownLine(
    "dead-worker", "error",
    r"died unexpectedly|core exited unexpectedly|died, exit code|died with exit code|worker died|ActorDiedError"
    r"|scheduler died during init|\) crashed with exit code|Child process unexpectedly failed",
    "One of vLLM's processes ended without an error of its own, as when the system kills it for memory.",
    "Look for an out-of-memory kill in dmesg or the container's status. In a container, also add --ipc=host.")
TIME_LIMIT = KnownLine("time-limit", "error", r"DUE TO TIME LIMIT", "Slurm ended the job.", "Ask for a longer --time.")
FAILED_EXIT = KnownLine(
    "exit-status", "error", r"Failed with result '|CrashLoopBackOff|Back-off restarting failed|ChildFailedError",
    "The process failed, but the cause is not in this log.",
    "Give its whole output, with standard error. On Kubernetes, that is kubectl logs --previous.")
CAUSE_MISSING = KnownLine(
    "cause-missing", "error",
    r"Engine core initialization failed|WorkerProc (?:initialization )?failed|Worker failed with error|EngineDeadError"
    r"|Engine process failed to start|EngineCore (?:failed to start|encountered a fatal)|WorkerProc hit an exception"
    r"|AsyncLLM output_handler failed|got fatal signal from worker|Engine background task failed"
    r"|Received sigquit from a child|SIGQUIT received\. |Initialization failed\. Please see the error"
    r"|scheduler is dead",
    "That only reports the failure of another process, and the cause is not in this log.",
    "Give the whole log, with standard error. If that is all, the system may have killed it for memory.")
EXIT_AFTER_WORK = KnownLine(
    "exit-after-work", "note", DEAD_WORKER.pattern,
    "some releases print it when a script exits, and this script had finished its prompts.")
# fmt: on

# One process's report that another has failed.
ECHO = re.compile(CAUSE_MISSING.pattern)
# These usually follow from another error, or wrap one.
VAGUE = re.compile(r"CancelledError|BrokenPipeError|EOFError|ExceptionGroup|SystemExit|RuntimeError: cancelled")

# How torchrun, Slurm, Docker, Kubernetes, CI, systemd and vLLM report an exit status.
_STATUS = re.compile(
    r"(?:xit ?[Cc]ode|xited with (?:code|status)|xit status|xited \(|code=exited, status|proc\(s\): \{'\w+')"
    r"[\s:=]{0,12}+(-?\d{1,3})\b|code=(?:killed|dumped), status=(\d\d?)/"
)
_STOP_SIGNALS = 2, 15  # Ctrl-C, and a supervisor's request to stop
_STOPPED = re.compile(r"^KeyboardInterrupt|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+ \*\*\*")
_ENDINGS = [*CRASHES.values(), TIME_LIMIT, DEAD_WORKER, FAILED_EXIT]
ANY_ENDING = re.compile("|".join(known.pattern for known in _ENDINGS))


def ending(text: str) -> KnownLine | None:
    """How a process ended, if the text reports that one ended badly."""
    status = _exit_status(text)
    if -status in CRASHES:
        return CRASHES[-status]
    if ANY_ENDING.search(text):
        return next(known for known in _ENDINGS if known.matches(text))
    return FAILED_EXIT if status and -status not in _STOP_SIGNALS else None


def is_stopped(text: str) -> bool:
    """Whether the text reports a process that ended because someone asked it to."""
    return bool(_STOPPED.search(text)) or -_exit_status(text) in _STOP_SIGNALS


def _exit_status(text: str) -> int:
    """As `subprocess` gives it, which is minus the number of a signal. It is 0 if the text has none."""
    if not (reported := _STATUS.search(text)):
        return 0
    status = int(reported[1]) if reported[1] else -int(reported[2])
    # A shell adds 128 to the number of a signal.
    return 128 - status if status > 128 else status
