"""Lines of vLLM's logs that Octavo knows. `CHECKPOINT` and `ORIGINAL` in a command are for the user to fill in."""

import re
from dataclasses import dataclass

from octavo.deploy.findings import Level


@dataclass(frozen=True)
class KnownLine:
    id: str
    level: Level  # an error is a cause of failure, a warning is a risk, and a note is harmless
    pattern: str
    meaning: str
    remedy: str = ""
    command: str = ""

    def matches(self, text: str) -> bool:
        return bool(re.search(self.pattern, text))


_CHECK = "octavo check CHECKPOINT"
_PLAN = "octavo plan CHECKPOINT --gpu NAME"
_PLUGIN = "On a CPU, install Octavo into vLLM's environment. On a GPU, see which schemes it has."

# fmt: off
KNOWN_LINES = (
    KnownLine("torchao-int-mm", "error", r"size\(0\) needs to be greater than 16",
              "torchao's int8 matmul takes no fewer than 17 rows, and vLLM gives it fewer.",
              "Convert the checkpoint, which is lossless.",
              "octavo convert CHECKPOINT -o DIR --format compressed-tensors"),
    KnownLine("marlin-int8-experts", "error", r"Supports only \{mxfp,nvfp,int\}4_w4a16 or fp8_w8a16",
              "vLLM 0.20.0 to 0.22.1 refuse 8-bit experts from GPTQ and AutoRound.",
              "Use vLLM 0.23.0 or later, which needs no patch.", "pip install 'vllm>=0.23.0'"),
    KnownLine("grouped-experts", "error", r"assert self\.group_size == -1",
              "vLLM 0.23, 0.24, 0.27 and 0.28 refuse 8-bit experts in groups.", "Use vLLM 0.29.0 or later."),
    KnownLine("int8-blackwell", "error", r"Int8 not supported on SM", "Blackwell has no int8 kernel in vLLM.",
              "Use FP8.", "octavo quantize ORIGINAL -o DIR --scheme fp8"),
    KnownLine("no-kernel", "error",
              r"Failed to find a kernel that can implement|Marlin does not support weight_bits|INC on CPU: unsupported"
              r"|No \w+ MoE backend supports|Unsupported FP8 MoE backend|scheme is not supported for the current GPU"
              r"|No compressed-tensors compatible scheme",
              "This build has no kernel for the checkpoint's scheme.", _PLUGIN, f"{_CHECK} --gpu NAME"),
    KnownLine("block-split", "error", r"is not divisible by weight quantization block_[nk]",
              "A device's share of a layer is no whole number of FP8 blocks.",
              "Use a size that the plan lists. For experts, --enable-expert-parallel also works.", _PLAN),
    KnownLine("fp8-needs-card", "error", r"quantization method \w+ is not supported for the current GPU",
              "This release refuses the checkpoint's layout on this card.", "Use the scheme that the card computes in.",
              "octavo quantize CHECKPOINT -o DIR --gpu NAME"),
    KnownLine("modelopt-layout", "error", r"Unknown ModelOpt quant algo|ModelOpt currently only supports",
              "vLLM does not load this kind of ModelOpt checkpoint.", "Make a checkpoint for vLLM from it.",
              "octavo quantize CHECKPOINT -o DIR --gpu NAME"),
    KnownLine("deprecated-format", "error", r"set `--allow-deprecated-quantization`",
              "vLLM has deprecated the checkpoint's layout.", "Add --allow-deprecated-quantization, or convert it.",
              "octavo convert CHECKPOINT -o DIR --format compressed-tensors"),
    KnownLine("cpu-static-fp8", "error", r"narrow\(\) cannot be applied to a 0-dim tensor",
              "The CPU backend fails on static FP8 with per-channel weight scales.",
              "Install Octavo into vLLM's environment, or quantize without --static."),
    KnownLine("cpu-heads", "error", r"Unsupported CPU attention configuration",
              "The CPU backend does not take this model's heads.", "Run it without vLLM.",
              "octavo run CHECKPOINT PROMPT"),
    KnownLine("fused-group", "error", r"different quantization schemes for the shards|some but not all shards"
              r"|requires consistent quant config|MoE projections need to have same",
              "Layers that vLLM fuses have different schemes.", "Find which they are.", _CHECK),
    KnownLine("tensors", "error", r"no module or parameter named|has no parameter .{0,80} for checkpoint weight"
              r"|weights were not initialized from|size mismatch|Attempted to load weight|exceeds dimension size"
              r"|assert (param_data|self\.data)\.shape == loaded_weight\.shape",
              "The checkpoint's config and tensors disagree.", "Find where.", _CHECK),
    KnownLine("damaged-file", "error", r"SafetensorError|Error while deserializing header",
              "A weight file is cut or damaged.", "Download it again. This names it.", _CHECK),
    KnownLine("tokenizer", "error", r"Couldn't instantiate the backend tokenizer|Can't load tokenizer",
              "The tokenizer's files are missing or damaged.", "Copy them from the original.", _CHECK),
    KnownLine("cache-too-small", "error", r"larger than the available KV cache memory|No available memory for the cache"
              r"|larger than the maximum number of tokens that can be stored",
              "The KV cache holds no request of the full length.", "Set the --max-model-len that fits.", _PLAN),
    KnownLine("state-blocks", "error", r"exceeds available Mamba cache", "A hybrid has fewer blocks than requests.",
              "Lower --max-num-seqs.", _PLAN),
    KnownLine("memory-in-use", "error",
              r"less than desired (GPU|CPU) memory utilization|less than requested memory for",
              "vLLM asks for more memory than is free.",
              "Stop what else uses it, or lower --gpu-memory-utilization or --kv-cache-memory-bytes."),
    KnownLine("out-of-memory", "error", r"CUDA out of memory|NPU out of memory|OutOfMemoryError",
              "Memory ran out.", "Lower --max-num-seqs or --max-model-len, or use more devices.", _PLAN),
    KnownLine("too-long", "error", r"greater than the derived max_model_len",
              "--max-model-len is beyond the model's context.", "Drop the flag."),
    KnownLine("tensor-parallel", "error",
              r"must be divisible by tensor parallel size| is not divisible by \d",
              "The model cannot be split over this many devices.", "Use a size that the plan lists.", _PLAN),
    KnownLine("architecture", "error", r"are not supported for now|Transformers does not recognize this architecture",
              "This vLLM does not have the model's architecture.", "Use a later release.", "pip install -U vllm"),
    KnownLine("bfloat16", "error", r"Bfloat16 is only supported on GPUs", "The card has no bfloat16.",
              "Add --dtype float16."),
    KnownLine("torchao-package", "error", r"Please install torchao", "vLLM reads this format only with torchao.",
              "Add that to its environment.", "pip install torchao"),
    KnownLine("fp8-cache", "error", r"FP8 KV cache (on CPU requires|is not supported)",
              "This device has no FP8 cache.", "Add --kv-cache-dtype bfloat16."),
    KnownLine("shared-library", "error", r"symbol lookup error: |error while loading shared libraries: ",
              "A native library is missing, or was built for another version of torch or CUDA.",
              "Install vLLM in a fresh environment."),
    KnownLine("port", "error", r"Address already in use", "Another program has the port.", "Choose another --port."),
    KnownLine("flags", "error", r"error: (unrecognized arguments|argument --)",
              "This release does not take one of the flags.", "Start from the planned command.", _PLAN),
    KnownLine("310p-patch", "error", r"task not supported",
              "On the 310P, the stock runtime gives w8a16 weights a layout that their matmul does not take.",
              "Use a patched runtime, or w8a8.", "octavo quantize ORIGINAL -o DIR --gpu 310P3"),
    KnownLine("310p-graphs", "error", r"(?i:error|code|ret)\D{0,24}507903\b",
              "The 310P failed to capture a graph.", "Add --enforce-eager."),
    KnownLine("310p-matmul", "error", r"QuantBatchMatmulV3.{0,200}(L0C|(?i:fail|error))|L0C.{0,80}conflict",
              "The 310P's int8 matmul failed, as is reported for some shapes.",
              "Use a later vllm-ascend, or w8a16 in a patched runtime."),

    KnownLine("kv-scales-missing", "warning", r"Using KV cache scaling factor 1\.0",
              "the checkpoint has no KV scales, so the FP8 cache clips large keys and values and blurs small ones.",
              "Drop --kv-cache-dtype, or calibrate them.",
              "octavo quantize CHECKPOINT -o DIR --kv-cache fp8"),
    KnownLine("weights-not-loaded", "warning", r"weights were not loaded from checkpoint",
              "part of the model holds random numbers.", "Find which part.", _CHECK),
    KnownLine("fp8-weight-only", "warning", r"does not have native support for FP8",
              "the model is smaller, but its matmuls stay 16-bit.", "For speed, use int8.",
              "octavo quantize CHECKPOINT -o DIR --scheme w8a8"),
    KnownLine("dtype-fallback", "warning", r"doesn't support torch\.bfloat16|Casting torch\.bfloat16 to torch\.float16",
              "a bfloat16 model runs in float16, which some models overflow.", "Check its answers."),
    KnownLine("query-scales", "warning", r"Using uncalibrated q_scale",
              "attention also rounds queries to FP8, with a scale of 1.0.",
              "Check its answers, or use a 16-bit cache."),
    KnownLine("preempted", "warning", r"is preempted by|not enough KV cache space",
              "requests are restarted because the KV cache is full.", "Lower --max-num-seqs.", _PLAN),
    KnownLine("plugin-stood-down", "warning", r"Octavo's kernels are off",
              "Octavo's plugin does not fit this vLLM, so the stock kernels run.", "Use the release that it names."),

    KnownLine("mla-warning", "note", r"compressed-tensors MLA support requires",
              "it only turns off MLA, which few models have. vLLM 0.7.1 prints it for all. It explains no failure."),
    KnownLine("query-scale-copied", "note", r"does not provide a q scaling factor", "the keys' scale is used for it."),
    KnownLine("fp8-cache-on", "note", r"Using fp8\w* data type to store kv cache", "it is printed for any FP8 cache."),
    KnownLine("padding-layers", "note", r"Add \d+ padding layers", "it costs only that share of the cache."),
    KnownLine("mamba-mode", "note", r"Mamba cache mode is set to|Prefix caching in Mamba cache|Reset SSM cache type",
              "it says how a hybrid's state is cached."),
    KnownLine("untuned-experts", "note", r"Using default MoE config", "the experts run, perhaps a little slower."),
    KnownLine("sampling-defaults", "note", r"Default (vLLM )?sampling parameters have been overridden",
              "the model's generation_config.json is in use."),
    KnownLine("optional-part", "note", r"Triton (is )?not installed|Pin memory is not supported|FlashInfer is not avail"
              r"|Custom allreduce is disabled|SymmMemCommunicator|destroy_process_group\(\) was not called",
              "it is about a part that vLLM can do without."),
    KnownLine("cpu-speed", "note",
              r"is not found in LD_PRELOAD|Failed to create oneDNN linear|Runner V2 requires Triton",
              "a fallback is used, which may be slower."),
    KnownLine("housekeeping", "note", r"The global random seed is set|doesn't allow to use `torch\.set_num_threads"
              r"|must use the `spawn` multiprocessing|Reducing Torch parallelism|Found ulimit of|\[shutdown\]"
              r"|NUMA binding: Using ",
              "it is about vLLM's own processes."),
    KnownLine("torch-notice", "note", r"is an Enum subclass and is now natively supported",
              "it is addressed to the developers of a library that vLLM imports."),
    KnownLine("eager", "note", r"Enforce eager set|Inductor compilation was disabled", "--enforce-eager was given."),
)

