"""Running a model with one block in memory.

The model's own `forward` does everything around the blocks (embedding, masks, positions, the last norm, logit
scaling), and each call of a block goes to a visitor function. So no architecture is reimplemented or traced.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from octavo.checkpoint.store import Stored
from octavo.errors import OctavoError
from octavo.models.calls import BlockCall
from octavo.models.float32 import accelerate, linear
from octavo.models.materialize import embed, materialize
from octavo.models.model import Model, linear_shape
from octavo.models.streaming import materialize_block
from octavo.util import devices

HEAD_SLICE_ELEMENTS = 1 << 23
# A larger table, such as one of per-layer embeddings, is read a few rows at a time, as the token embedding is.
MAX_TABLE_ELEMENTS = 1 << 26

Batch = list[list[int]]  # token ids, not padded
Extras = Mapping[str, Tensor]  # the model's other arguments for a batch


# Takes a block's index and its arguments, and returns the block's output.
Visit = Callable[[int, BlockCall], Any]


class _Stop(Exception):
    pass


class Walker:
    """Holds what lies outside the blocks, except the embedding and the head, which are read as they are needed."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # A head that is more than a matmul needs its own `forward`, and so its whole weight.
        self._head_is_linear = (
            model.head is not None and linear_shape(model.skeleton.get_submodule(model.head)) is not None
        )
        embeddings = [*model.embeddings, *_large_tables(model)]
        tables = [*embeddings, model.head] if self._head_is_linear else embeddings
        self._shell = materialize(model, "", {*model.blocks, *model.towers, *(f"{name}.weight" for name in tables)})
        empty = partial(torch.empty, dtype=model.compute_dtype, device=model.device)
        for name in embeddings:
            embedding, read = self._shell.get_submodule(name), partial(_take_rows, model.stored(f"{name}.weight"))
            embedding.forward = partial(embed, embedding, read, dtype=model.compute_dtype)
            # Some models move the token ids to the device of the embedding's weight.
            embedding.weight = nn.Parameter(empty(0, 0), False)
        # transformers takes a model's device from its first parameter, which may be in a tower that is left empty.
        path = model.blocks[-1].split(".")
        for depth in range(len(path)):
            outer = self._shell.get_submodule(".".join(path[:depth]))
            outer.register_parameter("_device_marker", nn.Parameter(empty(0), False))
        self._has_towers = False
        if model.includes_vision:
            self._load_towers()
        self._blocks = [self._shell.get_submodule(name) for name in model.blocks]
        self._cached_slices: dict[int, Tensor] = {}
        self._last: tuple[Batch, Extras | None]  # the latest batch
        self._last_outputs: dict[range, Any] = {}  # for each stack, its latest block's output

    def walk(self, samples: Batch, visit: Visit, extras: Extras | None = None) -> Tensor:
        """Run a batch, padded on the right. Returns the head's input or, without a head, the model's first output."""
        outputs = []
        # Only an encoder-decoder cannot run again without its other inputs.
        self._last = samples, extras if self.model.is_seq2seq else None

        def remember(index: int, call: BlockCall) -> Any:
            output = self._last_outputs[self.model.stack_of(index)] = visit(index, call)
            return output

        def stop(features: Tensor) -> Tensor:
            outputs.append(features)
            raise _Stop

        with suppress(_Stop):
            outputs.append(self._forward(samples, remember, stop, extras)[0])
        return outputs[0]

    def features(self, samples: Batch, visit: Visit, extras: Extras | None = None) -> Tensor:
        """The head's input for every token that is not padding, [tokens, width]."""
        features = self.walk(samples, visit, extras)
        if features.ndim > 3:
            raise OctavoError(
                f"{self.model.source.name} makes several predictions for each token, which Octavo cannot score. "
                "Quantize it with --no-verify, and test the result in your engine."
            )
        return features[token_mask(samples, self.model.device)]

    def logits(self, features: Tensor) -> Tensor:
        """The logits for some rows of `features`, scaled or capped as the model does it."""

        def repeat(index: int, call: BlockCall) -> Any:
            return self._last_outputs[self.model.stack_of(index)]

        # The model has no entry point at its head, so the last walk is repeated with blocks that do nothing.
        samples, extras = self._last
        logits: Tensor = self._forward(samples, repeat, lambda _: self._project(features)[None], extras).logits
        return logits[0]

    def head_backward(self, gradient: Tensor) -> Tensor:
        """Backpropagate a gradient from the logits to the head's input, ignoring any scaling of the logits."""
        input_gradient = gradient.new_zeros(len(gradient), self.model.stored(f"{self.model.head}.weight").shape[1])
        for vocab_slice, weight in self._head_slices():
            input_gradient.addmm_(gradient[:, vocab_slice], weight)
        return input_gradient

    def calls(self, sample: list[int], extras: Extras | None = None) -> tuple[Tensor, list[BlockCall]]:
        """The first block's input and every block's other arguments, for running many samples block by block.

        The blocks must pass on their hidden states and nothing else. `replay.py` serves the other models.
        """
        inputs, calls = [], []

        def record(index: int, call: BlockCall) -> Tensor:
            inputs.append(call.hidden)
            calls.append(call.with_hidden(torch.empty(0)))
            return inputs[0]

        self.walk([sample], record, extras)
        return inputs[0], calls

    def enter(self, index: int, samples: Batch, visit: Visit, extras: Extras | None = None) -> BlockCall | None:
        """Walk up to the module that runs this block's stack. Returns its arguments, or None if it is never called."""
        entries = []

        def stop(*args: Any, **kwargs: Any) -> None:
            entries.append(BlockCall(args, kwargs))
            raise _Stop

        def visit_earlier(visited: int, call: BlockCall) -> Any:
            if visited > index:
                raise _Stop
            return visit(visited, call)

        with patch.object(self._stack_owner(index), "forward", stop), suppress(_Stop):
            self._forward(samples, visit_earlier, _stop, extras)
        return entries[0] if entries else None

    def run_stack(self, index: int, entry: BlockCall, visit: Visit) -> None:
        """Continue from what `enter` returned, to the end of that stack."""
        self._intercept(visit)
        with suppress(_Stop):
            self._stack_owner(index)(*entry.args, **entry.kwargs)

    def text_inputs(self, samples: Batch) -> dict[str, Tensor]:
        return {"input_ids": _padded(samples, self._pad_token(samples)), "attention_mask": token_mask(samples).long()}

    def _load_towers(self) -> None:
        """A vision block that is not among the model's blocks is read whenever an image reaches it."""
        model, self._has_towers = self.model, True
        for tower in model.towers:
            if "audio" not in tower:
                self._shell.set_submodule(tower, materialize(model, tower, model.vision_blocks))
        for name in model.vision_blocks:
            self._shell.get_submodule(name).forward = partial(_load_and_run, model, name)

    def _stack_owner(self, index: int) -> nn.Module:
        path = self.model.blocks[index].split(".")
        outward = (self._shell.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
        return next(module for module in outward if type(module).forward is not nn.Module.forward)

    def _intercept(self, visit: Visit) -> None:
        def intercept(index: int, /, *args: Any, **kwargs: Any) -> Any:
            if not args:
                _, first, *_ = inspect.signature(type(self._blocks[index]).forward).parameters
                args = (kwargs.pop(first),)
            return visit(index, BlockCall(args, kwargs))

        for index, block in enumerate(self._blocks):
            block.forward = partial(intercept, index)

    def _forward(self, samples: Batch, visit: Visit, head: Callable[..., Tensor], extras: Extras | None = None) -> Any:
        self._intercept(visit)
        if self.model.head:
            self._shell.get_submodule(self.model.head).forward = head
        inputs = self.text_inputs(samples)
        if self.model.is_seq2seq:
            inputs = {"decoder_input_ids": inputs["input_ids"]}
        if extras and extras.keys() - {"token_type_ids"} and not self._has_towers:
            self._load_towers()
        for name, value in (extras or {}).items():
            inputs[name] = value.to(self.model.compute_dtype) if value.is_floating_point() else value
        return self._shell(**{name: value.to(self.model.device) for name, value in inputs.items()}, use_cache=False)

    def _pad_token(self, samples: Batch) -> int:
        """The padding token. A decoder with a classification head finds each sample's end by it, not by the mask."""
        if self.model.kind in ("generator", "embedder"):
            return 0
        token = getattr(self.model.skeleton.config.get_text_config(), "pad_token_id", None)
        if not isinstance(token, int) or token < 0:
            # Without one, transformers refuses a batch. Any token that ends no sample will do.
            token = min(set(range(len(samples) + 1)) - {sample[-1] for sample in samples})
            config = vars(self._shell)["config"] = deepcopy(self.model.skeleton.config)
            config.get_text_config().pad_token_id = token
        return token

    def _project(self, features: Tensor) -> Tensor:
        # Mamba casts its features to the dtype of the head's weight, which is only a placeholder here.
        head, features = self._shell.get_submodule(self.model.head or ""), features.to(self.model.compute_dtype)
        if not self._head_is_linear:
            return type(head).forward(head, features)
        logits = features.new_empty(len(features), self.model.head_rows)
        for vocab_slice, weight in self._head_slices():
            logits[:, vocab_slice] = linear(features, weight)
        return logits if head.bias is None else logits.add_(head.bias)  # type: ignore[arg-type]

    def _head_slices(self) -> Iterator[tuple[slice, Tensor]]:
        """The head's weight in slices of the vocabulary. A GPU with spare memory keeps them."""
        weight, device = self.model.stored(f"{self.model.head}.weight"), self.model.device
        step = max(1, HEAD_SLICE_ELEMENTS // weight.shape[1])
        keep = not self._cached_slices and device != devices.CPU and 16 * weight.nbytes < devices.free_memory(device)
        for start in range(0, self.model.head_rows, step):
            rows = (
                self._cached_slices[start]
                if start in self._cached_slices
                else weight.rows(start, min(start + step, self.model.head_rows)).to(device)
            )
            if keep:
                self._cached_slices[start] = rows
            yield slice(start, start + step), rows.to(self.model.compute_dtype)


def load_block(model: Model, index: int, whole: bool = False) -> nn.Module:
    """Unless it is wanted `whole`, a large block leaves its experts on disk until tokens reach them."""
    return accelerate(materialize(model, model.blocks[index]) if whole else materialize_block(model, index))


def _load_and_run(model: Model, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return BlockCall(args, kwargs)(accelerate(materialize(model, name)))


def _stop(features: Tensor) -> Tensor:
    raise _Stop


def _large_tables(model: Model) -> list[str]:
    elsewhere = tuple(f"{name}." for name in (*model.blocks, *model.towers, *model.embeddings))
    return [
        name
        for name, module in model.skeleton.named_modules()
        if isinstance(module, nn.Embedding)
        and module.weight.numel() > MAX_TABLE_ELEMENTS
        and f"{name}.weight" in model.stored_as
        and not f"{name}.".startswith(elsewhere)
    ]


def _take_rows(table: Stored, rows: Tensor) -> Tensor:
    return table.take(rows.tolist())


def _padded(rows: Batch, value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def token_mask(samples: Batch, device: torch.device = devices.CPU) -> Tensor:
    """Which positions of the batch are not padding."""
    lengths = torch.tensor([len(sample) for sample in samples])
    return (torch.arange(int(lengths.max())) < lengths[:, None]).to(device)
