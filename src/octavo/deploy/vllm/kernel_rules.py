"""Which kernel vLLM gives a layer. The first that matches is chosen; where none does, the answer is unknown."""

from octavo.checkpoint.quant_config import FLOAT
from octavo.deploy.rules import (
    A310P,
    A910B,
    ASCEND,
    BUILT_IN,
    CPU,
    CT,
    CUDA,
    FP8_FORMAT,
    MODELOPT,
    NPUS,
    OTHER_ENGINES,
    PACKED,
    TORCHAO,
    WITH_FP8,
    Case,
    Kernel,
)
from octavo.deploy.target import Target
from octavo.deploy.vllm.block_splits import is_refined
from octavo.scheme import FP8, FP8A16, W8A8, W8A8_ASYMMETRIC, W8A16

# The formats that these rules were written for. In any other, even a float layer gets the verdict "unknown".
KNOWN_FORMATS = FLOAT, *BUILT_IN, *TORCHAO, *ASCEND, *OTHER_ENGINES
MARLIN_GROUPS = None, 32, 64, 128

_Q = "model_executor/layers/quantization"
_MIXED = "model_executor/kernels/linear/mixed_precision"
_SCALED = "model_executor/kernels/linear/scaled_mm"
_MX = "model_executor/kernels/linear/mxfp8"
_ORACLE = "model_executor/layers/fused_moe/oracle"


def has_marlin(case: Case) -> bool:
    return case.sm >= (75 if case.target.since("0.14.0") else 80)


def marlin(case: Case) -> bool:
    padded = case.target.since("0.24.0") or not (case.k % 128 or case.n % 64)
    return has_marlin(case) and padded and case.group in MARLIN_GROUPS and not case.asymmetric


def marlin_experts(case: Case) -> bool:
    hidden, width = case.model.shape.hidden, case.k if case.layer.splits_inputs else case.n // 2
    padded = case.target.since("0.24.0") or width % 64 == 0
    return has_marlin(case) and padded and hidden % 128 == 0 and case.group in MARLIN_GROUPS


def marlin_fp8(case: Case) -> bool:
    """Nothing shows that it takes other blocks than the usual ones, or MXFP8 beside float16."""
    if case.microscaled:
        return case.sm >= 80 and case.model.dtype != "float16" and reads_mxfp8(case)
    return has_marlin(case) and (case.in_usual_blocks or not case.group)


def reads_mxfp8(case: Case) -> bool:
    """Under `quant_method: fp8`, vLLM takes its groups for blocks, except in some architectures."""
    return case.microscaled and case.model.method != "fp8"


def ada_is_weight_only(case: Case) -> bool:
    """Ada has no CUTLASS kernel for blocks. From 0.29.0, Marlin no longer declines the card, and it precedes Triton."""
    return case.sm == 89 and case.in_usual_blocks and not case.layer.routed and case.target.since("0.29.0")


def humming_first(case: Case) -> bool:
    """Whether vLLM tries Humming before Marlin."""
    return case.sm == 90 and case.target.since("0.32.0")


def machete(case: Case) -> bool:
    return case.sm == 90 and case.group in (None, 64, 128) and not (case.k % 64 or case.n % 128)


def exllama(case: Case) -> bool:
    return case.model.served_dtype(case.target) == "float16" and bool(case.group) and not case.asymmetric


def uses_plugin(case: Case) -> bool:
    """Whether Octavo's plugin takes the layer. It leaves dense W8A8 to oneDNN where that has AMX, or is not on x86."""
    features, model, scheme = case.target.hardware.features, case.model, case.scheme
    if not (case.target.plugin and scheme) or case.asymmetric or scheme.act_order:
        return False
    if case.asymmetric_inputs and scheme != W8A8_ASYMMETRIC:
        return False
    if case.base == FP8:
        return _plugin_takes_fp8(case)
    if model.format not in PACKED or case.base not in (W8A8, W8A16) or (case.base == W8A8 and case.group):
        return False
    if case.layer.routed:
        return not case.static
    return case.base != W8A8 or ("avx2" in features and "amx_tile" not in features)


def _plugin_takes_fp8(case: Case) -> bool:
    """It leaves the usual blocks to vLLM's own kernel where that has AMX."""
    model, routed = case.model, case.layer.routed
    if model.format not in WITH_FP8 or model.method == "fbgemm_fp8" or (has_amx(case) and case.in_usual_blocks):
        return False
    if case.group:
        return (case.in_blocks or reads_mxfp8(case)) and not (routed and model.method == "mixed_precision")
    return model.method != "mixed_precision" and not (routed and unread_scales(case))


