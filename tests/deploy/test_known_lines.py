"""What the log reader says of each kind of error. The logs are model-written, around the engines' own messages."""

import re
import time

import pytest
from damage import finding, ids
from vllm_logs import CORE, ECHO, ERROR, INFO, WARNING, traceback

from octavo.deploy.known_lines import endings, lookup, remarks
from octavo.deploy.vllm import logs

STAMP, RANK = "[2026-12-25 10:00:00] ", "[2026-12-25 10:00:01 DP0 TP1] "
SGLANG_LAUNCH = [
    f"{STAMP}server_args=ServerArgs(model_path='x', tp_size=2)",
    f"{RANK}Ignore import error when loading sglang.srt.models.y: cannot import name 'Y' from 'transformers'",
    f"{RANK}Load weight end. type=LlamaForCausalLM, avail mem=14.15 GB, mem usage=8.28 GB.",
    f"{RANK}max_total_num_tokens=83516, chunked_prefill_size=8192",
    f"{STAMP}INFO:     Application startup complete.",
]
SGLANG_READY = f"{STAMP}The server is fired up and ready to roll!"
SIGQUIT = f"{STAMP}Received sigquit from a child process. It usually means the child failed."
READY = "INFO:     Application startup complete."
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."

ERRORS = {
    "gated-repo": "OSError: You are trying to access a gated repo.",
    "hub-unreachable": "OSError: We couldn't connect to 'https://huggingface.co' to load the files",
    "model-not-found": "HFValidationError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/m/x'",
    "gguf": "ValueError: GGUF model with architecture abc is not supported yet.",
    "gguf-plugin": "OSError: It looks like the config file at 'm.gguf' is not a valid JSON file.",
    "missing-file": "RuntimeError: Cannot find any model weights with `/m`",
    "remote-code": "ValueError: The repository m contains custom code which must be executed to load the model.",
    "tokenizer-version": "ValueError: Tokenizer class TokenizersBackend does not exist",
    "config-version": "AttributeError: 'AbcConfig' object has no attribute 'rope_theta'",
    "quantization-flag": "ValueError: Quantization method specified in the model config (fp8) does not match the "
    "quantization method specified in the `quantization` argument (awq).",
    "not-quantized": "ValueError: Cannot find the config file for gptq",
    "unknown-method": "ValueError: Unknown quantization method: exl3. Must be one of ['awq'].",
    "bitsandbytes-plugin": "ValueError: Unknown quantization method: bitsandbytes. Must be one of ['awq'].",
    "quantization-config": "ValidationError: 2 validation errors for VllmConfig\nzp_dtype\n  Extra inputs are not",
    "unmatched-layer": "ValueError: Unable to find matching target for lm_head in the compressed-tensors config.",
    "kv-scale-names": "KeyError: 'layers.3.self_attn.k_scale'",
    "quantized-tensor": "KeyError: 'layers.3.mlp.experts.w2_weight_scale_inv'",
    "tensors": "KeyError: 'layers.3.mlp.down_proj.weight'",
    "float-weight": "AttributeError: 'RowParallelLinear' object has no attribute 'weight'. Did you mean: 'qweight'?",
    "layer-attribute": "AttributeError: 'FusedMoE' object has no attribute 'orig_dtype'",
    "fp8-triton": 'CompilationError: at 1:0:\ndef kernel(\n^\nValueError("type fp8e4nv not supported in this arch")',
    "group-split": "ValueError: The input size is not aligned with the quantized weight shape.",
    "marlin-shape": "RuntimeError: size_n = 1000 is not divisible by tile_n_size = 64",
    "no-kernel-image": "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    "missing-operator": "AttributeError: '_OpNamespace' '_C' object has no attribute 'gptq_marlin_repack'",
    "deep-gemm": "RuntimeError: Assertion error (/src/csrc/apis/gemm.hpp:9): Unsupported architecture",
    "triton-shared-memory": "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376",
    "fp8-cache": "NotImplementedError: FlashAttention does not support fp8 kv-cache on this device.",
    "attention-backend": "ValueError: No valid attention backend found for cuda with head_size=72.",
    "kernel-fault": "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
    "float16": "ValueError: The model type 'gemma3' does not support float16. Reason: Numerical instability.",
    "method-dtype": "ValueError: torch.bfloat16 is not supported for quantization method awq. Supported dtypes: []",
    "chat-template": "ValueError: As of transformers v4.44, default chat template is no longer allowed",
    "parser": "KeyError: 'invalid tool call parser: abc (chose from { hermes })'",
    "lora-rank": "ValueError: LoRA rank 64 is greater than max_lora_rank 16.",
    "driver-too-old": "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain.",
    "no-nvcc": "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist",
    "no-compiler": "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.",
    "shared-library": "ImportError: /env/vllm/_C.abi3.so: undefined symbol: _ZN3c10",
    "package-versions": "ImportError: cannot import name 'Abc' from 'transformers.utils' (/env/utils.py)",
    "missing-package": "ModuleNotFoundError: No module named 'timm'",
    "nccl": "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)",
    "kernel-operands": "RuntimeError: Expected a.dtype() == torch::kInt8 to be true, but got false.",
    "cublas": "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmul()`",
    "not-finite": "ValueError: Out of range float values are not JSON compliant: nan",
    "engine-bug": "TypeError: Method.apply() got an unexpected keyword argument 'bias'",
    "virtual-gpu": "RuntimeError: UVA is not available",
    "ascend-flag": "KeyError: 'layers.0.mlp.down_proj.deq_scale'",
    "ascend-environment": "OSError: libatb.so: cannot open shared object file: No such file or directory",
}


