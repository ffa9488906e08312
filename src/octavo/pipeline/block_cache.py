"""Finished blocks in the work folder, not yet in any format. Each rank that worked on a block saves its own part."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from octavo.checkpoint.store import Store, list_file
from octavo.distributed.world import World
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


def save(work: Workspace, index: int, result: BlockResult, team: World) -> None:
    name = f"block-{index}-{team.rank}of{team.size}"
    work.save(work.root / f"{name}.safetensors", partial(save_tensors, result.tensors))
    result.tensors.clear()
    # The report is written last, so that it marks the part as complete.
    work.save_record(work.root / f"{name}.json", result.report)


def save_group(work: Workspace, index: int, number: int, result: BlockResult, team: World) -> None:
    """One group of the block's streamed experts. It counts only once `save` has marked the block as done."""
    path = work.root / f"experts-{index}-{number}-{team.rank}of{team.size}.safetensors"
    work.save(path, partial(save_tensors, result.tensors))
    result.tensors.clear()


def open_block(work: Workspace, index: int) -> Store:
    if not wait_until(lambda: _is_complete(_files(work, index, ".safetensors"))):
        raise OctavoError(f"{work.root} lacks a part of block {index}. Delete that folder, and run again.")
    paths = _files(work, index, ".safetensors") + _group_files(work, index)
    return {stored.name: stored for path in paths for stored in list_file(path)}


def read_weight(block: Store, layer: Layer) -> QuantizedWeight:
    name, input_scale = _name(layer, layer.scheme), read_input_scale(block, layer)
    return QuantizedWeight(block[f"{name} codes"].read(), block[f"{name} scales"].read(), layer.scheme, input_scale)


def read_input_scale(block: Store, layer: Layer) -> Tensor | None:
    return block[f"{_name(layer, layer.scheme)} input"].read() if layer.scheme.static else None


def read_report(work: Workspace, index: int) -> BlockReport | None:
    """None until every rank that worked on the block has saved its part, in this run or an earlier one."""
    paths = _files(work, index, ".json")
    if not _is_complete(paths):
        return None
    report, *others = (BlockReport.model_validate_json(path.read_bytes()) for path in paths)
    for other in others:
        report.damped += other.damped
        report.nearest += other.nearest
    return report


def saved_inputs(work: Workspace, index: int) -> list[Path]:
    """The files that hold the samples as they enter this block, by rank. Empty if they were not kept."""
    previous, ranks = read_report(work, index - 1), len(_files(work, index - 1, ".json"))
    paths = [Workspace(work.out, World(rank, ranks)).activations(index) for rank in range(ranks)]
    return paths if previous and previous.outputs_saved and all(map(Path.exists, paths)) else []


def pending(work: Workspace, count: int, unwritten: Collection[int]) -> list[int]:
    """The blocks that are neither saved nor in a shard. Their incomplete parts are deleted, as ranks may differ now."""
    lost = {index for index in unwritten if not _is_complete(_files(work, index, ".safetensors"))}
    indices = [index for index in range(count) if index in lost or not read_report(work, index)]
    for index in indices:
        drop(work, index)
    work.drop_all_activations(keep=saved_inputs(work, indices[0]) if indices else [])
    return indices


def drop(work: Workspace, index: int, suffix: str = "") -> None:
    """Two ranks may do this at once, if each has just written one of the block's last shards."""
    for path in _files(work, index, suffix) + _group_files(work, index):
        path.unlink(missing_ok=True)


def _name(layer: Layer, scheme: Scheme) -> str:
    # Schemes that differ only in their activations share their codes.
    return f"{layer.key} {scheme.weights}"


def _files(work: Workspace, index: int, suffix: str) -> list[Path]:
    return sorted(work.root.glob(f"block-{index}-*{suffix}"))


def _group_files(work: Workspace, index: int) -> list[Path]:
    return sorted(work.root.glob(f"experts-{index}-*.safetensors"))


def _is_complete(paths: list[Path]) -> bool:
    return bool(paths) and paths[0].stem.endswith(f"of{len(paths)}")