def unread_scales(case: Case) -> bool:
    """In compressed-tensors, FP8 experts must have one scale for weights and one for inputs, or neither."""
    return case.model.format in CT and not case.group and case.static != case.per_tensor


def saturates(case: Case) -> bool:
    """Without VNNI, oneDNN adds pairs of products in 16 bits. Random int8 values came out 19% off, 7-bit ones exact."""
    features = case.target.hardware.features
    return "avx2" in features and not {"avx512_vnni", "avx_vnni"} & features


def has_fp8_cache(target: Target) -> bool:
    """Whether the device is known to have one."""
    return target.hardware.sm >= 80 or bool({"avx512f", "amx_tile"} & target.hardware.features)


def has_amx(case: Case) -> bool:
    return "amx_tile" in case.target.hardware.features


# fmt: off
KERNELS = (
    Kernel(name="float", speed="same", platforms=CUDA, formats=KNOWN_FORMATS, schemes=(None,),
           when=lambda c: c.sm >= 75, source="platforms/cuda.py, supported_dtypes"),
    Kernel(name="float", speed="same", platforms=CPU + NPUS, formats=KNOWN_FORMATS, schemes=(None,),
           source="platforms/cpu.py, supported_dtypes"),

    # NVIDIA, dense layers
    Kernel(name="CUTLASS int8", speed="faster", platforms=CUDA, formats=CT, schemes=(W8A8,), routed=False,
           when=lambda c: 75 <= c.sm < 100 and not (c.k % 16 or c.n % 16),
           source=f"{_SCALED}/cutlass.py, CutlassInt8ScaledMMLinearKernel"),
    Kernel(name="Triton int8", speed="unknown", platforms=CUDA, formats=CT, schemes=(W8A8,), routed=False,
           when=lambda c: c.sm >= 100, source=f"{_SCALED}/triton.py, TritonInt8ScaledMMLinearKernel"),
    Kernel(name="CUTLASS FP8", speed="faster", platforms=CUDA, formats=WITH_FP8, schemes=(FP8,), routed=False,
           when=lambda c: c.sm >= 89 and not (c.k % 16 or c.n % 16 or c.group),
           source=f"{_SCALED}/cutlass.py, CutlassFP8ScaledMMLinearKernel"),
    Kernel(name="DeepGEMM or CUTLASS block FP8", speed="faster", platforms=CUDA, formats=WITH_FP8, schemes=(FP8,),
           routed=False, when=lambda c: c.sm >= 90 and c.in_usual_blocks,
           source=f"{_SCALED}/deep_gemm.py, is_supported, can_implement"),
    Kernel(name="Triton block FP8", speed="unknown", platforms=CUDA, formats=WITH_FP8, schemes=(FP8,), routed=False,
           when=lambda c: c.sm >= 89 and c.in_blocks, last="0.28.0", source=f"{_SCALED}/triton.py"),
    Kernel(name="FlashInfer MXFP8", speed="faster", platforms=CUDA, formats=WITH_FP8, routed=False,
           when=lambda c: c.sm >= 100 and reads_mxfp8(c) and min(c.n, c.k) >= 128, first="0.20.0",
           source=f"{_MX}/flashinfer.py, is_supported, can_implement"),
    Kernel(name="Marlin MXFP8, weight-only", speed="smaller", platforms=CUDA, formats=WITH_FP8, routed=False,
           when=lambda c: c.microscaled and marlin_fp8(c), first="0.20.0",
           source=f"{_MX}/marlin.py, is_supported, can_implement"),
    Kernel(name="Triton", speed="unknown", platforms=CUDA, formats=WITH_FP8, schemes=(W8A8, FP8), routed=False,
           when=lambda c: c.sm >= (89 if c.base == FP8 else 75) and not c.group,
           source="_custom_ops.py, cutlass_scaled_mm"),
    Kernel(name="Humming", speed="smaller", platforms=CUDA, formats=CT, schemes=(FP8A16,), routed=False,
           when=lambda c: c.sm == 90, first="0.32.0", source=f"{_SCALED}/humming.py, HummingFP8ScaledMMLinearKernel"),
    Kernel(name="Marlin FP8, weight-only", speed="smaller", platforms=CUDA, formats=WITH_FP8, schemes=(FP8, FP8A16),
           routed=False, when=lambda c: marlin_fp8(c) and not c.microscaled,
           source=f"{_SCALED}/marlin.py, MarlinFP8ScaledMMLinearKernel"),
    Kernel(name="Machete", speed="smaller", platforms=CUDA, formats=PACKED, schemes=(W8A16,), routed=False,
           when=machete, source=f"{_MIXED}/machete.py, MacheteLinearKernel"),
    Kernel(name="Humming", speed="smaller", platforms=CUDA, formats=PACKED, schemes=(W8A16,), routed=False,
           when=lambda c: c.sm == 90 and c.group in MARLIN_GROUPS, first="0.32.0",
           source=f"{_MIXED}/humming.py, HummingLinearKernel"),
    Kernel(name="Marlin", speed="smaller", platforms=CUDA, formats=PACKED, schemes=(W8A16,), routed=False,
           when=marlin, source=f"{_MIXED}/marlin.py, MarlinLinearKernel"),
    Kernel(name="Exllama", speed="smaller", platforms=CUDA, formats=CT, schemes=(W8A16,), routed=False,
           when=lambda c: c.sm >= 75 and exllama(c), source=f"{_MIXED}/exllama.py, ExllamaLinearKernel"),
    Kernel(name="Humming", speed="smaller", platforms=CUDA, formats=CT, schemes=(W8A16,), routed=False,
           when=lambda c: c.sm >= 75, first="0.23.0", source=f"{_MIXED}/humming.py, HummingLinearKernel"),
    Kernel(name="Triton lookup", speed="smaller", platforms=CUDA, formats=CT, schemes=(W8A16,), embedding=True,
           first="0.23.0", source=f"{_Q}/compressed_tensors/compressed_tensors_embedding.py"),
    Kernel(name="torchao, weight-only", speed="smaller", platforms=CUDA, formats=TORCHAO, schemes=(W8A16,),
           routed=False, when=lambda c: c.sm >= 75, source=f"{_Q}/torchao.py, TorchAOLinearMethod"),
    Kernel(name="torchao FP8", speed="faster", platforms=CUDA, formats=TORCHAO, schemes=(FP8,), routed=False,
           when=lambda c: c.sm >= 89, source=f"{_Q}/torchao.py, TorchAOLinearMethod"),

    # NVIDIA, experts
    Kernel(name="Triton int8 experts", speed="faster", platforms=CUDA, formats=CT, schemes=(W8A8,), routed=True,
           when=lambda c: c.sm >= 75, source=f"{_ORACLE}/int8.py, _get_priority_backends"),
    Kernel(name="CUTLASS or Triton FP8 experts", speed="faster", platforms=CUDA, formats=WITH_FP8, schemes=(FP8,),
           routed=True, when=lambda c: c.sm >= 89 and not c.group, source=f"{_ORACLE}/fp8.py, _get_priority_backends"),
    Kernel(name="FlashInfer, DeepGEMM or Triton block FP8 experts", speed="faster", platforms=CUDA, formats=WITH_FP8,
           schemes=(FP8,), routed=True, when=lambda c: c.sm >= 90 and c.in_usual_blocks and not is_refined(c),
           source=f"{_ORACLE}/fp8.py, _get_priority_backends"),
    Kernel(name="Triton block FP8 experts", speed="faster", platforms=CUDA, formats=WITH_FP8, schemes=(FP8,),
           routed=True, when=lambda c: c.sm >= 89 and c.in_usual_blocks,
           source=f"{_ORACLE}/fp8.py, _get_priority_backends"),
    Kernel(name="FlashInfer MXFP8 experts", speed="faster", platforms=CUDA, formats=WITH_FP8, routed=True,
           when=lambda c: 100 <= c.sm < 110 and reads_mxfp8(c), first="0.18.0",
           source=f"{_ORACLE}/mxfp8.py, select_mxfp8_moe_backend"),
    Kernel(name="Marlin MXFP8 experts, weight-only", speed="smaller", platforms=CUDA, formats=WITH_FP8, routed=True,
           when=lambda c: c.microscaled and marlin_fp8(c), first="0.20.0",
           source=f"{_ORACLE}/mxfp8.py, select_mxfp8_moe_backend"),
    Kernel(name="Marlin FP8 experts, weight-only", speed="smaller", platforms=CUDA, formats=WITH_FP8, schemes=(FP8,),
           routed=True, source=f"{_ORACLE}/fp8.py, _get_priority_backends",
           when=lambda c: c.sm < 89 and marlin_fp8(c) and not c.microscaled
           and (c.target.since("0.16.0") or c.model.format in FP8_FORMAT)),
    Kernel(name="Humming or Marlin experts", speed="smaller", platforms=CUDA, formats=PACKED, schemes=(W8A16,),
           routed=True, when=lambda c: c.sm == 90 and c.group and marlin_experts(c) and not c.asymmetric,
           first="0.32.0", source=f"{_ORACLE}/int_wna16.py, _get_priority_backends"),
    Kernel(name="Marlin experts", speed="smaller", platforms=CUDA, formats=PACKED, schemes=(W8A16,), routed=True,
           when=lambda c: marlin_experts(c) and not c.asymmetric
           and (c.group or c.model.format in CT or not humming_first(c)),
           source=f"{_ORACLE}/int_wna16.py, _get_priority_backends"),
    Kernel(name="Triton experts, weight-only", speed="smaller", platforms=CUDA, formats=PACKED, schemes=(W8A16,),
           routed=True, when=lambda c: c.sm >= 75 and c.group and not c.asymmetric,
           source=f"{_ORACLE}/int_wna16.py, _get_priority_backends"),

    # CPU
    Kernel(name="Octavo", speed="faster", platforms=CPU, embedding=None, when=uses_plugin, evidence="ran",
           source="Octavo's plugin"),
    Kernel(name="oneDNN int8 with AMX", speed="faster", platforms=CPU, formats=CT, schemes=(W8A8,), when=has_amx,
           source=f"{_SCALED}/cpu.py, CPUInt8ScaledMMLinearKernel"),
    Kernel(name="oneDNN int8", speed="slower", platforms=CPU, formats=CT, schemes=(W8A8,), routed=False,
           when=saturates, evidence="ran", source=f"{_SCALED}/cpu.py, CPUInt8ScaledMMLinearKernel"),
    Kernel(name="oneDNN int8", speed="unknown", platforms=CPU, formats=CT, schemes=(W8A8,), routed=False,
           evidence="ran", source=f"{_SCALED}/cpu.py, CPUInt8ScaledMMLinearKernel"),
    Kernel(name="AMX block FP8, weight-only", speed="smaller", platforms=CPU, formats=WITH_FP8, schemes=(FP8,),
           when=lambda c: has_amx(c) and c.in_usual_blocks, source=f"{_SCALED}/cpu.py, CPUFp8BlockScaledMMKernel"),
    Kernel(name="AMX FP8, weight-only", speed="smaller", platforms=CPU, formats=FP8_FORMAT + MODELOPT, schemes=(FP8,),
           routed=False, when=lambda c: has_amx(c) and c.per_tensor and not c.n % 32,
           source=f"{_SCALED}/cpu.py, CPUFp8PerTensorScaledMMLinearKernel"),
    Kernel(name="torch FP8", speed="slower", platforms=CPU, formats=FP8_FORMAT + MODELOPT, schemes=(FP8,), routed=False,
           when=lambda c: not c.group and c.model.method != "fbgemm_fp8",
           source=f"{_SCALED}/pytorch.py, TorchFP8ScaledMMLinearKernel"),
    Kernel(name="torch FP8", speed="slower", platforms=CPU, formats=CT, schemes=(FP8,), routed=False,
           when=lambda c: not c.group, evidence="ran", source=f"{_SCALED}/pytorch.py, TorchFP8ScaledMMLinearKernel"),
    Kernel(name="torchao", speed="slower", platforms=CPU, formats=TORCHAO, schemes=(W8A8,), routed=False,
           evidence="ran", source=f"{_Q}/torchao.py, TorchAOLinearMethod"),

    # Ascend
    Kernel(name="npu_quant_matmul", speed="faster", platforms=A310P, formats=ASCEND, schemes=(W8A8,),
           source="vllm_ascend/_310p/quantization/methods/__init__.py"),
    Kernel(name="weight-only, in a patched runtime", speed="slower", platforms=A310P, formats=ASCEND,
           schemes=(W8A16,), routed=False, evidence="reported", source="adeepv/Qwen3.6-27B-W8A16-Ascend310P"),
    Kernel(name="npu_quant_matmul", speed="faster", platforms=A910B, formats=ASCEND + CT, schemes=(W8A8,),
           source="vllm_ascend/quantization/methods/__init__.py"),
    Kernel(name="npu_weight_quant_batchmatmul", speed="smaller", platforms=A910B, formats=ASCEND, schemes=(W8A16,),
           routed=False, source="vllm_ascend/quantization/methods/__init__.py"),
)
# fmt: on