@pytest.fixture
def read(tmp_path):
    def run(lines):
        (tmp_path / "log").write_text("\n".join(lines))
        return logs.read(tmp_path / "log")

    return run


def raised_in(file, function, code, error):
    frame = f'  File "/env/site-packages/vllm/{file}", line 7, in {function}'
    return [*traceback(error)[:5], frame, f"    {code}", error]


def sglang_crash(error):
    heading, *rest = traceback(error)
    return [*SGLANG_LAUNCH, f"{RANK}Scheduler hit an exception: {heading}", *rest, "", SIGQUIT]


@pytest.mark.parametrize("expected", ERRORS)
def test_each_kind_is_named_once(read, expected):
    error = ERRORS[expected]
    lines = [*traceback(error, CORE + ERROR), *traceback(error, CORE), *traceback(ECHO)]
    assert ids(read(lines)) == [expected]


@pytest.mark.parametrize(
    ("file", "function", "code", "error", "expected"),
    [
        ("linear.py", "weight_loader", "assert a.shape[0] == size", "AssertionError", "tensors"),
        ("linear.py", "forward", "assert a.shape[0] == size", "AssertionError", "root-cause"),
        ("layer.py", "_load_w13", "a.copy_(b)", "RuntimeError: a (2) must match the size of tensor b (4)", "tensors"),
        ("rope.py", "forward", "a * b", "RuntimeError: a (2) must match the size of tensor b (4)", "root-cause"),
        ("abc_mtp.py", "load_weights", "params[name]", "KeyError: 'layers.9.eh_proj.weight_scale'", "draft-weights"),
        ("config.py", "get", "self.quant_description[name]", "KeyError: 'lm_head.weight'", "ascend-description"),
        ("layers/quantization/abc.py", "create", "raise", "NotImplementedError: Only SiLU", "method-refuses"),
        ("layers/fused_moe/abc.py", "apply", "raise", "ValueError: A bias is not supported", "experts-refused"),
        ("layers/rotary.py", "apply", "raise", "ValueError: A bias is not supported", "root-cause"),
        ("layers/quantization/abc.py", "create", "assert a == b", "AssertionError", "method-mismatch"),
        (
            "layers/linear.py",
            "apply",
            "f(x)",
            "RuntimeError: mat1 and mat2 shapes cannot be multiplied",
            "packed-as-float",
        ),
        ("abc.py", "__init__", "assert self.total_num_heads % tp_size == 0", "AssertionError", "tensor-parallel"),
    ],
)
def test_the_frame_decides_what_an_error_means(read, file, function, code, error, expected):
    lines = raised_in(file, function, code, error)
    unindented = [line.strip() for line in lines]
    by_ray = [f"(Worker pid=1) {line} [repeated 3x across cluster]" for line in lines]
    echoed = [
        f"{ERROR}{error.partition(': ')[2]}",
        *lines,
        *traceback(f"RuntimeError: Worker failed with error '{error}'"),
    ]
    for pasted in lines, unindented, unindented[-3:], by_ray, echoed:
        assert ids(read(pasted)) == [expected]


def test_weights_that_do_not_fit_are_told_from_a_batch_that_does_not(read):
    loading = finding(read(raised_in("fp8.py", "create_weights", "torch.empty(", OOM)), "out-of-memory")
    serving = finding(read(traceback(OOM)), "out-of-memory")
    assert "--max-model-len" in serving["remedy"] and "--max-model-len" not in loading["remedy"]


def test_a_secondary_error_yields_to_any_other(read):
    lost = traceback("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer", "[rank1]: ")
    assert ids(read(lost)) == ["peer-lost"]
    assert ids(read([*lost, *traceback(OOM, "[rank0]: ")])) == ["out-of-memory"]
    assert "unheard of" in finding(read([*lost, *traceback("TypeError: unheard of")]), "root-cause")["message"]
    optional = "ModuleNotFoundError: No module named 'extras'"
    assert ids(read([optional, *traceback("TypeError: unheard of")])) == ["root-cause"]


def test_an_sglang_start(read):
    result = read([*SGLANG_LAUNCH, SGLANG_READY])
    assert (result["outcome"], result["engine"], ids(result, "note")) == ("started", "sglang", ["other-models"])
    assert result["logged"] == {"weights_gib": 8.28, "kv_tokens": 83516}
    assert "ends before SGLang has started" in finding(read(SGLANG_LAUNCH), "no-start")["message"]


