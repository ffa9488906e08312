"""Finished blocks in the work folder, not yet in any format."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from octavo.checkpoint.store import Store, list_file
from octavo.errors import OctavoError
from octavo.formats.layout import Layer
from octavo.formats.safetensors_writer import save_tensors
from octavo.pipeline.workspace import Workspace, wait_until
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

# The name of the tensor that holds the KV cache's scale for keys and its scale for values.
CACHE_SCALES = "cache scales"


class BlockReport(BaseModel):
    expert_tokens: list[int] = []
    damped: list[str] = []  # the layers whose Hessian needed extra damping
    nearest: list[str] = []  # the layers whose Hessian could not be factored
    losses: tuple[float, float] | None = None  # before and after tuning
    outputs_saved: bool = False


@dataclass
class BlockResult:
    # The float tensors that changed, under their names in the files; the codes and scales; and CACHE_SCALES.
    tensors: dict[str, Tensor]
    report: BlockReport

    def add(self, layer: Layer, weight: QuantizedWeight) -> None:
        name = _name(layer, weight.scheme)
        self.tensors |= {f"{name} codes": weight.codes, f"{name} scales": weight.scales}

    def add_input_scale(self, layer: Layer, scale: Tensor) -> None:
        self.tensors[f"{_name(layer, layer.scheme)} input"] = scale


def save(work: Workspace, index: int, result: BlockResult) -> None:
    work.save(_tensors_path(work, index), partial(save_tensors, result.tensors))
    result.tensors.clear()
    # The report is written last, so that it marks the block as complete.
    work.save_record(_report_path(work, index), result.report)


def save_group(work: Workspace, index: int, number: int, result: BlockResult) -> None:
    """One group of the block's streamed experts. It counts only once `save` has marked the block as done."""
    work.save(work.root / f"experts-{index}-{number}.safetensors", partial(save_tensors, result.tensors))
    result.tensors.clear()


def open_block(work: Workspace, index: int) -> Store:
    if not wait_until(_tensors_path(work, index).exists):
        raise OctavoError(f"{work.root} lacks block {index}. Delete that folder, and run again.")
    return {stored.name: stored for path in _tensor_files(work, index) for stored in list_file(path)}


def read_weight(block: Store, layer: Layer) -> QuantizedWeight:
    name, input_scale = _name(layer, layer.scheme), read_input_scale(block, layer)
    return QuantizedWeight(block[f"{name} codes"].read(), block[f"{name} scales"].read(), layer.scheme, input_scale)


def read_input_scale(block: Store, layer: Layer) -> Tensor | None:
    return block[f"{_name(layer, layer.scheme)} input"].read() if layer.scheme.static else None


def read_report(work: Workspace, index: int) -> BlockReport | None:
    """None until the block has been saved, in this run or an earlier one."""
    path = _report_path(work, index)
    return BlockReport.model_validate_json(path.read_bytes()) if path.exists() else None


def saved_inputs(work: Workspace, index: int) -> Path | None:
    """The file that holds the samples as they enter this block, if they were kept."""
    previous, path = read_report(work, index - 1), work.activations(index)
    return path if previous and previous.outputs_saved and path.exists() else None


def pending(work: Workspace, count: int, unwritten: Collection[int]) -> list[int]:
    """The blocks that are neither saved nor in a shard. What there is of them is deleted."""
    lost = {index for index in unwritten if not _tensors_path(work, index).exists()}
    indices = [index for index in range(count) if index in lost or not read_report(work, index)]
    for index in indices:
        _report_path(work, index).unlink(missing_ok=True)
        drop_tensors(work, index)
    work.drop_all_activations(keep=filter(None, (saved_inputs(work, index) for index in indices[:1])))
    return indices


def drop_tensors(work: Workspace, index: int) -> None:
    """Two ranks may do this at once, if each has just written one of the block's last shards."""
    for path in _tensor_files(work, index):
        path.unlink(missing_ok=True)


def _name(layer: Layer, scheme: Scheme) -> str:
    # Schemes that differ only in their activations share their codes.
    return f"{layer.key} {scheme.weights}"


def _report_path(work: Workspace, index: int) -> Path:
    return work.root / f"block-{index}.json"


def _tensors_path(work: Workspace, index: int) -> Path:
    return work.root / f"block-{index}.safetensors"


def _tensor_files(work: Workspace, index: int) -> list[Path]:
    return [_tensors_path(work, index), *sorted(work.root.glob(f"experts-{index}-*.safetensors"))]
