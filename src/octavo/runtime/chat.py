"""Answering one prompt."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TextStreamer

from octavo.checkpoint.source import locate
from octavo.data import seq2seq
from octavo.data.attachments import Attachment
from octavo.data.encoding import encode_chat
from octavo.errors import OctavoError
from octavo.kernels import dispatch
from octavo.models import architecture
from octavo.models.model import Model
from octavo.runtime.classify import classify
from octavo.runtime.load import assemble, open_checkpoint
from octavo.util import devices
from octavo.util.progress import log


def answer(checkpoint: str, prompt: str, max_tokens: int, emit: Callable[[str], None], device: str) -> dict[str, Any]:
    """Pass the answer to `emit` piece by piece. Decoding follows the checkpoint's generation_config.json."""
    chosen = devices.choose(device)
    if not prompt.strip():
        raise OctavoError("The prompt is empty. Give some text.")
    with devices.using(chosen):
        opened = open_checkpoint(locate(checkpoint), device=chosen)
        machine = {
            "device": devices.describe(chosen),
            "kernel": dispatch.kernel_name(chosen),
            "threads": dispatch.threads(),
        }
        if opened.kind == "classifier":
            return classify(opened, prompt) | machine
        if opened.kind != "generator":
            raise OctavoError(
                f"{checkpoint} answers no prompts: its kind is {opened.kind}. Use it through octavo.load."
            )
        tokenizer, context = architecture.tokenizer(opened.source), architecture.context_length(opened.skeleton)
        inputs = _inputs(opened, tokenizer, prompt, context)
        prompt_tokens = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        # An encoder-decoder's output starts with a few special tokens instead of the prompt.
        start = 0 if opened.is_seq2seq else prompt_tokens
        room = context - (start or architecture.DECODER_PROMPT)
        model = assemble(opened, tables_on_disk=True)
        log.info("Device: %s. Kernel: %s", devices.describe(chosen), dispatch.kernel_name(chosen))

        class Streamer(TextStreamer):
            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                emit(text)

        started = time.perf_counter()
        dtypes = {name: model.dtype if value.is_floating_point() else value.dtype for name, value in inputs.items()}
        output = model.generate(  # type: ignore[operator]
            **{name: value.to(chosen, dtypes[name]) for name, value in inputs.items()},
            max_new_tokens=min(max_tokens, room),
            num_beams=1,
            streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )[0, start:]
    return {
        "text": tokenizer.decode(output.tolist(), skip_special_tokens=True),
        "prompt_tokens": prompt_tokens,
        "tokens": len(output),
        "seconds": time.perf_counter() - started,
    } | machine


def _inputs(model: Model, tokenizer: PreTrainedTokenizerBase, prompt: str, context: int) -> dict[str, Tensor]:
    if model.takes_speech:
        extractor, recording = architecture.processor(model.source).feature_extractor, Path(prompt).absolute()
        if not recording.is_file():
            raise OctavoError(f"This model transcribes speech, and {prompt[:80]!r} is no file. Give a recording.")
        wave, cut = seq2seq.read_audio(Attachment("The prompt", recording), extractor.sampling_rate)
        if cut:
            log.warning("Only the first %d seconds are transcribed.", seq2seq.MAX_SECONDS)
        return seq2seq.audio_features(extractor, wave)
    if model.is_seq2seq:
        ids = tokenizer.encode(prompt, verbose=False)
    elif tokenizer.chat_template:
        ids = encode_chat(tokenizer, [{"role": "user", "content": prompt}], add_generation_prompt=True)
    else:
        log.info("This model has no chat template, so it continues the prompt as plain text.")
        ids = tokenizer.encode(prompt, verbose=False)
    if len(ids) >= context:
        raise OctavoError(f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}. Shorten it.")
    return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
