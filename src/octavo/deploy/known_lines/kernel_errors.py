"""Errors from kernels that are missing for a scheme, a shape or a device, or that fail when they run."""

from octavo.deploy.known_lines.known_line import CHECK_ON_GPU, CONVERT, PLAN, QUANTIZE, REQUANTIZE, UPGRADE, KnownLine

_OTHER_BACKEND = "Choose other kernels with --linear-backend or --moe-backend, or use a later release."

# fmt: off
ERRORS = (
    KnownLine("torchao-int-mm", "error", r"size\(0\) needs to be greater than 16",
              "torchao's int8 matmul takes no fewer than 17 rows, and vLLM gives it fewer.",
              "Convert the checkpoint, which is lossless.", CONVERT),
    KnownLine("marlin-int8-experts", "error", r"Supports only \{mxfp,nvfp,int\}4_w4a16 or fp8_w8a16",
              "vLLM 0.20.0 to 0.22.1 refuse 8-bit experts from GPTQ and AutoRound.",
              "Use vLLM 0.23.0 or later, which needs no patch.", "pip install 'vllm>=0.23.0'", vllm_only=True),
    KnownLine("grouped-experts", "error", r"assert self\.group_size == -1",
              "vLLM 0.23, 0.24, 0.27 and 0.28 refuse 8-bit experts in groups.", "Use vLLM 0.29.0 or later.",
              vllm_only=True),
    KnownLine("int8-blackwell", "error",
              r"Int8 not supported (?:on SM|for this arch)|[Ii]nt8 is not supported on (?:SM|Blackwell)"
              r"|No implemented int8_scaled_mm for current",
              "vLLM has no int8 kernel for this GPU, as on Blackwell.",
              "Use FP8.", "octavo quantize ORIGINAL -o DIR --scheme fp8"),
    KnownLine("fp8-triton", "error",
              r"type fp8e4nv not supported|fp8e4nv data type is not supported|f8e4m3nv is only supported"
              r"|_scaled_mm is only supported on CUDA devices",
              "A kernel computes in FP8, which needs compute capability 8.9. Ampere and older cards lack it.",
              "Drop any FP8 --kv-cache-dtype. If the weights are FP8, take them to int8.",
              "octavo quantize CHECKPOINT -o DIR --scheme w8a8"),
    KnownLine("block-split", "error", r"is not divisible by weight quantization block_[nk]",
              "A device's share of a layer is no whole number of FP8 blocks.",
              "Use a size that the plan lists. For experts, --enable-expert-parallel also works.", PLAN,
              sglang="Use a smaller --tp-size. For experts, --ep-size also works."),
    KnownLine("group-split", "error",
              r"size is not aligned with the quantized weight shape|divisible by group[_ ]size|must evenly divide both"
              r"|Group size \(\d+\) does not divide|size_per_partition % (?:self\.)?(?:quant_config\.)?group_size == 0",
              "A layer's width, or a device's share of it, is no whole number of quantization groups.",
              "Use a smaller --tensor-parallel-size, or --enable-expert-parallel for experts. On one device, quantize "
              "again with a group size that divides the width.", PLAN),
    KnownLine("marlin-shape", "error",
              r"not divisible by +(?:min_thread_[nk]|tile_[nk]_size|tile_size|thread_[mnk])|Invalid thread config",
              "Marlin works in tiles of 64 outputs and 128 inputs, and a layer or a device's share of it does not fit.",
              "Use a smaller --tensor-parallel-size, or --enable-expert-parallel for experts. On one device, use a "
              "scheme that the card computes in.", QUANTIZE),
    KnownLine("kernel-alignment", "error",
              r"features? size is not (?:a )?multiple of 16|stride\(\d\) % 16 == 0|shape\[\d\] % 16 == 0"
              r"|mat[12_ab]{1,2}.{0,60}(?:divisible by|multiple of) (?:8|16|32)\b|dimension of mat1 to be divisible"
              r"|Expected [nk] to be divisible by \d|MXFP8 .{0,60}divisible by",
              "The quantized matmul needs aligned widths, and a layer or a device's share of it has another.",
              "Use a smaller --tensor-parallel-size, or quantize again with that layer left in float."),
    KnownLine("fp8-needs-card", "error", r"quantization method .{1,40} is not supported for the current GPU",
              "This release refuses the checkpoint's layout on this card.", "Use the scheme that the card computes in.",
              REQUANTIZE),
    KnownLine("method-on-platform", "error", r"quantization is currently not supported in ",
              "vLLM has no kernels for this quantization method on this kind of device.",
              "Drop any --quantization, or make a checkpoint for the device.", QUANTIZE),
    KnownLine("fp4-needs-card", "error",
              r"platform does not support (?:NVFP4|w8a8 mxfp8)|(?:NVFP4|MXFP[48]).{0,60} requires? SM100"
              r"|No compiled nvfp4 |Fp4 (?:gemm|quantization) is (?:not|only) supported",
              "This kernel for a microscaled format needs a Blackwell GPU, and a build for that very GPU.",
              "Select Marlin with --linear-backend and --moe-backend, or use a scheme that the card computes in.",
              QUANTIZE),
    KnownLine("moe-backend", "error",
              r"moe_(?:runner_)?backend=\S{1,40} (?:is not supported|does not support)|Unsupported moe_runner_backend"
              r"|MoE backend \S{1,60} does not support|Unsupported runner backend",
              "The chosen kernels for the experts do not support this scheme, model or GPU.",
              "Drop --moe-backend and any variable that selects one, or choose one that the message lists."),
    KnownLine("no-kernel", "error",
              r"Failed to find a kernel that can implement|Marlin does not support \w+ ?=|INC on CPU: unsupported"
              r"|No [\w ]{1,20} MoE backends? (?:supports|available)|Unsupported \w+ MoE backend"
              r"|scheme is not supported for|No compressed-tensors compatible scheme|Unsupported FusedMoe scheme"
              r"|Unsupported num_bits = |Unsupported quantization config: bits|-bit weight quantization is supported"
              r"|Method only supports (?:4bit|int4)|For (?:FP8 |INT8 )?Fused MoE layers?, (?:we require|only)"
              r"|Fused MoE scheme is implemented only|Only symmetric quantization is supported for MoE"
              r"|block-wise quantization only supports|Unsupported (?:weight_bits|activation scheme)",
              "This build has no kernel for the checkpoint's scheme.",
              "On a CPU, install Octavo into vLLM's environment. On a GPU, see which schemes it has.", CHECK_ON_GPU,
              sglang="Use a later release, or a checkpoint in another scheme."),
    KnownLine("no-kernel", "error", r"assert (?:self\.)?quant_method is not None|layers should support quant method",
              "This release has no kernel in the checkpoint's method for one kind of layer, usually the experts.",
              "Use a later release, or a checkpoint in another scheme.", CHECK_ON_GPU),
    KnownLine("cpu-static-fp8", "error", r"narrow\(\) cannot be applied to a 0-dim tensor",
              "The CPU backend fails on static FP8 with per-channel weight scales.",
              "Install Octavo into vLLM's environment, or quantize without --static.", vllm_only=True),
    KnownLine("cpu-heads", "error", r"Unsupported CPU attention configuration",
              "The CPU backend does not take this model's heads.", "Run it without vLLM.",
              "octavo run CHECKPOINT PROMPT"),
    KnownLine("no-kernel-image", "error",
              r"no kernel image is available|No compiled \w+ for |invalid device function|hipErrorNoBinaryForGpu"
              r"|No implemented \w+ for current compute|cudaErrorNoKernelImageForDevice|Unsupported GPU architecture",
              "torch, vLLM or a kernel library was built without this kernel for the GPU's architecture.",
              "Install a build for this GPU. Blackwell needs one for CUDA 12.8 or later, and cards before Turing an "
              "older release."),
    KnownLine("missing-operator", "error", r"'_OpNamespace' '\w+' object has no attribute|Could not run '_\w+::",
              "This build lacks a compiled operator. Its extension failed to load, is older than the Python code, or "
              "does not have the operator for this device.",
              "Look for a failed import earlier in the log, and install vLLM for this device in a fresh environment."),
    KnownLine("deep-gemm", "error",
              r"Assertion error \(?\S{0,200}csrc/(?:apis|jit|utils)|DeepGEMM backend is not available"
              r"|Unknown SF transformation|Error: .{0,80}deep_?gemm\S{0,80}\.hpp",
              "DeepGEMM does not support this GPU or these scales, or cannot compile its kernels here.",
              "Set VLLM_USE_DEEP_GEMM=0. A model with sparse attention needs DeepGEMM, and so a GPU that it supports."),
    KnownLine("triton-shared-memory", "error", r"out of resource: shared memory",
              "A Triton kernel's tiles need more on-chip shared memory than this GPU has. Free memory does not help.",
              "Choose other kernels with --attention-backend or --moe-backend, or tune the experts' tiles for this GPU."
              ),
    KnownLine("kernel-dtype", "error",
              r"expected scalar type (?:Half but found BFloat16|BFloat16 but found Half)"
              r"|same dtype, but got:? (?:c10::)?(?:Half|BFloat16) (?:and|!=) (?:c10::)?(?:Half|BFloat16)",
              "A kernel got float16 and bfloat16 together. The plain AWQ and GPTQ kernels compute only in float16.",
              "Add --dtype float16, or drop --quantization so that vLLM may choose Marlin."),
    KnownLine("quantized-as-float", "error",
              r"same dtype, but got.{0,40}(?:[Cc]har|Byte|Float8_e)|not implemented for '(?:Float8_e\w+|Char)'"
              r"|Promotion for Float8 Types is not supported",
              "An 8-bit tensor reached an operation for floats, so this release does not support the quantization of "
              "that layer or cache on this path.",
              "Drop any FP8 --kv-cache-dtype. Otherwise use a later release, or leave that layer in float."),
    KnownLine("marlin-input", "error", r"unsupported .a. scalar_type|gpt_marlin_gemm only supports",
              "Marlin was given activations of a type that it does not take. Some releases do that in MLA models with "
              "FP8 weights, on cards without FP8.", "Use a 16-bit --dtype, or a later release.", UPGRADE),
    KnownLine("cutlass-input-rank", "error", r"a\.dim\(\) == 2 && b\.dim\(\) == 2",
              "The 8-bit matmul takes only matrices, and a layer, usually in a vision tower, gave it a batch of them.",
              "Use a later release, or quantize again with the tower left in float.", QUANTIZE),
    KnownLine("cutlass", "error",
              r"Error: Error Internal|[Ff]ailed to (?:initialize|run) (?:the )?cutlass|cutlass_gemm_caller\S{0,60}, "
              r"|Error: Invalid status|[Ff]ailed to initialize the TMA descriptor|Arch conditional MMA instruction",
              "CUTLASS could not launch its matmul, usually because the kernel was not built for this GPU or shape.",
              _OTHER_BACKEND),
    KnownLine("flashinfer-gpu", "error",
              r"FlashInfer requires (?:GPUs with )?sm\d|No supported CUDA architectures found"
              r"|does not support backend '\w+' with capability|TllmGen\w+.{0,200}Unsupported architecture",
              "FlashInfer has no kernel for this GPU, or its CUDA toolkit is too old to build one.",
              "Check TORCH_CUDA_ARCH_LIST and the toolkit, or choose others with --attention-backend and --moe-backend."
              ),
    KnownLine("aiter", "error", r"device_gemm with the specified compilation parameters|Error: \[aiter\] build",
              "AMD's AITER library has no kernel for this shape or GPU.", "Set VLLM_ROCM_USE_AITER=0."),
    KnownLine("fp8-cache-e5m2", "error", r"fp8_e5m2 kv-cache is not supported with",
              "vLLM does not combine this checkpoint with an E5M2 cache.",
              "Use --kv-cache-dtype fp8_e4m3, or drop the flag."),
    KnownLine("fp8-cache", "error",
              r"FP8 KV cache (?:on CPU requires|is not supported)|does not support \S{1,20} kv-cache"
              r"|[Ww]ith FP8 KV cache not yet supported|Unsupported data type of kv cache|kv_cache_dtype not supported"
              r"|--kv-cache-dtype \S+ requires|(?:Invalid|Unsupported) kv_cache_dtype|not support FP8 KV cache"
              r"|Unsupported KV cache dtype|non 1\.0 q_scale is not|query and key must have the same dtype"
              r"|Error: --kv-cache-dtype is not supported|FlashAttention .{0,30}only supports? fp16 and bf16",
              "This device or attention backend does not have the cache's type.",
              "Add --kv-cache-dtype bfloat16, or choose another --attention-backend."),
    KnownLine("kv-scheme", "error",
              r"Only support (?:per-tensor|symmetric) scaling factor|Currently supported kv cache quantization is"
              r"|Invalid strategy for compressed-tensors KV|KV-cache scale expects a scalar",
              "vLLM does not take KV-cache scales of this kind.",
              "Calibrate one symmetric FP8 scale for each tensor.", "octavo quantize ORIGINAL -o DIR --kv-cache fp8"),
    KnownLine("attention-backend", "error",
              r"No valid (?:attention|MLA prefill) backend|Selected backend \S+ is not valid|Invalid attention backend"
              r"|Error: .{0,60}[Hh]ead[ _](?:size|dim\w*) .{0,40}not (?:be )?supported|not support attention sinks"
              r"|Sparse Attention is not supported"
              r"|Sinks are only supported|FlashAttention only supports Ampere|FlashAttention v3 Backend requires"
              r"|No operator found for `memory_efficient|build does not support (?:headdim|tanh)"
              r"|Attention .{0,30}is only supported on SM|FA[23] is only supported on devices",
              "The attention backend does not support this combination of GPU, model and cache.",
              "Drop --attention-backend and --kv-cache-dtype, or choose a backend that this GPU has."),
    KnownLine("graph-capture", "error",
              r"operation not permitted when stream is capturing|operation failed due to a previous error during capt"
              r"|Exception: Capture cuda graph failed",
              "An operation failed while a CUDA graph was being captured.", "Add --enforce-eager.", secondary=True),
    KnownLine("torch-compile", "error", r"torch\._dynamo\.exc\.(?:Unsupported|UserError)|ConstraintViolationError",
              "torch.compile cannot trace this model with this quantization method.", "Add --enforce-eager.",
              sglang="Drop --enable-torch-compile, and add --disable-prefill-cuda-graph."),
    KnownLine("triton-compiler", "error", r"PassManager::run failed|LLVM ERROR: ",
              "Triton's compiler failed on a kernel for this GPU, as it often does on Volta and Turing.",
              "Choose other kernels with --attention-backend or --moe-backend, or use a later release.", UPGRADE),
    KnownLine("kernel-fault", "error",
              r"an illegal (?:memory access|instruction) was encountered|unspecified launch failure"
              r"|CUDA error: misaligned address|device-side assert triggered",
              "A GPU kernel faulted, which is a bug in it or in its input. Kernels run asynchronously, so the frame "
              "may be that of a later call.",
              "Run with CUDA_LAUNCH_BLOCKING=1 and --enforce-eager to find the kernel, and then choose another with "
              "--attention-backend, --moe-backend or --linear-backend."),
)
# fmt: on
