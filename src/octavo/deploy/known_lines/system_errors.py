"""Errors from drivers, compilers, packages, and the links between processes."""

from octavo.deploy.known_lines.known_line import KnownLine

_FRESH = "Install vLLM in a fresh environment, with the versions that it requires."
_ENGINE_PACKAGES = (
    r"(?:vllm|sglang|sgl_kernel|torch|transformers|triton|flashinfer|compressed_tensors|huggingface_hub|deep_gemm"
    r"|flash_attn|xformers|xgrammar|mistral_common|numpy|cutlass|aiter)"
)

# fmt: off
ERRORS = (
    KnownLine("driver-too-old", "error",
              r"PTX was compiled with an unsupported toolchain|Error: The NVIDIA driver on your system is too old"
              r"|driver version is insufficient for CUDA|unsatisfied condition: cuda>=|device kernel image is invalid",
              "The driver is older than the CUDA that this build was made with.",
              "Update the driver, or install a build for an older CUDA. On a datacenter GPU, cuda-compat also works, "
              "with VLLM_ENABLE_CUDA_COMPATIBILITY=1.",
              sglang="Update the driver, or install a build for an older CUDA."),
    KnownLine("driver-mismatch", "error",
              r"unsupported display driver / cuda driver|forward compatibility was attempted"
              r"|Driver/library version mismatch",
              "The CUDA library that was loaded does not belong to the running driver.",
              "Take cuda-compat off the library path. After a driver update, reboot."),
    KnownLine("fabric-manager", "error", r"[Ee]rror 802: system not yet initialized",
              "The GPUs' NVSwitch fabric is not up.", "Start nvidia-fabricmanager, in the driver's version."),
    KnownLine("no-device", "error",
              r"Failed to infer device type|Error: No (?:CUDA|HIP) GPUs are available|Error: Found no NVIDIA driver"
              r"|Error: .{0,40}libcuda\.so[.\d]*: cannot open|Error: .{0,40}no CUDA-capable device|Device string must "
              r"not be empty|Error: No accelerator \(|Torch not compiled with CUDA|could not select device driver"
              r"|Error: CUDA unknown error - |No supported device detected",
              "vLLM sees no device of the kind that it was built for.",
              "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and in Docker add --gpus all. Other devices and CPUs need "
              "their own builds."),
    KnownLine("too-few-devices", "error",
              r"invalid device ordinal|larger than the number of available GPUs|Cannot provide a placement group"
              r"|Error: The number of required \w+ exceeds|Current node has no \w+ available|Duplicate GPU detected"
              r"|local rank \d+ is out of bounds|less than or equal to the number of visible devices",
              "The parallel sizes ask for more devices than vLLM can see.",
              "Lower --tensor-parallel-size, or make more devices visible."),
    KnownLine("device-busy", "error", r"device\(s\) is/are busy or unavailable|devices are busy or unavailable",
              "Another process has the GPU in exclusive mode, or the GPU has failed.", "Look at nvidia-smi."),
    KnownLine("device-fault", "error", r"uncorrectable (?:ECC|NVLink) error",
              "The GPU reported a hardware fault.", "Look for Xid lines in dmesg, and use another GPU."),
    KnownLine("toolkit-too-old", "error",
              r"Unsupported gpu architecture '|is not defined for option 'gpu-name'|Unsupported \.version \d",
              "The CUDA compiler that builds kernels at run time is too old for this GPU.",
              "Install a later CUDA toolkit, and point CUDA_HOME at it and TRITON_PTXAS_PATH at its ptxas."),
    KnownLine("no-nvcc", "error",
              r"Could not find nvcc|nvcc: (?:command )?not found|No such file or directory: '\S{0,200}(?:nvcc|ninja)'"
              r"|nvcc: No such file|CUDA_HOME environment variable is not set|Could not find CUDA installation"
              r"|fatal error: (?:cu|nv)\S{0,40}: No such file|Ninja is required to load",
              "Kernels are compiled at run time, and the CUDA toolkit or ninja is missing or incomplete.",
              "Install both and set CUDA_HOME, or install flashinfer-jit-cache, which has FlashInfer's kernels built."),
    KnownLine("no-compiler", "error",
              r"Failed to find C compiler|Python\.h: No such file|InvalidCxxCompiler|cannot find -lcuda"
              r"|Command '\['\S{0,200}(?:gcc|cc|clang)', '\S{0,200}(?:main|cuda_utils|launcher)\.c'",
              "Triton and torch compile helpers at run time, which needs a C compiler, Python's headers and libcuda.",
              "Install build-essential and this Python's python3-dev, and check that libcuda.so is on the path."),
    KnownLine("jit-build", "error", r"Ninja build failed|Error building extension|Command '\['ninja', ",
              "A kernel that is compiled at run time did not build. The compiler's own message is near this line.",
              "Point CUDA_HOME at a toolkit of torch's CUDA version, and clear ~/.cache/flashinfer. If the compiler "
              "was killed, lower MAX_JOBS.", secondary=True),
    KnownLine("torchao-package", "error", r"Please (?:install torchao|use torchao version)",
              "vLLM reads this format only with a recent torchao.", "Add that to its environment.",
              "pip install -U torchao"),
    KnownLine("shared-library", "error",
              r"symbol lookup error: |error while loading shared libraries: |Error: .{0,300}undefined symbol: "
              r"|(?:Import|OS)Error: .{0,300}(?:cannot open shared object file|version `\w+_[\d.]+' not found)"
              r"|operator torchvision::nms does not exist|Could not load any common_ops library",
              "A native library is missing, or was built for another version of torch or CUDA.", _FRESH),
    KnownLine("not-built", "error", r"ModuleNotFoundError: No module named 'vllm\._(?:moe_)?C",
              "vLLM's compiled extension is missing, as when Python imports a source folder that was not built.",
              "Run from outside the source folder, or install a build for this device."),
    KnownLine("package-versions", "error",
              rf"ImportError: cannot import name '\w+' from '{_ENGINE_PACKAGES}|numpy\.dtype size changed"
              rf"|ModuleNotFoundError: No module named '{_ENGINE_PACKAGES}\w*\.|version is wrong\. Please install"
              rf"|AttributeError: module '{_ENGINE_PACKAGES}[\w.]*' has no attribute|does not match flashinfer version"
              r"|is installed with version \S+ which is less than|is required for a normal functioning of this module",
              "The installed packages are of releases that do not fit one another.", _FRESH),
    KnownLine("needs-vllm", "error",
              r"requires some operators from vllm|name '(?:WNA16_SUPPORTED_BITS|scalar_types)' is not defined"
              r"|vllm is not installed, to use",
              "This release takes the kernels for the checkpoint's scheme from the vllm package, which is missing.",
              "Use a later release, or install the vllm that this one names."),
    KnownLine("missing-package", "error",
              r"ModuleNotFoundError: No module named|Error: .{0,200}[Pp]lease install |PackageNotFoundError"
              r"|requires the following packages that were not found|is not installed.{0,120}pip install",
              "A package that this model or method needs is not in vLLM's environment.",
              "Install the one that the message names."),
    KnownLine("virtual-gpu", "error",
              r"NVML_SUCCESS == r INTERNAL ASSERT|UVA is not available|CUDA error: operation not supported"
              r"|invalid literal for int\(\) with base 10: '(?:GPU|MIG)-",
              "vLLM uses a feature that a MIG slice, a virtual GPU or WSL lacks. On a slice, the NVML assertion "
              "usually hides a lack of memory.",
              "Select devices by number, lower --gpu-memory-utilization, or use a whole GPU."),
    KnownLine("process-limit", "error", r"\[Errno 24\] Too many open files|Error: can't start new thread",
              "The process reached the system's limit on files or threads.",
              "Raise it with ulimit, or in Docker with --ulimit and --pids-limit."),
    KnownLine("port", "error", r"[Aa]ddress already in use|EADDRINUSE", "Another program has the port.",
              "Choose another --port."),
    KnownLine("shared-memory", "error",
              r"Error while (?:creating|attaching to) shared memory segment|/dev/shm.{0,200}No space left"
              r"|Insufficient space in /dev/shm",
              "/dev/shm is too small for the workers.", "In a container, add --ipc=host or a larger --shm-size."),
    KnownLine("custom-all-reduce", "error",
              r"custom_all_reduce\w*\.cuh:\d+ '|peer access is not supported between",
              "The custom all-reduce needs peer access between the GPUs, and it failed.",
              "Add --disable-custom-all-reduce."),
    KnownLine("network-interface", "error",
              r"Gloo connectFullMesh failed|Unable to find address for: |client socket has timed out after"
              r"|Timed out after \d+ seconds waiting for clients|no socket interface found",
              "The ranks could not reach one another.",
              "Check that every rank started and has the right address, and set NCCL_SOCKET_IFNAME and "
              "GLOO_SOCKET_IFNAME."),
    KnownLine("nccl", "error",
              r"NCCL error.{0,200}(?:unhandled (?:system|cuda) error|internal error|invalid usage)"
              r"|nccl(?:System|UnhandledCuda|Internal)Error",
              "NCCL could not connect the GPUs. The usual causes are too little shared memory, broken peer access and "
              "a driver that is too old.",
              "Set NCCL_DEBUG=INFO to see which. In a container, add --ipc=host. Then try NCCL_P2P_DISABLE=1.",
              secondary=True),
    KnownLine("peer-lost", "error",
              r"gloo\S{0,200}\].{0,40}Connection (?:closed|reset) by peer|ncclRemoteError|remote process exited",
              "Another rank ended first, and this one lost its connection.", "Read that rank's log for the cause.",
              secondary=True),
    KnownLine("start-timeout", "error", r"Timed out waiting for (?:new )?engine core processes to start",
              "The engine took longer to load than the server waits.", "Raise VLLM_ENGINE_READY_TIMEOUT_S.",
              vllm_only=True, secondary=True),
    KnownLine("hang", "error",
              r"Watchdog caught collective operation timeout|RPC call to \w+ timed out|[Ww]atchdog timeout \("
              r"|Engine iteration timed out",
              "A worker did not finish a step in time. It hung in a kernel or a collective, or was still compiling.",
              "Try --enforce-eager, --disable-custom-all-reduce and NCCL_P2P_DISABLE=1 to find which. For slow "
              "compiling, raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS.", secondary=True,
              sglang="Try --disable-custom-all-reduce and NCCL_P2P_DISABLE=1. For slow compiling, raise "
                     "--watchdog-timeout."),
)
# fmt: on
