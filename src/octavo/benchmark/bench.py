"""`octavo.bench`: is the checkpoint faster than the original?"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, get_args

import torch

from octavo.benchmark import builtin_engine, vllm_engine
from octavo.checkpoint.composite import for_timing
from octavo.deploy import target
from octavo.deploy.vllm import command
from octavo.display import measurements
from octavo.display.result import Result
from octavo.errors import OctavoError, UntimeableError, from_os_error, require_count
from octavo.evaluation import pairing, recording
from octavo.evaluation.engines import engine_name
from octavo.models import architecture
from octavo.models.model import Model
from octavo.results import Measure, Measurements, Speed, Workload
from octavo.util import devices
from octavo.util.files import PathLike
from octavo.util.progress import log

DEFAULT_LENGTH = 256


def bench(
    checkpoint: PathLike,
    base: PathLike | torch.nn.Module | None = None,
    *,
    engine: str = "builtin",
    input_len: int | None = None,
    output_len: int | None = None,
    num_prompts: int = 100,
    batch_size: int = 1,
    repeats: int = 3,
    vllm_flags: Sequence[str] = (),
    report: PathLike | None = None,
    device: str | torch.device = "auto",
) -> dict[str, Any]:
    """Time `checkpoint` and `base`, its original, which `octavo.json` names by default. Both lengths default to 256.

    Returns `ok`, the figures of the `original` and of the `checkpoint`, and `speedup`, where under 1 is slower. They
    also go on the card of a checkpoint that Octavo made, and on a page in the folder `report`.
    Raises `OctavoError` for bad input; a crash of the engine only makes `ok` false.
    """
    for flag, length in ("input-len", input_len), ("output-len", output_len):
        if length is not None:
            require_count(flag, length)
    for flag, count in ("num-prompts", num_prompts), ("batch-size", batch_size), ("repeats", repeats):
        require_count(flag, count)
    engine, extra = str(engine).strip().lower(), list(vllm_flags)
    if engine not in ("builtin", "vllm"):
        raise OctavoError(f"--engine is {engine[:40]!r}. Use builtin or vllm.")
    if extra and engine != "vllm":
        raise OctavoError(f"{extra[0][:40]!r} is not an option of bench. For a flag of vLLM's, add --engine vllm.")
    if engine == "vllm" and str(device).strip().lower() != "auto":
        raise OctavoError("vLLM's build decides its device. Drop --device, and choose a GPU with CUDA_VISIBLE_DEVICES.")
    vllm = target.require_vllm() if engine == "vllm" else None
    device = devices.CPU if vllm else devices.choose(device)
    stack = ExitStack()
    try:
        pair = pairing.open_all(*stack.enter_context(pairing.located([checkpoint], base)), device)
        original, quantized = pair.original, pair.checkpoints[0]
        if pairing.is_fake_quantized(quantized.model.source):
            raise UntimeableError(
                "A mobilint model is float until its compiler has run. Time it with Mobilint's tools."
            )
        if own_engine := engine_name(quantized.model):
            raise UntimeableError(
                f"This checkpoint is for {own_engine}, and bench times only Octavo's kernels and vLLM. Time it in your "
                "own program, or time a copy from `octavo convert --format compressed-tensors`."
            )
        if original.is_seq2seq:
            raise UntimeableError(
                "bench times decoders and encoders, but not both in one model. Time it in your program."
            )
        input_len, output_len = _lengths(original, input_len, output_len, bool(vllm))
        workload = Workload(
            input_len=input_len, output_len=output_len, num_prompts=num_prompts, batch_size=batch_size, repeats=repeats
        )
        [place] = recording.destinations(pair, report)
        flags = [*pair.base_flags(quantized), "--engine", engine, *recording.count_flags(**workload.model_dump())]
        if extra:
            flags += ["--", *command.redacted(extra)]
        setup = vllm_engine.describe(vllm, extra, workload) if vllm else builtin_engine.describe(workload, device)
        speed = Speed(base=pair.base, flags=flags, workload=workload, **setup)
        log.info("Device: %s", speed.hardware if vllm else devices.describe(device))
        original = replace(original, source=for_timing(original.source))
        try:
            if vllm:
                vllm_engine.run(vllm, extra, original, quantized.model, speed)
            else:
                builtin_engine.run(original, quantized.model, speed)
        finally:
            if saved := _worth_saving(speed, quantized):
                recording.save(place, Measurements(speed=[speed]))
    except OSError as error:
        raise from_os_error(error) from None
    finally:
        stack.close()
    fields = {
        "ok": not (speed.original.failure or speed.checkpoint.failure),
        **speed.model_dump(mode="json"),
        "speedup": {measure: speed.speedup(measure) for measure in get_args(Measure)},
        **(place.pages if saved else dict.fromkeys(place.pages)),
    }
    return Result(fields, measurements.print_speed)


def _lengths(model: Model, input_len: int | None, output_len: int | None, in_vllm: bool) -> tuple[int, int]:
    context = architecture.context_length(model.skeleton)
    if model.kind == "generator":
        input_len, output_len = (
            input_len or min(DEFAULT_LENGTH, context // 2),
            output_len or min(DEFAULT_LENGTH, context // 2),
        )
    elif output_len or in_vllm:
        flag = "--engine vllm" if in_vllm else "--output-len"
        raise OctavoError(f"This {model.kind} generates no tokens. Drop {flag}.")
    else:
        input_len, output_len = input_len or min(DEFAULT_LENGTH, context), 0
    if input_len + output_len > context:
        raise OctavoError(
            f"{input_len + output_len:,} tokens are more than the model's context of {context:,}. Lower --input-len or "
            "--output-len."
        )
    return input_len, output_len


def _worth_saving(speed: Speed, checkpoint: pairing.Checkpoint) -> bool:
    """A run that was cut short must not replace a recorded one that got further."""

    def completed(record: Speed) -> int:
        return sum(bool(series) for measure in get_args(Measure) for series in record.series(measure))

    recorded = checkpoint.record.measurements.speed if checkpoint.record else []
    comparable = [completed(record) for record in recorded if record.subject() == speed.subject()]
    return completed(speed) >= max([1, *comparable])