# The signals that end a process, by their numbers on Linux. Each pattern has the words of the shell, the kernel,
# Python's faulthandler and the supervisors. A shell pads its word with spaces before the command.
CRASHES = {
    11: KnownLine("segmentation-fault", "error",
                  r"Segmentation fault(?:$|:|  | \(core)|segmentation fault(?:  | \(core)|Segfault encountered"
                  r"|segfault at |SIGSEGV(?: received|[:)]|$| \()",
                  "Native code crashed, often because a library was built for another version of torch or CUDA.",
                  "Install vLLM in a fresh environment. PYTHONFAULTHANDLER=1 shows where it crashes."),
    4: KnownLine("illegal-instruction", "error",
                 r"Illegal instruction(?:$|:|  | \(core)|illegal hardware instruction|trap invalid opcode"
                 r"|SIGILL(?: received|[:)]|$| \()",
                 "vLLM or torch was built for instructions that this CPU lacks, such as AVX-512.",
                 "Use a build for this CPU, or build vLLM on this machine."),
    7: KnownLine("bus-error", "error",
                 r"Bus error(?:$|:|  | \(core)|bus error(?:  | \(core)|SIGBUS(?: received|[:)]|$| \()",
                 "Shared memory ran out, or a weight file changed while it was mapped.",
                 "In a container, add --ipc=host or a larger --shm-size."),
    9: KnownLine("out-of-memory", "error",
                 r"Killed(?<!\wKilled)(?:$|  |: 9)| killed  |Killed process \d|OOMKilled(?!\W+false)|oom[-_]kill(?!_)"
                 r"|OOM killer\.|Out Of Memory|SIGKILL(?:[:)]| \()",
                 "The process was killed, most often because the host or its container ran out of memory.",
                 "Raise the memory limit, or lower --max-num-seqs or --max-model-len. On a CPU, lower "
                 "--kv-cache-memory-bytes.", _PLAN),
    6: KnownLine("aborted", "error",
                 r"Aborted(?:$|  | \(core)|abort(?:  | \(core)|terminate called |Fatal Python error: |\(core dumped\)"
                 r"|SIGABRT(?: received|[:)]|$| \()|(?:free|malloc|realloc|munmap_chunk)\(\): [a-z]"
                 r"|double free or corruption|stack smashing detected|Memory access fault by GPU|' panicked at ",
                 "Native code gave up, and the lines around this one usually say why.",
                 "Run again with --enforce-eager and PYTHONFAULTHANDLER=1 to see where."),
}
DEAD_WORKER = KnownLine(
    "dead-worker", "error",
    r"died unexpectedly|core exited unexpectedly|died, exit code|died with exit code|worker died|ActorDiedError",
    "One of vLLM's processes ended without an error of its own, as when the system kills it for memory.",
    "Look for an out-of-memory kill in dmesg or the container's status. In a container, also add --ipc=host.")
