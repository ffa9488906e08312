"""Sampling text from an 8-bit copy of a model that is held whole in memory."""

import random
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from octavo.data.prompting import LENGTH, Prompter
from octavo.errors import OctavoError, SourceError, summary
from octavo.methods import rtn
from octavo.models.model import Model, Substitute, linear_shape
from octavo.runtime.fused.install import fuse
from octavo.runtime.load import assemble
from octavo.runtime.modules import linear_for
from octavo.scheme import W8A16
from octavo.util.devices import CPU
from octavo.util.progress import Step

# A batch has at most this many samples. Its KV cache may take this many bytes, or a quarter of the weights' if more.
MAX_BATCH, CACHE_BYTES = 32, 1 << 29
# Tokens under this share of the likeliest one's probability are not sampled (min-p), which keeps small models coherent.
MIN_P = 0.02
# A text is cut where it repeats this many tokens of itself.
REPEAT = 20


def rounded_copy(model: Model) -> Model:
    """Only weights are rounded, because 8-bit activations can ruin a model that has not been smoothed."""

    def layer(name: str, original: nn.Module) -> nn.Module:
        weight = model.stored(f"{name}.weight").read().to(model.device)
        weight = weight.T if isinstance(original, Conv1D) else weight
        return linear_for(rtn.quantize(weight, W8A16, torch.float32), original)

    substitutes: dict[str, Substitute] = {name: partial(layer, name) for name in _rounded_layers(model)}
    if model.device == CPU:
        substitutes |= {name: partial(fuse, model.family) for name in model.blocks if name not in model.vision_blocks}
    return replace(model, substitutes=substitutes)


