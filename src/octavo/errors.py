"""Errors that a user can act on. Each message names the cause and the remedy."""

import errno
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_REMEDIES = {
    errno.ENOSPC: "Free some disk space",
    errno.EDQUOT: "Free some disk space within your quota",
    errno.EROFS: "Choose a place that can be written to",
    errno.EFBIG: "Raise the limit on a file's size, or use another file system",
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`",
    errno.ENOMEM: "Free some memory",
    errno.EIO: "Check the disk, or the connection to it",
}


class OctavoError(Exception):
    """Bad input (`exit_status` 2) or a result that failed a check (`exit_status` 1)."""

    exit_status = 2


class VerdictError(OctavoError):
    """The work ran, and its result is not fit to use."""

    exit_status = 1


class InternalError(OctavoError):
    """A bug in Octavo. Its status is EX_SOFTWARE of sysexits.h, so that no script takes it for a failed check."""

    exit_status = 70


class SourceError(OctavoError):
    """The source model itself is faulty, so partial results are not worth keeping."""


class UnreadableError(OctavoError):
    """The checkpoint may be valid, but is of a kind that Octavo does not read."""


class MisplacedTensorError(OctavoError):
    """A tensor does not fit the config's model. vLLM fails on such a tensor."""


class MissingTensorError(OctavoError):
    """A tensor is absent, and not merely misnamed. vLLM notices that only in a float model."""


class UnknownModelError(OctavoError):
    """The installed transformers does not have the architecture, or it is not one that Octavo takes."""


class UntimeableError(OctavoError):
    """`bench` has no engine for this format or this kind of model."""


def summary(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2])[:300].rstrip(".") or type(error).__name__


def abbreviate(names: list[str], most: int = 3) -> str:
    """The first few names, and a count of the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def require_count(flag: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 2**31:
        raise OctavoError(f"--{flag} is {str(value)[:40]}. Give a whole number, {least} or more.")


def damaged(path: object, reason: str) -> OctavoError:
    return OctavoError(f"{path} is truncated or damaged ({reason}). Download it again.")


def from_os_error(error: OSError) -> OctavoError:
    cause = f"{error.strerror}: {error.filename}" if error.filename else summary(error)
    remedy = _REMEDIES.get(error.errno or 0, "Check the path and its permissions")
    return OctavoError(f"{cause}. {remedy}, then run again.")


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise OctavoError(f"{purpose} needs {error.name}. Run: {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """Uses the running Python, which already has Octavo, so that pip fetches only the extra's packages."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"octavo[{extra}]"])
