"""The rotations of QuaRot (Ashkboos et al., 2024, arXiv:2404.00456) that can be folded into the weights.

They have SpinQuant's names (Liu et al., 2024, arXiv:2405.16406): R1 rotates the residual stream, and R2 each head of
values. Both spread a few large channels over all of them, and leave the float output unchanged. The rotated model is a
view of the original: each tensor is rotated as it is read.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from octavo.checkpoint.views import transformed_view
from octavo.errors import abbreviate
from octavo.families.layer_names import draft_head
from octavo.methods.rotation_fit import LowRankRotation
from octavo.models import probe, replay
from octavo.models.calls import agree, cloned, hidden_states
from octavo.models.model import Model, is_tied, untied, unused
from octavo.models.residual import residual_layers
from octavo.models.sites import TOLERANCE, Site, norm_offset
from octavo.models.structure import BlockKind, Structure, for_every_expert, writable
from octavo.util.devices import CPU

Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Rotation:
    """Random signs, then the Kronecker product of two orthogonal matrices with entries of similar magnitude."""

    signs: Tensor
    outer: Tensor
    inner: Tensor
    learned: LowRankRotation | None = None  # follows the rest

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate each run of the rotation's width along the last axis."""
        grid = (x.reshape(-1, len(self.signs)) * self.signs).view(-1, len(self.outer), len(self.inner))
        rows = (self.outer @ (grid @ self.inner)).reshape(-1, len(self.signs))
        return (self.learned(rows) if self.learned else rows).reshape(x.shape)


def rotation(width: int, seed: int, device: torch.device = CPU) -> Rotation:
    """For any width. Hadamard matrices cover its factors of two, and the Hartley transform covers the odd rest."""
    twos = width & -width
    odd, inner = width // twos, min(twos, 128)
    angles = torch.outer(*[torch.arange(odd, dtype=torch.float64)] * 2) * (2 * math.pi / odd)
    outer = torch.kron((angles.cos() + angles.sin()) / math.sqrt(odd), _hadamard(twos // inner))
    signs = torch.randint(2, (width,), generator=torch.Generator().manual_seed(seed % 2**63)) * 2.0 - 1
    return Rotation(signs.to(device), outer.float().to(device), _hadamard(inner).float().to(device))


def _hadamard(size: int) -> Tensor:
    two = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64) / math.sqrt(2)
    return reduce(torch.kron, [two] * (size.bit_length() - 1), torch.ones(1, 1, dtype=torch.float64))


@dataclass
class _Changes:
    """For each parameter, what multiplies it from the right (row by row) and from the left."""

    right: dict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))
    left: dict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))

    def rotate_outputs(self, layer: str, matrix: Rotation, rows: Tensor | slice = slice(None)) -> None:
        for name in f"{layer}.weight", f"{layer}.bias":
            self.left[name].append(partial(_rotated_outputs, matrix, rows))

    def rotate_inputs(self, layers: list[str], matrix: Rotation) -> None:
        for layer in layers:
            self.right[f"{layer}.weight"].append(matrix)

    def fold_gain(self, norm: str, weight: Tensor, offset: float, readers: list[str]) -> None:
        """A norm commutes with a rotation once its gain has moved into its readers."""
        self.left[f"{norm}.weight"] = [partial(torch.full_like, fill_value=1 - offset)]
        for reader in readers:
            self.right[f"{reader}.weight"].append((weight + offset).mul)


def obstacles(model: Model, structure: Structure) -> dict[str, str]:
    """Why `r1` or `r2` cannot be applied to this model, for each that cannot."""
    if structure.obstacle:
        return dict.fromkeys(("r1", "r2"), structure.obstacle)
    reasons = {"r1": _r1_obstacle(model, structure)}
    if not _value_sites(model, structure):
        reasons["r2"] = "it has no attention whose values reach the output layer without a gate or a norm"
    return {name: reason for name, reason in reasons.items() if reason}


def _r1_obstacle(model: Model, structure: Structure) -> str:
    if _last_reader(model) is None:
        return "it has no head to undo the rotation"
    if matrices := [key for key in unused(model) if len(model.store[key].shape) > 1]:
        if any(draft_head(key, model.source.config) for key in matrices):
            return "its draft head (MTP) shares the embedding and the head, but has a final norm of its own"
        return f"Octavo does not know what {abbreviate(matrices, 1)} reads"
    if model.towers and (not _projectors(model) or any("deepstack" in name for name in model.stored_as)):
        return "Octavo does not know how its towers write to the residual stream"
    if not structure.plain:
        return "its blocks take or pass on more than the residual stream"
    if not all(map(_r1_holds, set(structure.kinds.values()))):
        return "its blocks would change, as they do with a LayerNorm or with a norm after the attention or the MLP"
    others = _outside_blocks(model)
    if len(others) > 1 or any(model.skeleton.get_parameter(name).ndim > 1 for name in others):
        return f"Octavo does not know how to rotate {abbreviate(others, 2)}"
    changes, allowed = _Changes(), writable(model)
    for index, kind in structure.kinds.items():
        _add_r1(changes, kind, f"{model.blocks[index]}.", rotation(1, 0), lambda name: torch.ones(1))
    weights = [name for name in (*changes.left, *changes.right) if name.endswith(".weight")]
    if stuck := [name for name in weights if name not in allowed or _is_transposed(model, name)]:
        return f"{abbreviate(stuck, 1)} is shared, or is rearranged when the model is loaded"
    return ""


def _last_reader(model: Model) -> str | None:
    return model.head or ("score" if "score.weight" in model.stored_as else None)


