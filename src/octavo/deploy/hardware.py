"""The devices that a model can be planned for, and finding those of this machine."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

from octavo.errors import OctavoError
from octavo.util import cgroups

GIB = 1 << 30

Platform = Literal["cuda", "310p", "910b", "cpu"]


@dataclass(frozen=True)
class Hardware:
    name: str
    platform: Platform
    memory: int  # bytes of one device
    sm: int = 0  # compute capability, times ten
    features: frozenset[str] = frozenset()  # of a CPU
    driver: int | None = None  # the branch of NVIDIA's driver, such as 580
    patched: bool = False  # a 310P whose runtime has the patches for w8a16
    shares_memory: bool = False  # with the host, whose programs need some of it

    @property
    def is_ascend(self) -> bool:
        return self.platform in ("310p", "910b")


# Names, compute capability, and for each size that is sold the GiB that a program gets, roughly. A name without a size
# means the first.
_NVIDIA: dict[str, tuple[int, dict[float, float]]] = {
    "V100": (70, {16: 15.7, 32: 31.7}),
    "T4": (75, {16: 14.5}),
    "A100": (80, {80: 79.1, 40: 39.4}),
    "A800": (80, {80: 79.1, 40: 39.4}),
    "A30": (80, {24: 23.5}),
    "A10": (86, {24: 22.0}),
    "A10G": (86, {24: 22.0}),
    "A40": (86, {48: 44.3}),
    "RTX A5000": (86, {24: 23.5}),
    "RTX A6000": (86, {48: 47.4}),
    "RTX 3060": (86, {12: 11.6, 8: 7.7}),
    "RTX 3070": (86, {8: 7.7}),
    "RTX 3080": (86, {10: 9.6, 12: 11.6}),
    "RTX 3090": (86, {24: 23.5}),
    "L4": (89, {24: 22.0}),
    "L20": (89, {48: 44.4}),
    "L40": (89, {48: 44.4}),
    "L40S": (89, {48: 44.4}),
    "RTX 4060": (89, {8: 7.6}),
    "RTX 4060 Ti": (89, {8: 7.6, 16: 15.6}),
    "RTX 4070": (89, {12: 11.6}),
    "RTX 4070 Ti Super": (89, {16: 15.6}),
    "RTX 4080": (89, {16: 15.6}),
    "RTX 4090": (89, {24: 23.5}),
    "RTX 6000 Ada": (89, {48: 47.4}),
    "H20": (90, {96: 95.0}),
    "H100": (90, {80: 79.1}),
    "H100 NVL": (90, {94: 93.0}),
    "H800": (90, {80: 79.1}),
    "H200": (90, {141: 139.7}),
    "GH200": (90, {96: 94.5, 144: 142.0, 480: 94.5}),  # nvidia-smi names the first by its CPU's 480 GB.
    "B200": (100, {180: 178.3, 192: 178.3}),
    "GB200": (100, {186: 184.0, 192: 184.0}),
    "B300": (103, {288: 267.7}),
    "GB300": (103, {288: 276.6}),
    "RTX 5060 Ti": (120, {16: 15.4, 8: 7.5}),
    "RTX 5070": (120, {12: 11.5}),
    "RTX 5070 Ti": (120, {16: 15.4}),
    "RTX 5080": (120, {16: 15.4}),
    "RTX 5090": (120, {32: 31.3}),
    "RTX PRO 6000": (120, {96: 94.9}),
    "GB10": (121, {128: 119.6}),
}
# One chip. An Atlas 300I Duo card has two, and so has a 910C, whose chips have the 910B's kernels.
_ASCEND: dict[str, tuple[Platform, dict[float, float]]] = {
    "Ascend 310P3": ("310p", {24: 24.0, 48: 44.0}),
    "Ascend 910B": ("910b", {64: 60.9, 32: 29.5}),
    "Ascend 910C": ("910b", {64: 61.2}),
}
_ALIASES = {"310p": "310p3", "300i": "310p3", "300iduo": "310p3", "3090ti": "3090", "4090d": "4090"}
_ALIASES |= {"4080super": "4080", "h200nvl": "h200"} | {f"910b{number}": "910b" for number in range(1, 5)}
_ALIASES |= {"4070super": "4070", "4070ti": "4070", "dgxspark": "gb10", "spark": "gb10", "800a3": "910c", "a3": "910c"}
_NOISE = r"nvidia|geforce|tesla|huawei|ascend|atlas|rtx|gpu|npu|this|sxm\d?|pcie?|hbm\d?e?|generation|blackwell"
_NOISE += r"|server|workstation|edition|patched|[^a-z0-9]"
_SIZE = r"(?<![a-z0-9.])(\d{1,4}(?:\.\d+)?) ?g(?:i?b)?\b"


def find(name: str) -> Hardware:
    """Look a device up by any usual spelling. `sm89:24GB` describes an NVIDIA card that the table lacks."""
    text = name.lower().replace("_", " ")
    size_match = re.search(_SIZE, text)
    size, key = float(size_match[1]) if size_match else None, _key(re.sub(_SIZE, "", text))
    models = {_key(model): model for model in (*_NVIDIA, *_ASCEND)}
    if size != 0:
        if key == "cpu":
            return replace(this_cpu(), memory=int(size * GIB)) if size else this_cpu()
        if size and (described := re.fullmatch(r"sm(\d{2,3})", key)):
            return Hardware(f"SM {int(described[1]) / 10} with {size:g} GB", "cuda", int(size * GIB), int(described[1]))
        if model := models.get(_ALIASES.get(key, key)):
            kind, sizes = _NVIDIA.get(model) or _ASCEND[model]
            size = size or (32 if key == "910b4" else next(iter(sizes)))
            label = f"{model} {size:g}GB" if len(sizes) > 1 or size not in sizes else model
            memory = int(sizes.get(size, size) * GIB)
            if "patched" in text and kind != "310p":
                raise OctavoError(f"--gpu {name[:80]!r}: only a 310P can be declared patched. Drop that word.")
            if isinstance(kind, int):
                return Hardware(label, "cuda", memory, kind, shares_memory=model == "GB10")
            patched = "patched" in text
            return Hardware(f"{label} patched" if patched else label, kind, memory, patched=patched)
    close = [models[match] for match in get_close_matches(key, models, 3)] or list(models.values())
    raise OctavoError(
        f"--gpu {name[:80]!r} is not in Octavo's table. Use {', '.join(close)} or cpu, or describe an NVIDIA card by "
        "its compute capability and memory, as in sm89:24GB."
    )


def driver_branch(version: str | int, device: Hardware) -> int:
    if device.platform != "cuda":
        raise OctavoError(f"--driver is about NVIDIA's driver, which {device.name} does not use. Drop it.")
    if not (branch := re.fullmatch(r"[Rr]?([3-9]\d\d)(\.\d+)*", str(version).strip())):
        raise OctavoError(f"--driver is {str(version)[:40]!r}. Give the version that nvidia-smi shows, such as 580.95.")
    return int(branch[1])


def _key(name: str) -> str:
    return re.sub(_NOISE, "", name.lower())


def this_cpu() -> Hardware:
    return Hardware("this CPU", "cpu", cgroups.memory_limit(), features=frozenset(_cpuinfo("flags")))


def cpu_name() -> str:
    return " ".join(_cpuinfo("model name")) or platform.processor() or platform.machine()


def _cpuinfo(field: str) -> list[str]:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return next((line.partition(":")[2].split() for line in file if line.startswith(field)), [])
    return []


def detect() -> Hardware:
    """This machine's first visible accelerator, or else its CPU."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    query = "--query-gpu=name,compute_cap,memory.total,driver_version"
    listing = _run("nvidia-smi", f"--id={first}", query, "--format=csv,noheader")
    if first and (card := re.match(r"(.+), (\d+)\.(\d), (?:(\d+) MiB|\[N/A\])(?:, (\d+))?", listing)):
        # Programs get about 2% less than nvidia-smi shows. It shows nothing where the memory is the host's.
        memory = int(int(card[4]) * 0.98) << 20 if card[4] else cgroups.memory_limit()
        driver = int(card[5]) if card[5] else None
        return Hardware(card[1], "cuda", memory, int(card[2] + card[3]), driver=driver, shares_memory=not card[4])
    chip = re.search(r"\b(310P|910B[1-4]?|910C)", _run("npu-smi", "info"))
    return find(chip[1]) if chip else this_cpu()


def _run(program: str, *arguments: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=20, check=True).stdout
    return ""
