"""Reading a PEFT adapter: its settings, and what each of its tensors is for."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from octavo.checkpoint.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from octavo.checkpoint.source import Source, download
from octavo.checkpoint.store import Store, Stored, list_file
from octavo.errors import OctavoError
from octavo.util.files import read_json

MERGE_REMEDY = "Merge it with PEFT's merge_and_unload(), save that to a new folder, and give that folder."

# The settings that make a LoRA adapter another method, and that method's name.
_VARIANTS = {
    "alora_invocation_tokens": "Activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "megatron_config": "Megatron's layers",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "BD-LoRA",
    "use_qalora": "QA-LoRA",
    "velora_config": "VeLoRA",
}
# Other initializations, such as PiSSA and LoftQ, also change the base model, and the adapter does not record how.
_PLAIN_INITIALIZATIONS = None, True, False, "gaussian", "eva", "orthogonal"
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<inner>(\.base_layer)*)\.(?P<role>lora_(embedding_)?[AB]|lora_magnitude_vector)"
    r"(\.weight|(?P<bias>\.bias))?"
)
_TOKENS = re.compile(r"(?P<module>.+?)(\.token_adapter)?\.trainable_tokens_delta")
# The modules that PEFT puts between a layer and its own parameters.
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")

Number = Annotated[float, Field(allow_inf_nan=False)]
TokenIds = list[Annotated[int, Field(ge=0, lt=1 << 24)]]


class Settings(BaseModel):
    """The keys of adapter_config.json that decide the merged model."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    lora_alpha: Number = 8
    alpha_pattern: dict[str, Number] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    target_parameters: list[str] | None = None
    trainable_token_indices: TokenIds | dict[str, TokenIds] | None = None

    def scaling(self, target: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alpha = next((alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", target)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def token_ids(self, module: str) -> list[int]:
        if not isinstance(indices := self.trainable_token_indices, dict):
            return indices or []
        return next((ids for name, ids in indices.items() if module.endswith(name)), [])


@dataclass(frozen=True)
class Lora:
    """The low-rank update of one weight."""

    module: str
    depth: int  # PEFT nests the updates of a module's several parameters. The last parameter's is outermost, at 0.
    a: Stored
    b: Stored
    is_embedding: bool
    bias: Stored | None
    magnitude: Stored | None  # DoRA's


@dataclass(frozen=True)
class Adapter:
    name: str
    settings: Settings
    loras: list[Lora]
    saved: Store  # tensors that replace the base's, by the name of their parameter
    tokens: Store  # the rows of trained tokens, by the name of their module

    def mismatch(self, problem: str) -> OctavoError:
        return OctavoError(
            f"The adapter {self.name} does not fit its base model: {problem}. Give --base the model that it was "
            "trained on."
        )


def weights_path(source: Source) -> Path:
    for name in ADAPTER_WEIGHTS:
        if name in source.listed:
            return source.folder / name
    raise OctavoError(f"{source.name} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}. Save the adapter again.")


def read_settings(source: Source) -> Settings:
    """A kind of adapter that Octavo does not merge is refused."""
    download(source, [ADAPTER_CONFIG])
    config = read_json(path := source.folder / ADAPTER_CONFIG)
    if (kind := str(config.get("peft_type") or "LORA")[:40]) != "LORA":
        is_prompt = "num_virtual_tokens" in config or kind == "ADAPTION_PROMPT"
        remedy = "It changes no weight, so quantize its base model alone." if is_prompt else MERGE_REMEDY
        raise OctavoError(f"{source.name} is a {kind} adapter, and Octavo merges only LoRA, rsLoRA and DoRA. {remedy}")
    for key, method in _VARIANTS.items():
        if config.get(key):
            remedy = "PEFT cannot merge it either." if key.startswith(("alora", "arrow")) else MERGE_REMEDY
            raise OctavoError(f"{source.name} uses {method} ({key}), which Octavo does not merge. {remedy}")
    if (start := config.get("init_lora_weights")) not in _PLAIN_INITIALIZATIONS:
        raise OctavoError(
            f"{source.name} was initialized with {str(start)[:40]}, which may have changed its base model too. "
            f"{MERGE_REMEDY}"
        )
    try:
        settings = Settings.model_validate(config)
        for pattern in settings.alpha_pattern or ():
            re.compile(pattern)
    except (ValidationError, re.error) as error:
        key = str(error.errors()[0]["loc"][0]) if isinstance(error, ValidationError) else "alpha_pattern"
        raise OctavoError(f"{key} in {path} is not valid. Repair it, or save the adapter again.") from None
    return settings


def read(source: Source) -> Adapter:
    settings, path = read_settings(source), weights_path(source)
    download(source, [path.name])
    factors: dict[tuple[str, int], Store] = defaultdict(dict)
    saved, tokens = Store(), Store()
    for stored in list_file(path):
        name = stored.name.removeprefix("base_model.model.").removeprefix("_orig_mod.")
        if factor := _FACTOR.fullmatch(name):
            factors[factor["module"], factor["inner"].count(".")]["bias" if factor["bias"] else factor["role"]] = stored
        elif rows := _TOKENS.fullmatch(name):
            tokens[rows["module"]] = stored
        elif ".original_module." not in name:
            saved[_WRAPPERS.sub("", name)] = stored
    if not (factors or saved or tokens):
        raise OctavoError(f"{path} holds no tensors. DeepSpeed and FSDP can save it so. Save the adapter again.")
    loras = [_lora(path, settings, *place, parts) for place, parts in factors.items()]
    return Adapter(source.name, settings, loras, saved, tokens)


def _lora(path: Path, settings: Settings, module: str, depth: int, parts: Store) -> Lora:
    prefix = "lora_embedding_" if "lora_embedding_A" in parts else "lora_"
    a, b, magnitude = parts.get(f"{prefix}A"), parts.get(f"{prefix}B"), parts.get("lora_magnitude_vector")
    if a and len(a.shape) > 2:
        raise OctavoError(f"{path} adapts the convolution {module}, which Octavo does not merge. {MERGE_REMEDY}")
    is_whole = a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0
    if not (a and b and is_whole) or settings.use_dora != bool(magnitude):
        raise OctavoError(f"{path} holds only a part of the update of {module}. Save the adapter again.")
    return Lora(module, depth, a, b, prefix != "lora_", parts.get("bias"), magnitude)
