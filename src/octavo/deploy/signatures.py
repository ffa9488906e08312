"""Lines of vLLM's logs that Octavo knows. `CHECKPOINT` and `ORIGINAL` in a command are for the user to fill in."""

from dataclasses import dataclass

from octavo.deploy.findings import Level


@dataclass(frozen=True)
class Signature:
    id: str
    level: Level  # an error is a cause of failure, a warning is a risk, and a note is harmless
    pattern: str
    meaning: str
    remedy: str = ""
    command: str = ""


_CHECK = "octavo check CHECKPOINT"
_PLAN = "octavo plan CHECKPOINT --gpu NAME"
_PLUGIN = "On a CPU, install Octavo into vLLM's environment. On a GPU, see which schemes it has."

# fmt: off
SIGNATURES = (
    Signature("torchao-int-mm", "error", r"size\(0\) needs to be greater than 16",
              "torchao's int8 product takes no fewer than 17 rows, and vLLM gives it fewer.",
              "Convert the checkpoint, which changes no code.",
              "octavo convert CHECKPOINT -o DIR --format compressed-tensors"),
    Signature("marlin-int8-experts", "error", r"Supports only \{mxfp,nvfp,int\}4_w4a16 or fp8_w8a16",
              "vLLM 0.20.0 to 0.22.1 refuse 8-bit experts from GPTQ and AutoRound.",
              "Use vLLM 0.23.0 or later, which needs no patch.", "pip install 'vllm>=0.23.0'"),
    Signature("grouped-experts", "error", r"assert self\.group_size == -1",
              "vLLM 0.23, 0.24, 0.27 and 0.28 refuse 8-bit experts in groups.", "Use vLLM 0.29.0 or later."),
    Signature("int8-blackwell", "error", r"Int8 not supported on SM", "Blackwell has no int8 kernel in vLLM.",
              "Use FP8.", "octavo quantize ORIGINAL -o DIR --scheme fp8"),
    Signature("no-kernel", "error",
              r"Failed to find a kernel that can implement|Marlin does not support weight_bits|INC on CPU: unsupported"
              r"|No \w+ MoE backend supports|Unsupported FP8 MoE backend|scheme is not supported for the current GPU"
              r"|No compressed-tensors compatible scheme",
              "This build has no kernel for the checkpoint's scheme.", _PLUGIN, f"{_CHECK} --gpu NAME"),
    Signature("cpu-static-fp8", "error", r"narrow\(\) cannot be applied to a 0-dim tensor",
              "The CPU backend fails on static FP8 with one weight scale a channel.",
              "Install Octavo into vLLM's environment, or quantize without --static."),
    Signature("cpu-heads", "error", r"Unsupported CPU attention configuration",
              "The CPU backend does not take this model's heads.", "Run it without vLLM.",
              "octavo run CHECKPOINT PROMPT"),
    Signature("fused-group", "error", r"different quantization schemes for the shards|some but not all shards"
              r"|requires consistent quant config|MoE projections need to have same",
              "Layers that vLLM fuses have different schemes.", "Find which they are.", _CHECK),
    Signature("tensors", "error", r"no module or parameter named|has no parameter .{0,80} for checkpoint weight"
              r"|weights were not initialized from|size mismatch|Attempted to load weight|exceeds dimension size"
              r"|assert (param_data|self\.data)\.shape == loaded_weight\.shape",
              "The checkpoint's config and tensors disagree.", "Find where.", _CHECK),
    Signature("damaged-file", "error", r"SafetensorError|Error while deserializing header",
              "A weight file is cut or damaged.", "Download it again. This names it.", _CHECK),
    Signature("tokenizer", "error", r"Couldn't instantiate the backend tokenizer|Can't load tokenizer",
              "The tokenizer's files are missing or damaged.", "Copy them from the original.", _CHECK),
    Signature("cache-too-small", "error", r"larger than the available KV cache memory|No available memory for the cache"
              r"|larger than the maximum number of tokens that can be stored",
              "The KV cache holds no request of the full length.", "Set the --max-model-len that fits.", _PLAN),
    Signature("state-blocks", "error", r"exceeds available Mamba cache", "A hybrid has fewer blocks than requests.",
              "Lower --max-num-seqs.", _PLAN),
    Signature("memory-in-use", "error",
              r"less than desired (GPU|CPU) memory utilization|less than requested memory for",
              "vLLM asks for more memory than is free.",
              "Stop what else uses it, or lower --gpu-memory-utilization or --kv-cache-memory-bytes."),
    Signature("out-of-memory", "error", r"(CUDA|NPU) out of memory|OutOfMemoryError|^Killed$",
              "Memory ran out.", "Lower --max-num-seqs or --max-model-len, or use more devices.", _PLAN),
    Signature("too-long", "error", r"greater than the derived max_model_len",
              "--max-model-len is beyond the model's context.", "Drop the flag."),
    Signature("tensor-parallel", "error", r"must be divisible by tensor parallel size|\d is not divisible by \d",
              "The model cannot be split over this many devices.", "Use a size that the plan lists.", _PLAN),
    Signature("architecture", "error", r"are not supported for now|Transformers does not recognize this architecture",
              "This vLLM does not have the model's architecture.", "Use a later release.", "pip install -U vllm"),
    Signature("bfloat16", "error", r"Bfloat16 is only supported on GPUs", "The card has no bfloat16.",
              "Add --dtype float16."),
    Signature("torchao-package", "error", r"Please install torchao", "vLLM reads this format only with torchao.",
              "Add that to its environment.", "pip install torchao"),
    Signature("fp8-cache", "error", r"FP8 KV cache (on CPU requires|is not supported)",
              "This device has no FP8 cache.", "Add --kv-cache-dtype bfloat16."),
    Signature("port", "error", r"Address already in use", "Another program has the port.", "Choose another --port."),
    Signature("flags", "error", r"error: (unrecognized arguments|argument --)",
              "This release does not take one of the flags.", "Start from the planned command.", _PLAN),
    Signature("310p-patch", "error", r"task not supported",
              "On the 310P, the stock runtime gives w8a16 weights a layout that their product does not take.",
              "Use a patched runtime, or w8a8.", "octavo quantize ORIGINAL -o DIR --gpu 310P3"),
    Signature("310p-graphs", "error", r"(?i)(error|code|ret)\D{0,24}507903\b", "The 310P failed to capture a graph.",
              "Add --enforce-eager."),
    Signature("310p-matmul", "error", r"QuantBatchMatmulV3.{0,200}(L0C|(?i:fail|error))|L0C.{0,80}conflict",
              "The 310P's int8 product failed, as is reported for some shapes.",
              "Use a later vllm-ascend, or w8a16 in a patched runtime."),

    Signature("kv-scales-missing", "warning", r"Using KV cache scaling factor 1\.0",
              "the checkpoint has no KV scales, so the FP8 cache clips large keys and values and blurs small ones.",
              "Drop --kv-cache-dtype, or calibrate them.",
              "octavo quantize ORIGINAL -o DIR --scheme fp8 --kv-cache fp8"),
    Signature("weights-not-loaded", "warning", r"weights were not loaded from checkpoint",
              "part of the model holds random numbers.", "Find which part.", _CHECK),
    Signature("fp8-weight-only", "warning", r"does not have native support for FP8",
              "the model is smaller, but its products stay 16-bit.", "For speed, use int8.",
              "octavo quantize ORIGINAL -o DIR --scheme w8a8"),
    Signature("dtype-fallback", "warning", r"doesn't support torch\.bfloat16|Casting torch\.bfloat16 to torch\.float16",
              "a bfloat16 model runs in float16, which some models overflow.", "Check its answers."),
    Signature("query-scales", "warning", r"Using uncalibrated q_scale",
              "attention also rounds queries to FP8, with a scale of 1.0.",
              "Check its answers, or use a 16-bit cache."),
    Signature("preempted", "warning", r"is preempted by|not enough KV cache space",
              "requests are restarted for want of cache.", "Lower --max-num-seqs.", _PLAN),
    Signature("plugin-stood-down", "warning", r"Octavo's kernels are off",
              "Octavo's plugin does not fit this vLLM, so the stock kernels run.", "Use the release that it names."),

    Signature("mla-warning", "note", r"compressed-tensors MLA support requires",
              "it only turns off MLA, which few models have. vLLM 0.7.1 prints it for all. It explains no failure."),
    Signature("query-scale-copied", "note", r"does not provide a q scaling factor", "the keys' scale is used for it."),
    Signature("fp8-cache-on", "note", r"Using fp8\w* data type to store kv cache", "it is printed for any FP8 cache."),
    Signature("padding-layers", "note", r"Add \d+ padding layers", "it costs only that share of the cache."),
    Signature("mamba-mode", "note", r"Mamba cache mode is set to|Prefix caching in Mamba cache|Reset SSM cache type",
              "it says how a hybrid's state is cached."),
    Signature("untuned-experts", "note", r"Using default MoE config", "the experts run, perhaps a little slower."),
    Signature("sampling-defaults", "note", r"Default (vLLM )?sampling parameters have been overridden",
              "the model's generation_config.json is in use."),
    Signature("optional-part", "note", r"Triton (is )?not installed|Pin memory is not supported|FlashInfer is not avail"
              r"|Custom allreduce is disabled|SymmMemCommunicator|destroy_process_group\(\) was not called",
              "it is about a part that vLLM can do without."),
    Signature("cpu-speed", "note",
              r"is not found in LD_PRELOAD|Failed to create oneDNN linear|Runner V2 requires Triton",
              "a plainer way is taken, which may be slower."),
    Signature("housekeeping", "note", r"The global random seed is set|doesn't allow to use `torch\.set_num_threads"
              r"|must use the `spawn` multiprocessing|Reducing Torch parallelism|Found ulimit of|\[shutdown\]",
              "it is about vLLM's own processes."),
    Signature("eager", "note", r"Enforce eager set|Inductor compilation was disabled", "--enforce-eager was given."),
)
# fmt: on
