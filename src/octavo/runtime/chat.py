"""Answering prompts one after another, with the earlier turns as context."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from octavo.data import seq2seq
from octavo.data.attachments import Attachment
from octavo.data.encoding import encode_chat
from octavo.errors import OctavoError
from octavo.models import architecture
from octavo.models.model import Model
from octavo.runtime.classify import classify
from octavo.runtime.load import assemble
from octavo.util.progress import log


@dataclass(frozen=True)
class Sampling:
    """What is None follows the checkpoint's generation_config.json."""

    max_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def arguments(self) -> dict[str, Any]:
        """For `generate`. A flag that shapes the distribution turns sampling on, except a temperature of 0."""
        shaping = {key: getattr(self, key) for key in ("temperature", "top_p", "top_k", "min_p")}
        given = {key: value for key, value in shaping.items() if value is not None}
        given = {"do_sample": False} if self.temperature == 0 else given and given | {"do_sample": True}
        return given | ({"repetition_penalty": self.repetition_penalty} if self.repetition_penalty else {})


@dataclass
class Chat:
    opened: Model
    sampling: Sampling
    system: str | None = None
    turns: list[dict[str, str]] = field(default_factory=list)
    tokenizer: PreTrainedTokenizerBase = field(init=False)
    model: PreTrainedModel | None = None

    def __post_init__(self) -> None:
        name, kind = self.opened.source.name, self.opened.kind
        if kind not in ("generator", "classifier"):
            raise OctavoError(f"{name} answers no prompts: its kind is {kind}. Use it through octavo.load.")
        self.tokenizer = architecture.tokenizer(self.opened.source)
        if self.system is not None and not self.has_roles:
            raise OctavoError(f"{name} has no chat template, and so no place for a system prompt. Drop --system.")
        if kind == "generator" and not (self.has_roles or self.opened.is_seq2seq):
            log.info("This model has no chat template, so it continues each prompt as plain text.")

    @property
    def has_roles(self) -> bool:
        return self.opened.kind == "generator" and not self.opened.is_seq2seq and bool(self.tokenizer.chat_template)

    def answer(self, prompt: str, emit: Callable[[str], None]) -> dict[str, Any]:
        """Pass the answer to `emit` piece by piece."""
        if self.opened.kind == "classifier":
            return classify(self.opened, prompt)
        context = architecture.context_length(self.opened.skeleton)
        inputs = self._inputs(prompt, context)
        prompt_tokens = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        # An encoder-decoder's output starts with a few special tokens instead of the prompt.
        start = 0 if self.opened.is_seq2seq else prompt_tokens
        room = context - (start or architecture.DECODER_PROMPT)
        model = self.model = self.model or assemble(self.opened, tables_on_disk=True)

        class Streamer(TextStreamer):
            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                emit(text)

        if self.sampling.seed is not None:
            torch.manual_seed(self.sampling.seed)
        started = time.perf_counter()
        dtypes = {name: model.dtype if value.is_floating_point() else value.dtype for name, value in inputs.items()}
        output = model.generate(  # type: ignore[operator]
            **{name: value.to(self.opened.device, dtypes[name]) for name, value in inputs.items()},
            **self.sampling.arguments(),
            max_new_tokens=min(self.sampling.max_tokens, room),
            num_beams=1,
            streamer=Streamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True),
        )[0, start:]
        text = str(self.tokenizer.decode(output.tolist(), skip_special_tokens=True))
        self.turns += [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
        seconds = time.perf_counter() - started
        return {"text": text, "prompt_tokens": prompt_tokens, "tokens": len(output), "seconds": seconds}

    def _inputs(self, prompt: str, context: int) -> dict[str, Tensor]:
        if self.opened.takes_speech:
            return _recording(self.opened, prompt)
        ids = self._chat_ids(prompt, context) if self.has_roles else self.tokenizer.encode(prompt, verbose=False)
        if len(ids) >= context:
            raise OctavoError(
                f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}. Shorten it."
            )
        return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}

    def _chat_ids(self, prompt: str, context: int) -> list[int]:
        """The earliest turns are left out if there would be too little room for the answer."""
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        for first in range(0, len(self.turns) + 1, 2):
            messages = [*system, *self.turns[first:], {"role": "user", "content": prompt}]
            ids = encode_chat(self.tokenizer, messages, add_generation_prompt=True)
            if len(ids) + min(self.sampling.max_tokens, context // 2) <= context:
                break
        if first and len(ids) < context:
            log.warning("The chat has outgrown the model's context, so its earliest turns are left out.")
            del self.turns[:first]
        return ids


def _recording(model: Model, prompt: str) -> dict[str, Tensor]:
    extractor, recording = architecture.processor(model.source).feature_extractor, Path(prompt).absolute()
    if not recording.is_file():
        raise OctavoError(f"This model transcribes speech, and {prompt[:80]!r} is no file. Give a recording.")
    wave, cut = seq2seq.read_audio(Attachment("The prompt", recording), extractor.sampling_rate)
    if cut:
        log.warning("Only the first %d seconds are transcribed.", seq2seq.MAX_SECONDS)
    return seq2seq.audio_features(extractor, wave)
