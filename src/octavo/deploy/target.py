"""Where a model is to run: the hardware, how the model is split over it, and the engine's release."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from octavo.deploy import hardware
from octavo.deploy.hardware import Hardware
from octavo.errors import OctavoError
from octavo.registry import ENGINE_TITLES

# The releases whose source the rules were read from, and the CPU build that they and the plugin were run on.
OLDEST, NEWEST, TESTED = "0.12.0", "0.35.0", "0.32.0"
SGLANG = "1.0.1"  # the release whose source SGLang's rules were read from
PLUGIN_OLDEST = "0.31.0"  # the first release with all the hooks that the plugin uses
PLUGIN_SWITCH = "OCTAVO_VLLM_PLUGIN"
MAX_TP = 64


@dataclass(frozen=True)
class Installation:
    """The `vllm` on the PATH."""

    program: str
    version: str
    has_plugin: bool


@dataclass(frozen=True)
class Target:
    hardware: Hardware
    tp: int
    version: Version  # of the engine
    plugin: bool = False  # Octavo's kernels will be in use
    engine: str = "vllm"
    pp: int = 1  # stages of pipeline parallelism
    dp: int = 1  # replicas of data parallelism
    expert_parallel: bool = False  # each routed expert stays whole on one device

    @property
    def devices(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def title(self) -> str:
        return ENGINE_TITLES[self.engine]

    @property
    def expert_split(self) -> int:
        """The parts that one routed expert is cut into. vLLM cuts it across the replicas too."""
        return 1 if self.expert_parallel else self.tp * (self.dp if self.engine == "vllm" else 1)

    def since(self, version: str) -> bool:
        return self.version >= Version(version)

    def __str__(self) -> str:
        devices = f"{self.devices} x " if self.devices > 1 and self.hardware.platform != "cpu" else ""
        return f"{devices}{self.hardware.name} with {self.title} {self.version}"


def resolve(
    gpu: str | Hardware,
    tp: int = 1,
    vllm: str | None = None,
    installation: Installation | None = None,
    *,
    engine: str | None = None,
    driver: str | int | None = None,
) -> Target:
    """The default release is the newest known. On this CPU it is the installed one, or else the tested one."""
    device = gpu if isinstance(gpu, Hardware) else hardware.find(str(gpu))
    if driver is not None:
        device = replace(device, driver=hardware.driver_branch(driver, device))
    if not isinstance(tp, int) or not 1 <= tp <= MAX_TP:
        raise OctavoError(f"--tp is {tp!r}. Give the number of devices, from 1 to {MAX_TP}.")
    if engine not in (None, *ENGINE_TITLES):
        raise OctavoError(f"--engine is {str(engine)[:40]!r}. Use {' or '.join(ENGINE_TITLES)}.")
    if engine == "sglang":
        if vllm:
            raise OctavoError(f"--vllm does not go with --engine sglang, whose rules are for {SGLANG}. Drop one.")
        if device.platform != "cuda":
            raise OctavoError("Octavo has rules for SGLang only on NVIDIA cards. Drop --engine, or name such a card.")
        return Target(device, tp, Version(SGLANG), engine=engine)
    if device.platform != "cpu":
        return Target(device, tp, parse_version(vllm or NEWEST))
    installation = installation or installed(ask=False)
    version = parse_version(vllm or (installation.version if installation else TESTED))
    usable = plugin_is_on() and plugin_fits(version) and (installation is None or installation.has_plugin)
    return Target(device, tp, version, usable)


def parse_version(text: str) -> Version:
    try:
        # A local part, such as +cpu, says nothing of the code. 0.20 is 0.20.0.
        version = Version(NEWEST if text == "latest" else str(text).partition("+")[0])
    except InvalidVersion:
        raise OctavoError(f"--vllm is {str(text)[:40]!r}. Give a release's number, such as {NEWEST}.") from None
    return Version(f"{version}.0") if re.fullmatch(r"\d+\.\d+", str(version)) else version


def plugin_is_on() -> bool:
    allowed = os.environ.get("VLLM_PLUGINS", "octavo").split(",")
    return "octavo" in allowed and os.environ.get(PLUGIN_SWITCH, "").strip().lower() not in ("0", "off", "no", "false")


def plugin_fits(version: Version) -> bool:
    """In a later release, the plugin itself compares the hooks as vLLM starts."""
    return version.release >= Version(PLUGIN_OLDEST).release


def this_machine(vllm: Installation, tp: int) -> Target:
    return resolve(hardware.this_cpu() if "cpu" in vllm.version else hardware.detect(), tp, vllm.version, vllm)


def require_vllm() -> Installation:
    if vllm := installed():
        return vllm
    raise OctavoError(
        "There is no `vllm` on the PATH. For an NVIDIA GPU, run `pip install vllm`, best in an environment of its "
        f"own, and put that one's bin folder on the PATH. For a CPU (release {TESTED}) or another device, see "
        "https://docs.vllm.ai/en/latest/getting_started/installation."
    )


def installed(ask: bool = True) -> Installation | None:
    """Reads the version from the environment's metadata. Failing that, `ask` runs `vllm --version`, which is slow."""
    program = shutil.which("vllm")
    if not program:
        return None
    prefix = Path(program).resolve().parent.parent
    names = [path.name.removesuffix(".dist-info") for path in sorted(prefix.glob("lib/python*/*-packages/*.dist-info"))]
    version = next((name.removeprefix("vllm-") for name in names if name.startswith("vllm-")), None)
    if version:
        return Installation(program, version, any(name.startswith("octavo-") for name in names))
    if not ask:
        return None
    result = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    printed = re.findall(r"(?m)^(?:vllm )?(\d+\.\d+\S*)\s*$", result.stdout)
    if not printed:
        raise OctavoError(f"`{program} --version` gives no version. Run it to see why, and repair that installation.")
    # Behind a wrapper, whether Octavo is installed there cannot be seen, so nothing is refused for the lack of it.
    return Installation(program, printed[-1], True)
