"""Advice for the folders that a training run leaves, where they are not a model themselves."""

import re
from pathlib import Path, PurePath

from octavo.checkpoint.folder import ADAPTER_CONFIG, read_json_or_empty
from octavo.errors import abbreviate


def choice_of_checkpoint(folder: Path, label: str) -> str | None:
    """A message that names the models or adapters in the folder's subfolders, if there are any."""
    configs = (path for name in ("config.json", ADAPTER_CONFIG) for path in folder.glob(f"[!.]*/{name}"))
    names = sorted({path.parent.name for path in configs}, key=lambda name: (_step(name), name), reverse=True)
    if not names:
        return None
    chosen, reason = names[0], ", which is the latest" if len(names) > 1 and _step(names[0]) >= 0 else ""
    best = read_json_or_empty(folder / chosen / "trainer_state.json").get("best_model_checkpoint")
    if isinstance(best, str) and PurePath(best).name in names:
        chosen, reason = PurePath(best).name, ", which the trainer recorded as the best"
    return f"{label} is not a model, but holds {abbreviate(names, 8)}. Give one, such as {Path(label, chosen)}{reason}."


def _step(name: str) -> int:
    number = re.search(r"(checkpoint|step|epoch)[-_=]?(\d{1,18})$", name)
    return int(number[2]) if number else -1


def consolidation(folder: Path) -> str | None:
    """How to get whole weights from a checkpoint that each rank saved its share of."""
    if (folder / "zero_to_fp32.py").exists():
        return "DeepSpeed saved them in parts. Join them with the zero_to_fp32.py that it put there"
    if any(folder.glob("pytorch_model_fsdp*")):
        return "FSDP saved them in its own form. Join them with `accelerate merge-weights`"
    return None
