"""Warnings that are a risk, and notices that are harmless."""

from octavo.deploy.known_lines.known_line import CHECK, PLAN, KnownLine
from octavo.deploy.target import TESTED

# fmt: off
REMARKS = (
    KnownLine("kv-scales-missing", "warning", r"Using KV cache scaling factor 1\.0|FP8 KV cache but no scaling factors",
              "the checkpoint has no KV scales, so the FP8 cache clips large keys and values and blurs small ones.",
              "Drop --kv-cache-dtype, or calibrate them.",
              "octavo quantize CHECKPOINT -o DIR --kv-cache fp8"),
    KnownLine("weights-not-loaded", "warning", r"weights were not loaded from checkpoint",
              "part of the model holds random numbers.", "Find which part.", CHECK),
    KnownLine("weights-skipped", "warning", r"Parameter \S+ not found in params_dict",
              "a tensor of the checkpoint was skipped, so its layer may answer wrongly.", "Find why.", CHECK),
    KnownLine("fp8-weight-only", "warning", r"does not have native support for FP8",
              "the model is smaller, but its matmuls stay 16-bit.", "For speed, use int8.",
              "octavo quantize CHECKPOINT -o DIR --scheme w8a8"),
    KnownLine("dtype-fallback", "warning", r"doesn't support torch\.bfloat16|Casting torch\.bfloat16 to torch\.float16",
              "a bfloat16 model runs in float16, which some models overflow.", "Check its answers."),
    KnownLine("query-scales", "warning", r"Using uncalibrated q_scale",
              "attention also rounds queries to FP8, with a scale of 1.0.",
              "Check its answers, or use a 16-bit cache."),
    KnownLine("preempted", "warning", r"is preempted by|not enough KV cache space|KV cache pool is full\. Retract",
              "requests are restarted because the KV cache is full.", "Lower --max-num-seqs.", PLAN),
    KnownLine("plugin-stood-down", "warning", r"Octavo's kernels are off",
              "Octavo's plugin does not fit this vLLM, so the stock kernels run.",
              f"Use vLLM {TESTED}, or a later Octavo."),

    KnownLine("mla-warning", "note", r"compressed-tensors MLA support requires",
              "it only turns off MLA, which few models have. vLLM 0.7.1 prints it for all. It explains no failure."),
    KnownLine("query-scale-copied", "note", r"does not provide a q scaling factor", "the keys' scale is used for it."),
    KnownLine("fp8-cache-on", "note", r"Using fp8\w* data type to store kv cache", "it is printed for any FP8 cache."),
    KnownLine("padding-layers", "note", r"Add \d+ padding layers", "it costs only that share of the cache."),
    KnownLine("mamba-mode", "note", r"Mamba cache mode is set to|Prefix caching in Mamba cache|Reset SSM cache type",
              "it says how a hybrid's state is cached."),
    KnownLine("untuned-experts", "note", r"Using default MoE (?:kernel )?config",
              "the experts run, perhaps a little slower."),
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
    KnownLine("other-models", "note", r"Ignore import error when loading",
              "it is about another architecture's code, unless it names this model's."),
)
# fmt: on