TIME_LIMIT = KnownLine("time-limit", "error", r"DUE TO TIME LIMIT", "Slurm ended the job.", "Ask for a longer --time.")
FAILED_EXIT = KnownLine(
    "exit-status", "error", r"Failed with result '|CrashLoopBackOff|Back-off restarting failed|ChildFailedError",
    "The process failed, but the cause is not in this log.",
    "Give its whole output, with standard error. On Kubernetes, that is kubectl logs --previous.")
CAUSE_MISSING = KnownLine(
    "cause-missing", "error",
    r"Engine core initialization failed|WorkerProc (?:initialization )?failed|Worker failed with error|EngineDeadError"
    r"|Engine process failed to start|EngineCore (?:failed to start|encountered a fatal)|WorkerProc hit an exception"
    r"|AsyncLLM output_handler failed|got fatal signal from worker|Engine background task failed",
    "That only reports the failure of another process, and the cause is not in this log.",
    "Give the whole log, with standard error. If that is all, the system may have killed it for memory.")
EXIT_AFTER_WORK = KnownLine(
    "exit-after-work", "note", DEAD_WORKER.pattern,
    "some releases print it when a script exits, and this script had finished its prompts.")
# fmt: on

# One process's report that another has failed.
ECHO = re.compile(CAUSE_MISSING.pattern)
# These usually follow from another error, or wrap one.
VAGUE = re.compile(r"CancelledError|BrokenPipeError|EOFError|ExceptionGroup|SystemExit|RuntimeError: cancelled")