def test_an_sglang_failure_is_answered_with_its_own_flags(read):
    for wrapped in sglang_crash(OOM), [f"sglang-1  | {line}" for line in sglang_crash(OOM)]:
        result = read(wrapped)
        cause = finding(result, "out-of-memory")
        assert ids(result) == ["out-of-memory"] and "--mem-fraction-static" in cause["remedy"]
        assert cause["command"].endswith("--engine sglang")
    unknown = finding(read(sglang_crash("TypeError: unheard of")), "root-cause")
    assert "does not know" in unknown["remedy"] and unknown["command"].endswith("--engine sglang")
    assert ids(read(sglang_crash(ERRORS["bitsandbytes-plugin"]))) == ["unknown-method"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (SIGQUIT, "cause-missing"),
        (f"{STAMP}Subprocess scheduler_0 (pid=7) crashed with exit code -11. Triggering SIGQUIT", "segmentation-fault"),
        (f"{RANK}Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)", "hang"),
        (
            "RuntimeError: Rank 0 scheduler died during initialization (exit code: 1). If exit code is -9 (SIGKILL), a",
            "dead-worker",
        ),
    ],
)
def test_how_sglang_reports_a_lost_process(read, line, expected):
    assert ids(read([*SGLANG_LAUNCH, line])) == [expected]


def test_sglang_outlives_a_requests_error_but_not_its_schedulers(read):
    served = f'{STAMP}INFO:     127.0.0.1:5 - "POST /generate HTTP/1.1" 200 OK'
    refused = [f"{STAMP}Error in request: too long", *traceback("ValueError: too long")]
    assert read([*SGLANG_LAUNCH, SGLANG_READY, *refused, served])["outcome"] == "started"
    assert read([*sglang_crash("ValueError: too long")[:-1], served])["outcome"] == "failed"


def test_no_advice_for_sglang_has_vllms_flags():
    vllms = re.compile(r"vLLM|VLLM_|--max-model-len|--max-num-seqs|--gpu-memory|--enforce-eager")
    for known in *lookup.ERRORS, *remarks.REMARKS, *endings.CRASHES.values():
        reworded = known.for_engine("SGLang")
        assert known.vllm_only or not vllms.search(f"{reworded.meaning} {reworded.remedy} {reworded.command}"), known.id


@pytest.mark.parametrize("first", ["libtcmalloc is not found in LD_PRELOAD.", "Something new:"])
def test_a_warnings_later_lines_belong_to_its_first(read, first):
    other = f"(Worker pid=2) {INFO}Loading"
    message = [f"{CORE}{WARNING}{first}", other, f"{CORE}{WARNING}see the manual"]
    [warning] = read([*message, *message, READY])["findings"]
    assert f"'{first} see the manual' (line 1, 2 times)" in warning["message"]


def test_warnings_from_one_call_or_from_two_stay_apart(read):
    elsewhere = WARNING.replace("core.py", "other.py")
    lines = [f"{WARNING}Unknown variable A", f"{WARNING}Unknown variable B", f"{elsewhere}Slow disk", READY]
    assert len(read(lines)["findings"]) == 3


def test_the_310ps_errors_get_one_piece_of_advice(read):
    layout, matmul = "EE1001: task not supported", "EZ9999: QuantBatchMatmulV3 aicore error, L0C conflict"
    result = read([layout, "RuntimeError: capture_begin failed, error code is 507903", matmul])
    assert ids(result) == ["310p-patch", "310p-graphs", "310p-matmul"] and "w8a8" not in str(result)
    assert finding(result, "310p-patch")["remedy"] == finding(result, "310p-matmul")["remedy"]
    assert "w8a8" in finding(read([layout]), "310p-patch")["remedy"]


@pytest.mark.parametrize("run", ["a", "a.", "Error: ", "KeyError: 'a.", "Linear", "gloo", "assert ", "'", "No "])
def test_no_pattern_backtracks_on_a_long_line(run):
    def seconds(length):
        start = time.process_time()
        assert lookup.cause(run * (length // len(run)), "a.py:1, in weight_loader") is None
        return time.process_time() - start

    # Ten times the length would take a hundred times as long if it were quadratic.
    assert min(seconds(10_000) for _ in range(2)) < 30 * min(seconds(1000) for _ in range(2))


def test_a_paste_that_ends_at_an_assert(read):
    lines = raised_in("linear.py", "weight_loader", "assert a.shape[0] == size", "AssertionError")
    assert ids(read(lines[:-1])) == ids(read(lines[-3:-1])) == ["tensors"]


def test_a_message_that_was_pasted_alone(read):
    message = "fp8 quantization is currently not supported in ROCm."
    assert ids(read([message])) == ["method-on-platform"]
    assert read(["Some notes", "", "on what went wrong", "", message])["outcome"] == "not-a-log"
