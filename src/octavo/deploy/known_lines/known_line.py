"""One kind of line in a log, with its meaning and its remedy.

Entries are written for vLLM, and reworded for SGLang. Capitalised words in a command are for the user to fill in.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

from octavo.deploy.findings import Level

Engine = Literal["vLLM", "SGLang"]

CHECK = "octavo check CHECKPOINT"
CHECK_ON_GPU = "octavo check CHECKPOINT --gpu NAME"
PLAN = "octavo plan CHECKPOINT --gpu NAME"
CONVERT = "octavo convert CHECKPOINT -o DIR --format compressed-tensors"
QUANTIZE = "octavo quantize ORIGINAL -o DIR --gpu NAME"
REQUANTIZE = "octavo quantize CHECKPOINT -o DIR --gpu NAME"
UPGRADE = "pip install -U vllm"

_SGLANG_TERMS = {
    "vLLM": "SGLang",
    "--max-model-len": "--context-length",
    "--max-num-seqs": "--max-running-requests",
    "--gpu-memory-utilization": "--mem-fraction-static",
    "--tensor-parallel-size": "--tp-size",
    "--pipeline-parallel-size": "--pp-size",
    "--enable-expert-parallel": "--ep-size",
    "--moe-backend": "--moe-runner-backend",
    "--linear-backend": "--fp8-gemm-backend or --fp4-gemm-backend",
    "--hf-overrides": "--json-model-override-args",
    "--speculative-config": "--speculative-algorithm",
    "--enforce-eager": "--disable-decode-cuda-graph --disable-prefill-cuda-graph (before 1.0, --disable-cuda-graph)",
    "VLLM_USE_DEEP_GEMM": "SGLANG_ENABLE_JIT_DEEPGEMM",
    "VLLM_ROCM_USE_AITER": "SGLANG_USE_AITER",
}
_VLLM_TERM = re.compile("|".join(_SGLANG_TERMS))
_SGLANG_COMMANDS = {UPGRADE: "pip install -U sglang"} | {
    command: f"{command} --engine sglang" for command in (PLAN, CHECK_ON_GPU, QUANTIZE, REQUANTIZE)
}


@dataclass(frozen=True)
class KnownLine:
    id: str
    level: Level  # an error is a cause of failure, a warning is a risk, and a note is harmless
    pattern: str  # searched for in the message, followed by the statement that raised it
    meaning: str
    remedy: str = ""
    command: str = ""
    frame: str = ""  # If set, a traceback's innermost frames must match this too.
    sglang: str = ""  # SGLang's remedy, where it takes more than other flags
    vllm_only: bool = False  # The meaning is about vLLM's releases or backends.
    secondary: bool = False  # It often follows from another error, so any other exception comes first.

    def matches(self, text: str, frames: str = "") -> bool:
        return bool(re.search(self.frame, frames) and re.search(self.pattern, text))

    def for_engine(self, engine: Engine) -> "KnownLine":
        if engine == "vLLM":
            return self
        return replace(
            self,
            meaning=_reword(self.meaning),
            remedy=self.sglang or _reword(self.remedy),
            command=command_for(self.command, engine),
        )


def command_for(command: str, engine: Engine) -> str:
    return command if engine == "vLLM" else _SGLANG_COMMANDS.get(command, command)


def _reword(text: str) -> str:
    return _VLLM_TERM.sub(lambda term: _SGLANG_TERMS[term[0]], text)