LAUNCH = re.compile(r"server version \d|non-default args: |Initializing an? (?:V\d )?LLM engine")
ENGINE_READY = re.compile(r"init engine \(profile|^Supported[ _]tasks: ")
SERVER_ERROR = re.compile(r'"POST /\S* HTTP/[\d.]+" 500')
STATISTICS = re.compile(r"Avg prompt throughput: ")
FINISHED = re.compile(r"Processed prompts: 100%|Avg latency: \d|Throughput: [\d.]+ requests/s")
# An engine core also gets SIGTERM when its server crashes, so only its SIGINT shows a request.
STOP_REQUEST = re.compile(
    r"\^C|Shutting down FastAPI HTTP server|API server: shutdown triggered|trigger received signal=SIGINT"
    r"|Gracefully [Ss]topping"
)
_SERVING = (
    r"Application startup complete|Uvicorn running on |Processed prompts: +\d"
    r'|"POST /\S* HTTP/[\d.]+" [24]|"GET /health HTTP/[\d.]+" 200'
)
PROGRESS = re.compile(
    "|".join([_SERVING, *(form.pattern for form in (LAUNCH, ENGINE_READY, STATISTICS, FINISHED, STOP_REQUEST))])
)

# How torchrun, Slurm, Docker, Kubernetes, CI, systemd and vLLM report an exit status.
_STATUS = re.compile(
    r"(?:xit ?[Cc]ode|xited with (?:code|status)|xit status|xited \(|code=exited, status|proc\(s\): \{'\w+')"
    r"[\s:=]{0,12}+(-?\d{1,3})\b|code=(?:killed|dumped), status=(\d\d?)/"
)
_STOP_SIGNALS = 2, 15  # Ctrl-C, and a supervisor's request to stop
_STOPPED = re.compile(r"^KeyboardInterrupt|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+ \*\*\*")


