"""Running a model with one block in memory.

The model's own `forward` does everything around the blocks (embedding, masks, positions, the last norm, logit
scaling), and each call of a block is handed to a visitor. So no architecture is written again here, or traced.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from octavo.models.floats import accelerate, linear
from octavo.models.model import Model, fill

HEAD_SLICE_ELEMENTS = 1 << 23


@dataclass
class Call:
    """The arguments of one block, which start with the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, block: nn.Module) -> Any:
        return block(*self.args, **self.kwargs)


# Takes a block's index and its arguments, and gives what the block returns.
Visit = Callable[[int, Call], Any]


class _ReachedHead(Exception):
    pass


class Walker:
    """Holds what lies outside the blocks, except the embedding and the head, which are read as they are needed."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._embedding, self._head = embedding_and_head(model)
        inside = tuple(f"{name}." for name in model.blocks)
        skip = {name for name in model.skeleton.state_dict() if name.startswith(inside)}
        self._shell = fill(model, "", skip | {f"{self._embedding}.weight", f"{self._head}.weight"})
        self._shell.get_submodule(self._embedding).register_forward_pre_hook(self._read_rows)
        self._last: tuple[list[list[int]], Any]

    def features(self, samples: list[list[int]], visit: Visit) -> Tensor:
        """Walk a batch up to the output head. Gives the head's input, [tokens, width], without the padding."""
        found = []

        def remember(index: int, call: Call) -> Any:
            self._last = samples, visit(index, call)
            return self._last[1]

        def stop(features: Tensor) -> Tensor:
            found.append(features)
            raise _ReachedHead

        with suppress(_ReachedHead):
            self._forward(samples, remember, stop)
        return found[0][real_tokens(samples)]

    def logits(self, features: Tensor) -> Tensor:
        """The logits for some rows of `features`, scaled or capped as the model does it."""
        # The model has no entry point at its head, so the last walk is repeated with blocks that do nothing.
        samples, output = self._last
        logits: Tensor = self._forward(samples, lambda *_: output, lambda _: self._project(features)[None]).logits
        return logits[0]

    def calls(self, sample: list[int]) -> tuple[Tensor, list[Call]]:
        """The first block's input and every block's other arguments, for walking many samples block by block.

        Only for a known family: blocks must pass on their hidden states and nothing else.
        """
        inputs, calls = [], []

        def record(index: int, call: Call) -> Tensor:
            inputs.append(call.args[0])
            calls.append(Call(call.args[1:], call.kwargs))
            return inputs[0]

        self.features([sample], record)
        return inputs[0], calls

    def _forward(self, samples: list[list[int]], visit: Visit, head: Callable[[Tensor], Tensor]) -> Any:
        def intercept(index: int, /, *args: Any, **kwargs: Any) -> Any:
            return visit(index, Call(args, kwargs))

        for index, name in enumerate(self.model.blocks):
            self._shell.get_submodule(name).forward = partial(intercept, index)
        self._shell.get_submodule(self._head).forward = head
        ids = pad_sequence([torch.tensor(sample) for sample in samples], batch_first=True)
        with torch.no_grad():
            return self._shell(input_ids=ids, attention_mask=real_tokens(samples).long(), use_cache=False)

    def _read_rows(self, embedding: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Give the embedding only the rows that this call needs, and renumber the tokens to match."""
        rows, renumbered = args[0].unique(return_inverse=True)
        table = self.model.stored(f"{self._embedding}.weight").take(rows.tolist())
        embedding.weight = nn.Parameter(table.float(), False)
        embedding.padding_idx = None  # type: ignore[assignment]
        return renumbered, *args[1:]

    def _project(self, features: Tensor) -> Tensor:
        weight = self.model.stored(f"{self._head}.weight")
        logits = features.new_empty(len(features), weight.shape[0])
        step = max(1, HEAD_SLICE_ELEMENTS // weight.shape[1])
        for start in range(0, weight.shape[0], step):
            logits[:, start : start + step] = linear(features, weight.rows(start, start + step).float())
        bias = self._shell.get_submodule(self._head).bias
        return logits if bias is None else logits.add_(bias)  # type: ignore[arg-type]


def load_block(model: Model, index: int) -> nn.Module:
    return accelerate(fill(model, model.blocks[index]))


def embedding_and_head(model: Model) -> tuple[str, str]:
    names = {module: name for name, module in model.skeleton.named_modules()}
    return names[model.skeleton.get_input_embeddings()], names[model.skeleton.get_output_embeddings()]


def real_tokens(samples: list[list[int]]) -> Tensor:
    """Which positions of the batch are not padding."""
    lengths = torch.tensor([len(sample) for sample in samples])
    return torch.arange(int(lengths.max())) < lengths[:, None]


def hidden_states(output: Any) -> Tensor:
    """Some blocks return a tuple, with the hidden states first."""
    return output if isinstance(output, Tensor) else output[0]
