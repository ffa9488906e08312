"""The checks of a checkpoint that do not depend on the hardware."""

from dataclasses import dataclass, replace

from octavo.checkpoint import quant_config
from octavo.checkpoint.source import Source
from octavo.checkpoint.views import Quantized
from octavo.checks import side_files, tensors
from octavo.deploy import declared_layers, model_info
from octavo.deploy.findings import Finding
from octavo.deploy.model_info import ModelInfo
from octavo.errors import OctavoError, UnreadableError
from octavo.formats import opening
from octavo.models.model import CACHE_SCALES, Model
from octavo.pipeline import gpu_target
from octavo.scheme import Scheme


@dataclass(frozen=True)
class Examined:
    findings: list[Finding]
    info: ModelInfo | None  # None if its config does not give its sizes
    model: Model | None  # None if its tensors could not be matched to its architecture


def examine(source: Source, name: str) -> Examined:
    """`name` is what the commands in the remedies call the checkpoint."""
    _require_readable(source)
    findings = list(side_files.check_manifest(source))
    model, tensor_findings = tensors.examine(source, name)
    info = _model_info(source, name, model)
    findings += tensor_findings
    findings += side_files.examine(source, info.kind if info else "generator")
    if source.manifest:
        findings += side_files.check_hashes(source, source.manifest)
    return Examined(findings, info, model)


def _require_readable(source: Source) -> None:
    try:
        opening.require_8_bits(source)
        declared_layers.schemes(source)
    except UnreadableError:
        raise
    except OctavoError:
        pass  # The check of the tensors reports a faulty config.


def _model_info(source: Source, name: str, model: Model | None) -> ModelInfo | None:
    """What the config says, refined by the tensors."""
    try:
        info = model_info.from_config(source, name)
    except OctavoError:
        return None
    if not model:
        return info
    layers = gpu_target.engine_layers(model, tensors.schemes(model)) + gpu_target.table_layers(info, _tables(model))
    # Under `quant_method: fp8`, vLLM loads KV scales whether the config declares them or not.
    cache_scales = info.cache_scales or (model.format == "fp8" and any(map(CACHE_SCALES.search, model.store)))
    return replace(info, format=model.format or quant_config.FLOAT, layers=layers, cache_scales=cache_scales)


def _tables(model: Model) -> list[Scheme | None]:
    """The schemes of the head and of the embedding."""
    keys = (model.stored_as.get(f"{module}.weight", "") for module in (model.head, model.embedding))
    return [stored.scheme if isinstance(stored := model.store.get(key), Quantized) else None for key in keys]
