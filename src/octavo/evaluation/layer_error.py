"""The relative error of each block and layer of a checkpoint, when every block is given the original's input to it.

Smoothing and rotations change the basis that a checkpoint computes in, and no file records how. So the rotation of the
residual stream (R1) is recovered from the two embeddings, and the outputs of layers that smoothing or R2 changes are
fitted to the original's by least squares.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from octavo.data.tokens import Samples
from octavo.evaluation import batching
from octavo.evaluation.scoring import structure_of
from octavo.models.calls import BlockCall, cloned, hidden_states
from octavo.models.experts import Experts
from octavo.models.model import Model, linear_shape
from octavo.models.walker import Visit, Walker, load_block, token_mask
from octavo.results import Block

# Embeddings whose relative difference is below this differ only by rounding.
TOLERANCE = 0.1
# The rotation is fitted to this many rows of the embedding for each of its columns.
ROWS_PER_COLUMN = 4


def comparing(original: Model, checkpoints: list[Model], samples: list[list[int]], errors: list[list[Block]]) -> Visit:
    """A visitor of the original's blocks. It appends their errors to `errors`, which has a list for each checkpoint."""
    mask = token_mask(samples, original.device)
    rotations = [_residual_rotation(original, checkpoint) for checkpoint in checkpoints]

    sites = structure_of(original).sites

    def visit(index: int, call: BlockCall) -> Any:
        name, block = original.blocks[index], load_block(original, index)
        expected: dict[str, Tensor] = {}
        _hook(block, _layers(block), lambda layer, values: expected.setdefault(layer, _rows(values, mask).clone()))
        # The checkpoints' blocks get copies of the arguments, because a block may write into them for later blocks.
        untouched, output = cloned(call), call(block)
        # For each layer whose output may be smoothed or rotated, how many channels may be mixed: one, or a head's.
        fit_widths = {site.source.name: site.source.head_width or 1 for site in sites.get(index, []) if site.source}
        del block  # Only one block is in memory at a time.

        def block_error(checkpoint: Model, rotation: Tensor | None) -> Block:
            layer_errors: dict[str, float | None] = {}

            def compare(layer: str, actual: Tensor) -> None:
                prefix = f"{checkpoint.blocks[index]}.{layer}."
                if any(f"{quantized}.".startswith(prefix) for quantized in checkpoint.substitutes):
                    layer_errors[layer] = _error(_rows(actual, mask), expected[layer], rotation, fit_widths.get(layer))

            quantized_block = load_block(checkpoint, index)
            _hook(quantized_block, expected, compare)
            own_call = cloned(untouched)
            rotation = None if name in original.vision_blocks else rotation
            rotated_call = own_call if rotation is None else own_call.with_hidden(own_call.hidden @ rotation)
            hidden = hidden_states(rotated_call(quantized_block))
            error = _error(_rows(hidden, mask), _rows(hidden_states(output), mask), rotation)
            return Block(name=name, error=error, layers=layer_errors)

        for checkpoint, rotation, block_errors in zip(checkpoints, rotations, errors, strict=True):
            block_errors.append(block_error(checkpoint, rotation))
        return output

    return visit


def worst_block(original: Model, checkpoint: Model, samples: Samples) -> Block:
    blocks: list[Block] = []
    with_images = [number for number in range(len(samples.tokens)) if samples.has_images(number)]
    batch = samples.subset(with_images[:1]) if with_images else batching.first(samples, original.device)
    Walker(original).walk(batch.tokens, comparing(original, [checkpoint], batch.tokens, [blocks]), batch.extra_inputs())
    return max(blocks, key=lambda block: math.inf if block.error is None else block.error)


def _residual_rotation(original: Model, checkpoint: Model) -> Tensor | None:
    """The rotation from the original's residual stream to the checkpoint's, if any, by orthogonal Procrustes."""
    tables = [model.stored(f"{model.embedding}.weight") for model in (original, checkpoint)]
    count, width = min(table.shape for table in tables)
    rows = list(range(0, count, max(1, count // (ROWS_PER_COLUMN * width))))
    before, after = (table.take(rows).float().to(original.device) for table in tables)
    if not (after - before).norm() > TOLERANCE * before.norm() or not after.isfinite().all():
        return None
    # CUDA's default driver is approximate.
    U, _, Vh = torch.linalg.svd(before.T @ after, driver="gesvd" if before.is_cuda else None)
    rotation = U @ Vh
    return rotation if (before @ rotation - after).norm() < TOLERANCE * before.norm() else None


def _layers(block: nn.Module) -> list[str]:
    """Its linear layers. Routed experts count as one, because the two models may send a token to different experts."""
    experts = [name for name, module in block.named_modules() if isinstance(module, Experts)]
    prefixes = tuple(f"{name}." for name in experts)
    return experts + [
        name for name, module in block.named_modules() if linear_shape(module) and not name.startswith(prefixes)
    ]


def _hook(block: nn.Module, layers: Collection[str], on_output: Callable[[str, Tensor], object]) -> None:
    def hook(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        on_output(name, output)

    for name, module in block.named_modules():
        if name in layers:
            module.register_forward_hook(partial(hook, name))


def _rows(values: Tensor, mask: Tensor) -> Tensor:
    """[tokens, channels], without the padding."""
    rows = values.reshape(-1, values.shape[-1])
    return rows[mask.flatten()] if len(rows) == mask.numel() else rows


def _error(actual: Tensor, expected: Tensor, rotation: Tensor | None, fit_width: int | None = None) -> float | None:
    """The mean of each token's relative error. In one norm over all tokens, massive activations would hide the rest."""
    if actual.shape != expected.shape or not actual.isfinite().all():
        return None
    norms = expected.norm(dim=1, keepdim=True).clamp_min(1e-30)
    actual, expected = actual / norms, expected / norms
    errors = [float((actual - expected).norm(dim=1).mean())]
    # A layer of the residual stream's width is rotated only if it writes to the stream, so both cases are tried.
    if rotation is not None and actual.shape[1] == len(rotation):
        errors.append(float((actual @ rotation.T - expected).norm(dim=1).mean()))
    # Too few tokens to fit a head's rotation can still fit the scales of smoothing.
    width = fit_width if fit_width and len(actual) > fit_width and actual.shape[1] % fit_width == 0 else 1
    if fit_width and len(actual) > width:
        # The divisor corrects for the degrees of freedom that the fit uses.
        errors.append(float(_residuals(actual, expected, width).mean()) / math.sqrt(1 - width / len(actual)))
    return min(errors) if math.isfinite(min(errors)) else None


def _residuals(actual: Tensor, expected: Tensor, width: int) -> Tensor:
    """Each token's error after every group of `width` channels is fitted by least squares."""
    if width == 1:  # This is much faster than solving thousands of 1 x 1 systems.
        gains = (actual * expected).sum(0) / actual.square().sum(0).clamp_min(1e-30)
        return torch.addcmul(expected, actual, -gains).norm(dim=1)
    A, B = (values.unflatten(1, (-1, width)).transpose(0, 1).double() for values in (actual, expected))
    return (A @ (torch.linalg.pinv(A.mT @ A, hermitian=True) @ (A.mT @ B)) - B).norm(dim=(0, 2))