def _any_of(candidates: list[KnownLine]) -> re.Pattern[str]:
    """Most lines match nothing, and one search shows that sooner than many."""
    return re.compile("|".join(candidate.pattern for candidate in candidates))


_CAUSES = [known for known in KNOWN_LINES if known.level == "error"]
_REMARKS = [known for known in KNOWN_LINES if known.level != "error"]
_ENDINGS = [*CRASHES.values(), TIME_LIMIT, DEAD_WORKER, FAILED_EXIT]
_ANY_CAUSE, _ANY_REMARK, ANY_ENDING = _any_of(_CAUSES), _any_of(_REMARKS), _any_of(_ENDINGS)


def cause(text: str) -> KnownLine | None:
    """The known error that the text states."""
    return next(known for known in _CAUSES if known.matches(text)) if _ANY_CAUSE.search(text) else None


def remark(text: str) -> KnownLine | None:
    """The known warning or note that the text states."""
    return next(known for known in _REMARKS if known.matches(text)) if _ANY_REMARK.search(text) else None


def ending(text: str) -> KnownLine | None:
    """How a process ended, if the text reports that one ended badly."""
    status = _exit_status(text)
    if -status in CRASHES:
        return CRASHES[-status]
    if ANY_ENDING.search(text):
        return next(known for known in _ENDINGS if known.matches(text))
    return FAILED_EXIT if status and -status not in _STOP_SIGNALS else None


def is_stopped(text: str) -> bool:
    """Whether the text reports a process that ended because someone asked it to."""
    return bool(_STOPPED.search(text)) or -_exit_status(text) in _STOP_SIGNALS


def _exit_status(text: str) -> int:
    """As `subprocess` gives it, which is minus the number of a signal. It is 0 if the text has none."""
    if not (reported := _STATUS.search(text)):
        return 0
    status = int(reported[1]) if reported[1] else -int(reported[2])
    # A shell adds 128 to the number of a signal.
    return 128 - status if status > 128 else status
