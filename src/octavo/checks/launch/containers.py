"""A container as `docker run` or Compose describes it: its image, its mounts and its devices."""

import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from octavo.checks.launch.shell_words import UNKNOWN, Word, assignments
from octavo.util.files import local_path

# Every other option of `docker run` takes a value.
_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|no-healthcheck|oom-kill-disable"
    r"|quiet|replace|sig-proxy)"
)
_OFFICIAL = re.compile(r"(^|/)vllm/vllm-openai(-cpu|-rocm)?(:|@|$)")


@dataclass(frozen=True)
class Container:
    image: str
    entrypoint: list[Word] | None  # None leaves the image's own
    command: list[Word]
    name: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, Path] = field(default_factory=dict)  # by the path in the container
    devices: int | None = None  # None if they are not counted, as with `--gpus all`
    workdir: str = ""

    @property
    def serves_by_default(self) -> bool:
        """Whether the image's entrypoint is known to start the server."""
        return bool(_OFFICIAL.search(self.image))

    @property
    def is_ascend(self) -> bool:
        return "vllm-ascend" in self.image

    @property
    def tag(self) -> str:
        return self.image.partition("@")[0].rpartition("/")[2].partition(":")[2]

    @property
    def release(self) -> str | None:
        """vllm-ascend's release candidates are for the final release of vLLM with that number."""
        number = re.match(r"v?(0\.\d{1,3}\.\d{1,2})(?!\d)", self.tag)
        return number[1] if number and "vllm" in self.image else None

    @property
    def is_stock(self) -> bool:
        """Whether it holds one of vLLM's releases, and neither a nightly build nor a fork."""
        is_release = bool(self.release and not re.search("dev|nightly", self.tag)) or self.tag in ("", "latest")
        return is_release and (self.serves_by_default or self.is_ascend)

    @property
    def gpu(self) -> str | None:
        if not self.is_ascend or re.search(r"-(a5|950)", self.tag):
            return None
        return "310P3" if "310p" in self.tag else "910C" if "-a3" in self.tag else "910B"

    def on_host(self, path: str) -> Path | None:
        inside = PurePosixPath(posixpath.normpath(posixpath.join(self.workdir, path)))
        mount = next((folder for folder in (inside, *inside.parents) if str(folder) in self.mounts), None)
        return self.mounts[str(mount)] / inside.relative_to(mount) if mount else None


def from_docker_run(words: list[Word], variables: dict[str, str]) -> Container:
    """`words` are those after `docker run`."""
    options: list[tuple[str, Word]] = []
    rest = list(words)
    while rest and (rest[0].text.startswith("-") or _holds_options(rest)):
        word = rest.pop(0)
        option, equals, _ = word.text.partition("=")
        takes_next = rest and not equals and word.is_known and not _SWITCHES.fullmatch(option)
        options.append((option, rest.pop(0) if takes_next else word.after("=")))

    def values(*names: str) -> list[Word]:
        return [value for option, value in options if option in names]

    volumes = [short_volume(word.shown, word.text) for word in values("-v", "--volume")]
    for word in values("--mount"):
        parts = dict(part.partition("=")[::2] for part in word.text.split(","))
        target = parts.get("target") or parts.get("dst") or parts.get("destination") or ""
        volumes.append((parts.get("source") or parts.get("src") or "", target))
    passed = values("-e", "--env")
    environment = {word.text: variables.get(word.text, UNKNOWN) for word in passed} | assignments(passed)
    gpus = "".join(word.text for word in values("--gpus")[-1:]).strip("'\"")
    requested = count_ids(gpus.removeprefix("device=")) if "device=" in gpus else count(gpus)
    files = [] if values("--privileged") else [word.text for word in values("--device")]
    entrypoint = values("--entrypoint")
    return Container(
        image=rest[0].text if rest else "",
        entrypoint=[word for word in entrypoint if word.text] if entrypoint else None,
        command=rest[1:],
        name=rest[0].written if rest else "",
        environment=environment,
        mounts=mounts(volumes, Path()),
        devices=requested if gpus else other_devices(files, environment),
        workdir="".join(word.text for word in values("-w", "--workdir")[-1:]),
    )


def _holds_options(words: list[Word]) -> bool:
    """Whether a variable stands for options, because the image is still to come."""
    return words[0].text == UNKNOWN and any(re.match(r"[\w./-]*vllm[\w-]*:[\w.-]+$", word.text) for word in words)


def short_volume(written: str, text: str) -> tuple[str, str]:
    """The source and the target of SOURCE:TARGET[:MODE]."""
    if start := re.match(r"\$\{?(HOME|PWD)\b\}?|\$\(pwd\)", written):
        text = text.replace(UNKNOWN, "~" if start[1] == "HOME" else ".", 1)
    source, _, rest = text.partition(":")
    return source, rest.partition(":")[0]


def mounts(volumes: list[tuple[str, str]], folder: Path) -> dict[str, Path]:
    """A source that is only a name is one of Docker's own volumes."""
    bound = ((source, target) for source, target in volumes if source.startswith(("/", ".", "~")) and target)
    return {
        posixpath.normpath(target): folder / local_path(source) for source, target in bound if UNKNOWN not in source
    }


def other_devices(files: list[str], environment: dict[str, str]) -> int | None:
    """The devices of a container that reserves no GPU."""
    chips = {chip[0] for file in files if (chip := re.match(r"/dev/davinci\d+", file))}
    return len(chips) or count_ids(environment.get("NVIDIA_VISIBLE_DEVICES", ""))


def count(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[1-9][0-9]{0,3}", text) else None


def count_ids(text: str) -> int | None:
    """The number of devices in a list such as 0,1."""
    ids = [part.strip(" '\"") for part in text.split(",")]
    return len(ids) if all(re.fullmatch(r"\d+|(GPU|MIG)-[\w-]+", part) for part in ids) else None
