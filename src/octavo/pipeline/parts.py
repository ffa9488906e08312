"""What a block came to, in no format yet, as the work folder holds it."""

from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from octavo.formats.base import Layer
from octavo.models.store import Store, list_file
from octavo.pipeline.workspace import Workspace
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

CACHE = "cache scales"


class Report(BaseModel):
    expert_tokens: list[int] = []
    damped: list[str] = []
    nearest: list[str] = []
    losses: tuple[float, float] | None = None


@dataclass
class Part:
    # Float tensors that changed, under their names in the files; codes and scales; and CACHE.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    report: Report = field(default_factory=Report)

    def add(self, layer: Layer, weight: QuantizedWeight) -> None:
        name = _name(layer, weight.scheme)
        self.tensors |= {f"{name} codes": weight.codes, f"{name} scales": weight.scales}
        if weight.input_scale is not None:
            self.tensors[f"{name} input"] = weight.input_scale


def _name(layer: Layer, scheme: Scheme) -> str:
    # Schemes that differ only in their activations share their codes.
    return f"{layer.key} {'fp8' if scheme.name == 'fp8' else 'int8'}"


def open_part(work: Workspace, index: int) -> Store:
    return {stored.name: stored for stored in list_file(work.part(index))}


def weight(part: Store, layer: Layer) -> QuantizedWeight:
    name = _name(layer, layer.scheme)
    input_scale = part[f"{name} input"].read() if layer.scheme.static else None
    return QuantizedWeight(part[f"{name} codes"].read(), part[f"{name} scales"].read(), layer.scheme, input_scale)


def reports(work: Workspace, count: int) -> list[Report]:
    """Those of the blocks that are done, in this run or an earlier one."""
    paths = takewhile(Path.exists, map(work.report, range(count)))
    return [Report.model_validate_json(path.read_bytes()) for path in paths]