def batch_size(model: Model, length: int) -> int:
    """It does not depend on the memory that is free, because another batch size could round to other samples."""
    return max(1, min(MAX_BATCH, _batch_tokens(model) // length))


def memory(model: Model) -> int:
    """The most bytes that sampling holds on the model's device."""
    rounded = [model.stored(f"{name}.weight") for name in _rounded_layers(model)]
    tables = {model.stored_as[f"{name}.weight"] for name in (model.embedding, model.head) if name}
    others = {model.stored_as.get(name, name): value.numel() for name, value in model.skeleton.named_parameters()}
    in_8_bits = sum(stored.nbytes // stored.dtype.itemsize for stored in rounded)
    in_float32 = sum(count for key, count in others.items() if key not in tables) - in_8_bits
    weights = in_8_bits + 4 * in_float32 + sum(model.store[key].nbytes for key in tables)
    # The cache has spare room and is copied as it grows, and each step holds a few float32 copies of the logits.
    working = _batch_tokens(model) * cache_bytes_per_token(model) * 3 // 2 + 24 * MAX_BATCH * model.vocab_size
    return weights + max(working, 2 * max((stored.nbytes for stored in rounded), default=0))


def _rounded_layers(model: Model) -> list[str]:
    linear = (name for name, module in model.skeleton.named_modules() if linear_shape(module))
    return [name for name in linear if name != model.head and f"{name}.weight" in model.stored_as]


def _batch_tokens(model: Model) -> int:
    room = max(CACHE_BYTES, model.parameter_count("") // 4)
    return min(MAX_BATCH * LENGTH, room // cache_bytes_per_token(model))


def cache_bytes_per_token(model: Model) -> int:
    """A block whose keys and values have no projections of their own counts as full multi-head attention."""

    def width(block: str) -> int:
        modules = model.skeleton.get_submodule(block).named_modules()
        shapes = (linear_shape(module) for name, module in modules if name.endswith(("k_proj", "v_proj", "kv_b_proj")))
        return sum(shape[0] for shape in shapes if shape) or 2 * model.hidden_size

    return 4 * sum(width(block) for block in model.blocks if block not in model.vision_blocks)


@dataclass
class Sample:
    """One row of a batch. When its text ends or repeats itself, it is given another prompt, so all have one length."""

    prompter: Prompter
    number: int
    ends: set[int]  # the tokens that end a text
    tokens: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        prompt, self._is_chat = self.prompter.start(self.number)
        self.pending = deque(prompt)
        self.rng = random.Random(f"{self.prompter.seed} {self.number}")
        self._seen: set[tuple[int, ...]] = set()

    def advance(self, sampled: int) -> int:
        """Append the next token of a prompt or, if there is none, the one that the model chose."""
        if not self.pending:
            ngram = (*self.tokens[1 - REPEAT :], sampled)
            if sampled in self.ends or ngram in self._seen:
                self.pending.extend(self.prompter.follow_up(self._is_chat, self.rng))
            self._seen.add(ngram)
        self.tokens.append(self.pending.popleft() if self.pending else sampled)
        return self.tokens[-1]


class Sampler:
    def __init__(self, model: Model, prompter: Prompter) -> None:
        self._model, self._prompter = model, prompter
        self._loaded: Any = assemble(rounded_copy(model))
        listed = self._loaded.generation_config.eos_token_id
        ends = [*(listed if isinstance(listed, list) else [listed]), prompter.tokenizer.eos_token_id]
        self._ends = {token for token in ends if token is not None} | prompter.end_of_turn()
        # The model's own settings would add penalties, and stop a row at the end of its first text.
        self._loaded.generation_config = GenerationConfig()
        # A token that stands for an image or a sound is an error without one.
        names = (f"{medium}_token_{suffix}" for medium in ("image", "video", "audio") for suffix in ("id", "index"))
        media = (getattr(model.skeleton.config, name, None) for name in names)
        banned = {token for token in media if isinstance(token, int)}
        banned |= set(range(len(prompter.tokenizer), model.head_rows))
        self._banned = torch.tensor([token in banned for token in range(model.head_rows)]).to(model.device)

    def write(self, numbers: range, step: Step) -> list[list[int]]:
        """These samples, as one batch. `step` is given the number of tokens."""
        samples = [Sample(self._prompter, number, self._ends) for number in numbers]
        # The rest of each longer prompt is fed a token at a time. So nothing is padded, which any architecture allows.
        shared = min(len(sample.pending) for sample in samples)
        step("Writing calibration text", shared * len(samples))
        ids = torch.tensor([[sample.advance(0) for _ in range(shared)] for sample in samples]).to(self._model.device)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            step("Writing calibration text", len(samples))
            drawn = self._draw(logits, [sample.rng.random() for sample in samples])
            chosen = torch.tensor([[sample.advance(token)] for sample, token in zip(samples, drawn, strict=True)])
            return logits.zero_().scatter_(1, chosen.to(logits.device), 1)

        options = {"max_new_tokens": self._prompter.length - shared, "do_sample": False, "use_cache": True}
        try:
            self._loaded.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[choose], **options)
        except (ValueError, IndexError, TypeError, AttributeError) as error:
            raise OctavoError(
                f"transformers cannot generate with {self._model.source.name} ({summary(error)}). Give --calib a file "
                "of text in place of self."
            ) from None
        return [sample.tokens for sample in samples]

    def _draw(self, logits: Tensor, uniform: list[float]) -> list[int]:
        if not logits.amax(1).isfinite().all():
            raise SourceError(f"The predictions of {self._model.source.name} are not finite. Check its weights.")
        # Some models drop the logits of the head's padding.
        return draw(logits.masked_fill_(self._banned[: logits.shape[1]], -torch.inf), uniform)


def draw(logits: Tensor, uniform: list[float]) -> list[int]:
    """A token for each row, by inverting its distribution, so that a sample's random numbers are its own."""
    weights = (logits - logits.amax(1, keepdim=True)).exp_()
    cumulative = weights.masked_fill_(weights < MIN_P, 0).cumsum_(1)
    targets = (1 - torch.tensor(uniform, dtype=torch.float64)).float().to(logits.device) * cumulative[:, -1]
    return cast(list[int], torch.searchsorted(cumulative, targets[:, None])[:, 0].tolist())
