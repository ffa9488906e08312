"""Taking a model or a tokenizer that is in memory: it is saved to a temporary folder, and is not changed."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel

from octavo.checkpoint import adapter_files
from octavo.checkpoint.composite import compose, locate_parts, locate_tokenizer
from octavo.checkpoint.folder import ADAPTER_WEIGHTS
from octavo.checkpoint.source import Parts, Source, locate
from octavo.errors import OctavoError, summary
from octavo.util.files import PathLike
from octavo.util.progress import log

# Saving holds one shard in the host's memory, even if the model is on a GPU.
SHARD_SIZE = "2GB"
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


@contextmanager
def opened(model: object, base: PathLike | None, tokenizer: object, near: Path | None = None) -> Iterator[Source]:
    """The source for a name or an object. A copy is made in the folder `near`, because /tmp is often small."""
    with tempfile.TemporaryDirectory(prefix=".octavo-", dir=None if is_name(model) else near) as scratch:
        if not (tokenizer is None or is_name(tokenizer) or hasattr(tokenizer, "save_pretrained")):
            raise OctavoError(f"The tokenizer is a {type(tokenizer).__name__}. Give one of transformers', or a folder.")
        if isinstance(model, str | os.PathLike):
            parts = locate_parts(model, base)
        elif base is not None:
            raise OctavoError("`base` is for an adapter on disk, and a model in memory holds its own. Drop it.")
        else:
            parts = _save_model(model, Path(scratch))
        if isinstance(tokenizer, str | os.PathLike):
            parts = replace(parts, tokenizer=locate_tokenizer(tokenizer))
        elif tokenizer is not None:
            tokenizer.save_pretrained(Path(scratch, "TOKENIZER"))  # type: ignore[attr-defined]
            parts = replace(parts, tokenizer=locate_tokenizer(Path(scratch, "TOKENIZER")))
        yield compose(parts)


def is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _save_model(given: Any, scratch: Path) -> Parts:
    given = _unwrapped(given)
    model = given.get_base_model() if hasattr(given, "get_base_model") else given
    if not isinstance(model, PreTrainedModel):
        raise OctavoError(
            f"The model is a {type(given).__name__}. Give a transformers or PEFT model, or save it and give its folder."
        )
    if getattr(model.config, "quantization_config", None) or "save_pretrained" in vars(model):
        raise OctavoError(
            "This model is quantized in memory. Give the folder or Hub id that it was loaded from. For QLoRA, save the "
            "adapter, and give that folder with `base` set to the 16-bit model."
        )
    if any(parameter.is_meta for parameter in model.parameters()) and not hasattr(model, "hf_device_map"):
        raise OctavoError("This model's weights are on the meta device. Give the folder that holds them.")
    name = Path(model.name_or_path or "").name or model.config.model_type
    adapter = _save_adapter(given, scratch / "adapter", name) if getattr(given, "peft_config", None) else None
    log.info("Saving a temporary copy of the model in %s.", scratch)
    # `save_pretrained` changes the configs, and saves only the adapter of a model that has one.
    plain = copy(model)
    vars(plain).update(config=deepcopy(model.config), _hf_peft_config_loaded=False)
    if model.can_generate():
        plain.generation_config = deepcopy(model.generation_config)
    tensors = model.state_dict()
    if adapter:
        tensors = {_WRAPPER.sub("", key): value for key, value in tensors.items() if not _ADAPTER_TENSOR.search(key)}
    try:
        plain.save_pretrained(scratch / "model", state_dict=tensors, max_shard_size=SHARD_SIZE)
    except SafetensorError as error:
        raise OctavoError(f"The model could not be copied to {scratch} ({summary(error)}). Free some space.") from None
    except (ValueError, RuntimeError) as error:
        raise OctavoError(f"transformers cannot save this model ({summary(error)}). Repair that first.") from None
    return Parts(
        replace(locate(scratch / "model"), name=name), adapter, in_memory=True, loaded_from=_loaded_from(model)
    )


def _unwrapped(model: Any) -> Any:
    """Without the wrappers of torch.compile and of data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if isinstance(model, nn.Module) and "_orig_mod" in model._modules else model


def _save_adapter(model: Any, folder: Path, name: str) -> Source:
    import peft  # A model that has an adapter shows that it is installed.

    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise OctavoError(f"The model has {len(active)} active adapters. Choose one with set_adapter().")
    config = deepcopy(model.peft_config[active[0]])
    config.save_pretrained(folder)
    adapter_files.read_settings(replace(locate(folder, needs_config=False), name="This model's adapter"))
    status = peft.get_model_status(model)
    if status.merged_adapters or status.enabled is not True:
        raise OctavoError(
            "The model's adapter is merged or switched off. Give the result of merge_and_unload() or unload()."
        )
    tensors = peft.get_peft_model_state_dict(model, adapter_name=active[0], save_embedding_layers=False)
    save_file({key: value.cpu().contiguous().clone() for key, value in tensors.items()}, folder / ADAPTER_WEIGHTS[0])
    return replace(locate(folder, needs_config=False), name=name)


def _loaded_from(model: PreTrainedModel) -> Source | None:
    """It has the licence, the tokenizer and the other side files, which a model in memory does not hold."""
    name, commit = model.name_or_path or "", getattr(model.config, "_commit_hash", None)
    with suppress(OctavoError):
        return locate(f"{name}@{commit}" if commit and not os.path.lexists(name) else name)
    return None
