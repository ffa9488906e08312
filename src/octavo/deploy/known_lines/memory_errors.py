"""Errors from running out of the device's memory, or of the KV cache."""

from octavo.deploy.known_lines.known_line import PLAN, KnownLine

_EXHAUSTED = (
    r"(?:CUDA|NPU|HIP|XPU) out of memory|OutOfMemoryError|(?:CUDA|HIP) [Ee]rror: out of memory|CUBLAS_STATUS_ALLOC_F"
    r"|Triton Error \[CUDA\]: out of memory|Cuda failure .{0,4}'out of memory"
)

# fmt: off
ERRORS = (
    KnownLine("cache-too-small", "error",
              r"larger than the available KV cache memory|larger than the maximum number of tokens that can be stored",
              "The KV cache holds no request of the full length.", "Set the --max-model-len that fits.", PLAN),
    KnownLine("cache-too-small", "error",
              r"No available memory for the cache|Not enough memory\. Please try to increase|leave no GPU memory for",
              "The weights and activations leave no memory for the KV cache.",
              "Raise --gpu-memory-utilization, lower --max-model-len, or use more devices.", PLAN,
              sglang="Raise --mem-fraction-static, or use more devices."),
    KnownLine("state-blocks", "error", r"exceeds available Mamba cache", "A hybrid has fewer blocks than requests.",
              "Lower --max-num-seqs.", PLAN),
    KnownLine("cache-full", "error", r"[Oo]ut of memory\. Try to lower your batch size",
              "The running requests filled the KV cache.", "Lower --max-num-seqs, or raise --gpu-memory-utilization."),
    KnownLine("memory-in-use", "error",
              r"less than desired (?:GPU|CPU) memory utilization|less than requested memory for"
              r"|less than the engine's budget",
              "vLLM asks for more memory than is free.",
              "Stop what else uses it, or lower --gpu-memory-utilization or --kv-cache-memory-bytes."),
    KnownLine("memory-shared", "error", r"Error in memory profiling|Error: The memory capacity is unbalanced",
              "Another process holds or released memory on the GPUs while vLLM measured it.",
              "Stop that process, or give vLLM GPUs of its own."),
    KnownLine("out-of-memory", "error", _EXHAUSTED, "The weights do not fit in the device's free memory.",
              "Use more devices with --tensor-parallel-size, or a smaller checkpoint. A shorter context does not help.",
              PLAN, frame=r", in (?:create_weights|process_weights_after_loading)\b"),
    KnownLine("out-of-memory", "error", _EXHAUSTED, "Memory ran out.",
              "Lower --gpu-memory-utilization, --max-num-seqs or --max-model-len, or use more devices.", PLAN,
              sglang="Lower --mem-fraction-static, --chunked-prefill-size or --max-running-requests, or use more "
                     "devices."),
    KnownLine("host-memory", "error",
              r"DefaultCPUAllocator: (?:can't allocate|not enough)|Error: .{0,300}Cannot allocate memory|^MemoryError"
              r"|std::bad_alloc|Too large swap space",
              "The host's memory ran out.", "Free some, or raise the container's limit."),
)
# fmt: on