def _projectors(model: Model) -> list[str]:
    names = [f"{tower}.{model.family.projector}" for tower in model.towers] if model.family else []
    return names if all(f"{name}.weight" in model.stored_as for name in names) else []


def _outside_blocks(model: Model) -> list[str]:
    """The parameters between the embedding and the head that are in no block. Most models have only a final norm."""
    known = tuple(f"{name}." for name in (*model.blocks, *model.towers, model.embedding, _last_reader(model)))
    return [name for name, _ in model.skeleton.named_parameters() if not name.startswith(known)]


def _is_transposed(model: Model, weight: str) -> bool:
    return isinstance(model.skeleton.get_submodule(weight.removesuffix(".weight")), Conv1D)


def _add_r1(changes: _Changes, kind: BlockKind, prefix: str, r1: Rotation, read: Callable[[str], Tensor]) -> None:
    """`prefix` is the block's name in the model, and `read` gives a parameter by that name."""

    def names(layers: Iterable[str]) -> list[str]:
        return [prefix + name for name in for_every_expert(kind, layers)]

    sites, writers = residual_layers(kind)
    for site in sites:
        readers = names(site.gates + site.readers)
        if site.source:
            norm = prefix + site.source.name
            changes.fold_gain(norm, read(f"{norm}.weight"), site.source.zero_centred, readers)
        changes.rotate_inputs(readers, r1)
    for writer in names(writers):
        changes.rotate_outputs(writer, r1)


def _add_r2(changes: _Changes, site: Site, prefix: str, seed: int, device: torch.device = CPU) -> None:
    assert site.source
    per_head = rotation(site.source.head_width, seed, device)
    changes.rotate_outputs(prefix + site.source.name, per_head, site.source.channels.unique().to(device))
    changes.rotate_inputs([prefix + name for name in site.gates + site.readers], per_head)


def _r1_holds(kind: BlockKind) -> bool:
    changes, r1 = _Changes(), rotation(kind.call.hidden.shape[-1], 0)
    _add_r1(changes, kind, "", r1, kind.probe.get_parameter)
    # Hidden states with a mean show a norm that subtracts it.
    call = kind.call.with_hidden(kind.call.hidden + 1)
    actual = cloned(call).with_hidden(r1(call.hidden))(_changed_probe(kind, changes))
    return agree(hidden_states(actual), r1(hidden_states(cloned(call)(kind.probe))), TOLERANCE)


def _r2_holds(kind: BlockKind, site: Site) -> bool:
    changes = _Changes()
    _add_r2(changes, site, "", 0)
    actual, expected = (replay.run(cloned(kind.call), block) for block in (_changed_probe(kind, changes), kind.probe))
    return agree(actual, expected, TOLERANCE)


def _changed_probe(kind: BlockKind, changes: _Changes) -> nn.Module:
    block = probe.variant(kind.probe)
    for name, module in block.named_modules():
        for side, by_parameter in ("right", changes.right), ("left", changes.left):
            if weight_changes := by_parameter.get(f"{name}.weight"):
                probe.factor(module, side).copy_(_apply(weight_changes, probe.factor(module, side).clone()))
        if isinstance(bias := getattr(module, "bias", None), Tensor):
            bias.data.copy_(_apply(changes.left.get(f"{name}.bias", []), bias.data.clone()))
    return block


def _value_sites(model: Model, structure: Structure) -> list[tuple[int, Site]]:
    """The sites that R2 can rotate, each with the index of its block."""
    proved = {
        kind: [site for site in kind.sites if site.source and site.source.head_width and _r2_holds(kind, site)]
        for kind in set(structure.kinds.values())
    }
    return [
        (index, site)
        for index, kind in structure.kinds.items()
        for site in proved[kind]
        if site in structure.sites[index] and not _is_transposed(model, f"{model.blocks[index]}.{site.readers[0]}")
    ]


def rotated(model: Model, structure: Structure, r1: Rotation | None, r2: bool, seed: int) -> Model:
    """The same model with these rotations, which must have no obstacle. With R1, a tied head gets its own tensor."""
    changes = _Changes()

    def read(name: str) -> Tensor:
        return model.stored(name).read().float().to(model.device)

    if r1:
        for index, kind in structure.kinds.items():
            _add_r1(changes, kind, f"{model.blocks[index]}.", r1, read)
        head = _last_reader(model) or ""
        for weight in _outside_blocks(model):
            norm = weight.rpartition(".")[0]
            changes.fold_gain(norm, read(weight), norm_offset(model.skeleton.get_submodule(norm)), [head])
        changes.rotate_inputs([model.embedding, head], r1)
        for projector in _projectors(model):
            changes.rotate_outputs(projector, r1)
        model = untied(model) if is_tied(model) else model
    for index, site in _value_sites(model, structure) if r2 else []:
        _add_r2(changes, site, f"{model.blocks[index]}.", seed + 1 + index, model.device)

    store = dict(model.store)
    for name, key in model.stored_as.items():
        if both := changes.right[name] + changes.left[name]:
            store[key] = transformed_view(store[key], partial(_apply, both), not changes.left[name], model.device)
    return replace(model, store=store)


def _apply(changes: list[Change], x: Tensor) -> Tensor:
    return reduce(lambda value, change: change(value), changes, x)


def _rotated_outputs(matrix: Rotation, rows: Tensor | slice, x: Tensor) -> Tensor:
    """Rotate a weight's or a bias's outputs: all of them, or the values' where the layer is fused with others."""
    x[rows] = matrix(x[rows].movedim(0, -1)).movedim(-1, 0)
    return x
