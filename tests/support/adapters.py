"""Adapters as PEFT saves them, and PEFT's own merge, which is the judge."""

import shutil
from copy import deepcopy

import peft
import tiny
import torch


def attach(model, **settings):
    """Every trainable value is moved, as training would."""
    torch.manual_seed(1)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **deepcopy(settings)}))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    return tuned


def save(base, folder, model=None, **settings):
    """Returns the folders of the adapter and of its merged copy."""
    tuned = attach(model or tiny.pretrained(base, dtype="auto"), **settings)
    tuned.save_pretrained(folder / "adapter")
    shutil.copytree(base, folder / "merged", ignore=shutil.ignore_patterns("model*"))
    tuned.merge_and_unload().save_pretrained(folder / "merged")
    return folder / "adapter", folder / "merged"
