"""Errors that are known by their form or by the code that raised them. Any more specific entry comes first."""

from octavo.deploy.known_lines.known_line import CHECK, CHECK_ON_GPU, UPGRADE, KnownLine

# These match only the innermost frame, which is the last line.
_IN_METHOD = r"(?:quantization|kernels/linear)/[\w/]+\.py:\d+.*$"
_IN_EXPERTS = r"(?:fused_moe|layers/moe)/[\w/]+\.py:\d+.*$"
_IN_MATMUL = r"(?:linear|layers/utils|unquant|_custom_ops)\.py:\d+"
_REFUSAL = (
    r"^(?:NotImplementedError|(?:Value|Assertion|Runtime)Error.{0,300}"
    r"(?i:not (?:yet |currently |be )?support|unsupported|only support|supported only|is supported|require))"
)
_MISMATCH = (
    r"^AssertionError|must match the (?:size|existing size)|is invalid for input of size|shapes cannot be multiplied"
    r"|^IndexError|values to unpack"
)
_OTHER_SCHEME = "If the check finds no fault, use a later release, or a checkpoint in another scheme."

# fmt: off
ERRORS = (
    KnownLine("quantization-config", "error",
              r"KeyError: '(?:quant_method|config_groups|weight_block_size|input_activations|weights|targets|bits"
              r"|group_size|activation_scheme|quant_algo|quantization)'",
              "The quantization config lacks a field that this release reads.",
              "Drop any --quantization that the config does not name, or use a later release.", CHECK),
    KnownLine("kernel-operands", "error",
              r"Expected [\w.()]{1,40}(?:dtype|scalar_type)\(\) == |Expected \w{1,20}scales?\.\w+\("
              r"|Invalid scaling conf|Only multiplication of row-major|Expected out tensor to have dtype"
              r"|must have dtype BF16|Error: (?:[AB]|b_\w{1,20}) is not (?:contiguous|on GPU)|size_k must divisible"
              r"|BLOCK_SIZE_K // group_size must",
              "A quantized kernel got weights, scales or activations of a type or layout that it does not take. "
              "Usually this build has no kernel for the scheme on this GPU, and has fallen back on another's.",
              "Use a later release, or choose other kernels with --linear-backend or --moe-backend.", CHECK_ON_GPU),
    KnownLine("cublas", "error", r"CUBLAS_STATUS_(?:NOT_SUPPORTED|INVALID_VALUE|ARCH_MISMATCH)",
              "cuBLAS has no kernel for this type and shape on this GPU, or its library is not the one that torch was "
              "built with.",
              "Take other CUDA installations off LD_LIBRARY_PATH. If it remains, choose another --linear-backend."),
    KnownLine("cublas", "error", r"CUBLAS_STATUS_(?:NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR)",
              "cuBLAS failed, usually for lack of free memory or after an earlier kernel had faulted.",
              "Lower --gpu-memory-utilization. If it remains, find the kernel with CUDA_LAUNCH_BLOCKING=1.",
              secondary=True),
    KnownLine("kernel-launch", "error", r"(?:CUDA error|Error \[CUDA\]): invalid (?:configuration )?argument",
              "A kernel was launched with a size that the GPU refuses, as happens with an empty or very large batch.",
              "Lower --max-num-seqs, or find the kernel with CUDA_LAUNCH_BLOCKING=1 and choose another backend.",
              secondary=True),
    KnownLine("not-finite", "error",
              r"probability tensor contains either|Out of range float values are not JSON|NaN in the logits",
              "The model's output is not finite. Either a scale is broken, or the activations overflow float16.",
              "If the check finds no fault, use --dtype bfloat16, and drop any FP8 --kv-cache-dtype.", CHECK),
    KnownLine("token-ids", "error",
              r"Token id \d+ is out of vocabulary|out of range integral type conversion attempted"
              r"|'NoneType' object cannot be converted to 'PyString'",
              "A token is not in the tokenizer. Either the tokenizer is another model's, or the output is garbage and "
              "has chosen a padding row.", "Compare the tokenizer with the original's, and check the weights.", CHECK),
    KnownLine("tensor-placement", "error", r"Expected all tensors to be on the same device|out of meta tensor; no data",
              "A tensor was not loaded onto the device. Offloading does not work with every quantization method.",
              "Drop any --cpu-offload-gb. Otherwise look for a tensor that the checkpoint lacks.", CHECK),
    KnownLine("packed-as-float", "error", r"shapes cannot be multiplied|complex dtype can require gradients",
              "A layer that was built as float got a packed or 8-bit weight, so the config or this release leaves out "
              "a layer that the checkpoint has quantized.", _OTHER_SCHEME, CHECK, frame=_IN_MATMUL),
    KnownLine("expert-parallel", "error", r"EPLB (?:is )?not supported for|Expert Parallelism is not supported for",
              "This release cannot place or balance whole experts in this quantization method.",
              "Drop --enable-expert-parallel and its load balancing, or use a later release.", UPGRADE),
    KnownLine("method-refuses", "error", _REFUSAL,
              "The code of the checkpoint's quantization method refuses this combination of scheme, layer, device and "
              "flags.", _OTHER_SCHEME, CHECK_ON_GPU, frame=_IN_METHOD),
    KnownLine("experts-refused", "error", _REFUSAL,
              "The kernels that were chosen for the experts refuse this combination of scheme, model and device.",
              "Choose others with --moe-backend, or use a later release.", CHECK_ON_GPU, frame=_IN_EXPERTS),
    KnownLine("method-mismatch", "error", rf"{_MISMATCH}|'NoneType' object",
              "The code of the quantization method met a layer whose shape or settings it does not expect.",
              f"Try a smaller --tensor-parallel-size. {_OTHER_SCHEME}", CHECK_ON_GPU,
              frame=f"{_IN_METHOD}|{_IN_EXPERTS}"),
    KnownLine("engine-bug", "error",
              r"^(?:TypeError: \S{1,200}\(\) (?:got an unexpected keyword|got multiple values|missing \d+ required"
              r"|takes \d)|NameError: name '\w+' is not defined|UnboundLocalError: )",
              "One part of vLLM calls another wrongly. That is a bug in this release's code for the model or its "
              "scheme, or a plugin or library of another release, and no fault of the weights.",
              "Use another release, with the packages that it requires.", UPGRADE, frame=r"vllm|sglang"),
    KnownLine("compilation", "error", r"torch\._inductor\.exc\.\w+|BackendCompilerFailed",
              "torch.compile failed on this model.", "Add --enforce-eager, or clear its cache and try again.",
              sglang="Drop --enable-torch-compile.", secondary=True),
)
# fmt: on
