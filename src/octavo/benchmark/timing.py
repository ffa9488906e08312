"""Timing one model in a process of its own, so that the peak memory is its alone.

    python -m octavo.benchmark.timing REQUEST

The request is JSON. Each event is one line of JSON on standard output.
"""

import json
import sys
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from octavo.benchmark.peak_memory import own_peak
from octavo.checkpoint.source import loadable_folder, locate
from octavo.errors import OctavoError
from octavo.kernels import dispatch
from octavo.models import architecture
from octavo.runtime import fast_generate
from octavo.runtime.load import assemble, open_checkpoint
from octavo.util import devices

# A probe first prefills PROBE_TOKENS tokens, then as many as take about PROBE_SECONDS, then decodes PROBE_STEPS.
PROBE_TOKENS, PROBE_SECONDS, PROBE_STEPS = 16, 1.5, 5


def _load(folder: str, kind: Any, dtype: str | None, device: torch.device) -> Any:
    """Without a dtype, a checkpoint on our kernels. With one, the original, as transformers itself runs it."""
    source = locate(Path(folder))
    if dtype is None:
        loaded = assemble(open_checkpoint(source, kind, device), tables_on_disk=True)
        # Decoding is greedy, and no token ends it early.
        loaded.generation_config = GenerationConfig(use_cache=True)
        return loaded
    skeleton = architecture.build(source, kind)
    # The implementations are named explicitly, because a config could otherwise name code on the Hub.
    stacked = any(value.ndim == 3 and "experts" in name for name, value in skeleton.named_parameters())
    with loadable_folder(source) as path:
        model = type(skeleton).from_pretrained(
            path,
            dtype=getattr(torch, dtype),
            attn_implementation=skeleton.config._attn_implementation,
            experts_implementation="grouped_mm" if stacked else "eager",
        )
        return model.to(device)


def _prompts(model: Any, count: int, length: int) -> Tensor:
    """Random tokens, as in vLLM's benchmarks. Both ends of the vocabulary are avoided, for special tokens."""
    size = model.config.get_text_config().vocab_size
    ids = torch.randint(size // 8, size // 2, (count, length), generator=torch.Generator().manual_seed(0))
    return ids.to(model.device)


def _decode_step(model: Any, ids: Tensor, state: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """One step of greedy decoding. Returns each row's next token, and the cache."""
    options = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
    output = model(input_ids=ids, use_cache=True, **state, **options)
    next_ids = output.logits[:, -1:].argmax(2)
    devices.synchronize(ids.device)
    return next_ids, {key: output[key] for key in output if key.startswith(("past", "cache"))}


@dataclass
class _Ticks:
    """A streamer. `generate` first hands it the prompt, and then each step's tokens as a vector."""

    on_token: Callable[[], None]

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim == 1:
            self.on_token()

    def end(self) -> None:
        pass


def _generate(model: Any, ids: Tensor, length: int, on_token: Callable[[], None] = lambda: None) -> float:
    """The seconds taken to generate `length` tokens or, if that is 0, to run one forward pass."""
    started, state = time.perf_counter(), dict[str, Any]()
    if not length:
        model(input_ids=ids)
        on_token()
    elif fast_generate.is_installed(model):
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, streamer=_Ticks(on_token))
    else:
        for _ in range(length):
            ids, state = _decode_step(model, ids, state)
            on_token()
    devices.synchronize(ids.device)
    return time.perf_counter() - started


def _probe(model: Any, workload: dict[str, int], batches: list[int]) -> dict[str, Any]:
    """Estimate the seconds to prefill one prompt, and the seconds of one decoding step at each batch size."""
    input_len, output_len = workload["input_len"], workload["output_len"]

    def seconds_per_token(tokens: int) -> float:
        return min(_generate(model, _prompts(model, 1, tokens), min(output_len, 1)) for _ in range(2)) / tokens

    tokens = min(PROBE_TOKENS, input_len)
    per_token = seconds_per_token(tokens)
    if (affordable := min(input_len, int(PROBE_SECONDS / per_token))) > tokens:
        tokens, per_token = affordable, seconds_per_token(affordable)
    context = tokens * (input_len + output_len // 2) // input_len
    steps = [_step_seconds(model, batch, context) if output_len else 0.0 for batch in batches]
    return {"prompt": input_len * per_token, "steps": steps}


def _step_seconds(model: Any, batch: int, context: int) -> float:
    # Copying one prompt's cache to every row is far quicker than prefilling them all.
    ids, state = _decode_step(model, _prompts(model, 1, context), {})
    try:
        for cache in state.values():
            cache.reorder_cache(ids.new_zeros(batch))
        ids, state = _decode_step(model, ids.expand(batch, 1), state)
    except (AttributeError, RuntimeError):
        ids, state = _decode_step(model, _prompts(model, batch, 1), {})
    return min(timeit.repeat(partial(_decode_step, model, ids, state), number=1, repeat=PROBE_STEPS))


def _emit(**event: Any) -> None:
    print(json.dumps(event), flush=True)


def main(request: dict[str, Any], device: torch.device) -> None:
    torch.set_num_threads(request["threads"])
    workload, on_cpu = request["workload"], device == devices.CPU
    for dtype in request["dtypes"]:
        started = time.perf_counter()
        model = _load(request["folder"], request["kind"], dtype, device)
        loading = time.perf_counter() - started
        # A decoder with a classification head refuses a batch unless it has a padding token, though none is padded.
        config = model.config.get_text_config()
        config.pad_token_id = getattr(config, "pad_token_id", None) or 0
        if "probe" in request:
            _emit(dtype=dtype, loading=loading, **_probe(model, workload, request["probe"]))
        for measure, (batch, length, runs) in request.get("runs", {}).items():
            batches = _prompts(model, batch * runs, workload["input_len"]).split(batch)
            # A GPU compiles kernels for each range of batch sizes, so there the warm-up needs a whole batch.
            warm_up_size = workload["batch_size"] if on_cpu else batch
            _generate(model, batches[0][:warm_up_size], min(length, 4))
            for prompts in batches:
                _emit(starting=measure)
                seconds = _generate(model, prompts, length, lambda: _emit(tick=True))
                peak = own_peak() if on_cpu else devices.peak_memory(device)
                _emit(kernel=dispatch.kernel_name(device), measure=measure, seconds=seconds, peak=peak)
        del model


if __name__ == "__main__":
    try:
        request = json.loads(sys.argv[1])
        with torch.inference_mode(), devices.using(device := devices.choose(request["device"])):
            main(request, device)
    except OctavoError as error:
        sys.exit(str(error))
