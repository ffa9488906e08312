"""Known failures of FP8 in its several layouts, and of ModelOpt's checkpoints. `fault_rules.py` includes them."""

from collections.abc import Callable

from octavo.deploy.rules import ADDED, CPU, CT, CUDA, FP8_FORMAT, FROM_SOURCE, MODELOPT, TO_CT, WITH_FP8, Case, Fault
from octavo.deploy.vllm.block_splits import misfits, needs_expert_parallel
from octavo.deploy.vllm.kernel_rules import ada_is_weight_only, has_amx, reads_mxfp8, unread_scales, uses_plugin
from octavo.scheme import FP8, FP8A16, W8A8, W8A16

PLUGIN = "Install Octavo into vLLM's environment, and leave its plugin on."

_Q = "model_executor/layers/quantization"
_KERNELS = "model_executor/kernels/linear/__init__.py, _POSSIBLE_FP8_KERNELS, _POSSIBLE_FP8_BLOCK_KERNELS"
_BLOCKS = f"{_Q}/utils/fp8_utils.py, validate_fp8_block_shape, validate_fp8_block_shape_moe"
_CAPABILITIES = "; ".join(f"{_Q}/{name}.py, get_min_capability" for name in ("fp8", "fbgemm_fp8", "modelopt"))
_TO_INT8, _TO_FP8 = FROM_SOURCE + " --scheme w8a8", FROM_SOURCE + " --scheme fp8"
_CONVERT = "Convert it, which keeps every code."
_MIXED, _FBGEMM = "mixed_precision", "fbgemm_fp8"
_LATER_ALGORITHMS = "fp8_per_channel_per_token", "fp8_pb_wo"


def _needs_card(
    formats: tuple[str, ...], when: Callable[[Case], object], sm: int, last: str | None, first: str | None = None
) -> Fault:
    return Fault(
        id="fp8-needs-card", platforms=CUDA, formats=formats, schemes=(FP8, FP8A16), first=first, last=last,
        when=lambda c: 75 <= c.sm < sm and when(c), source=_CAPABILITIES,
        message=f"vLLM {{version}} refuses {{case.scheme}} in this layout below compute capability {sm / 10}.",
        remedy="Use the scheme that this card computes in.", command=FROM_SOURCE,
    )  # fmt: skip


def _too_new(formats: tuple[str, ...], when: Callable[[Case], object], last: str, fixed: str, source: str) -> Fault:
    return Fault(
        id="layout-too-new", platforms=CUDA, formats=formats, schemes=(FP8, FP8A16), when=when, last=last,
        message="vLLM {version} cannot load {case.layer.name} in {case.scheme} and this layout.",
        remedy=f"Use vLLM {fixed} or later.", command=f"pip install 'vllm>={fixed}'", source=f"{_Q}/{source}",
    )  # fmt: skip


def _is_plain(case: Case) -> bool:
    """Whether it is loaded by the config class for ModelOpt's FP8."""
    return case.model.method not in (_MIXED, "mxfp8")


def _unread_modelopt(case: Case) -> bool:
    method = case.model.method
    if method in _LATER_ALGORITHMS:
        return case.layer.routed  # Its experts always get one scale each.
    # The code that reads hf_quant_config.json raises an error on a quant_algo that it does not know.
    needs_config = method == "mxfp8" or (method == _MIXED and not case.target.since("0.33.0"))
    return not case.model.in_config if needs_config else method not in ("fp8", _MIXED)


# fmt: off
FP8_FAULTS = (
    # Blocks
    Fault(id="block-split", platforms=CUDA + CPU, formats=WITH_FP8, when=lambda c: misfits(c) and c.target.tp > 1,
          source=_BLOCKS,
          message="At --tp {case.target.tp}, a device's share of {case.layer.name} is no whole number of blocks of "
                  "{case.group}.", remedy="Use {splits}, or per-channel scales.", command=_TO_FP8),
    Fault(id="block-split", platforms=CUDA + CPU, formats=WITH_FP8, when=lambda c: misfits(c) and c.target.tp == 1,
          source=_BLOCKS,
          message="Blocks of {case.group} do not divide the widths of {case.layer.name}.",
          remedy="Use per-channel scales.", command=_TO_FP8),
    Fault(id="expert-parallel", level="warning", platforms=CUDA + CPU, formats=WITH_FP8, when=needs_expert_parallel,
          source=_BLOCKS, flag="--enable-expert-parallel",
          message="--tp {case.target.tp} would cut the experts' blocks of {case.group}, so vLLM starts only with "
                  "--enable-expert-parallel, which keeps each expert on one device.",
          remedy=ADDED + " Without it, use {splits}."),
    Fault(id="scales-rounded", level="note", platforms=CUDA, formats=WITH_FP8, schemes=(FP8,), first="0.20.0",
          when=lambda c: c.sm >= 90 and c.in_usual_blocks,
          source=f"{_Q}/utils/fp8_utils.py, requant_weight_ue8m0_inplace",
          message="Where vLLM uses DeepGEMM, it rounds the weights again as it loads them, unless their scales are "
                  "powers of two.", remedy="If answers suffer, set VLLM_USE_DEEP_GEMM=0."),

    # Cards without the arithmetic
    Fault(id="fp8-weight-only", level="warning", platforms=CUDA, formats=WITH_FP8, schemes=(FP8,),
          when=lambda c: 75 <= c.sm < 89, source=_KERNELS,
          message="This card has no FP8 arithmetic, so the model is smaller but its matmuls stay 16-bit.",
          remedy="For speed, use int8.", command=_TO_INT8),
    Fault(id="fp8-weight-only", level="warning", platforms=CUDA, formats=WITH_FP8, schemes=(FP8,), first="0.20.0",
          when=lambda c: ada_is_weight_only(c) or (reads_mxfp8(c) and 89 <= c.sm < 100), source=_KERNELS,
          message="On this card, vLLM {version} runs {case.layer.name} in {case.scheme} with 16-bit matmuls.",
          remedy="For speed, use per-channel scales.", command=_TO_FP8),
    _needs_card(CT, lambda c: True, 80, "0.15.1"),
    _needs_card(FP8_FORMAT, lambda c: c.model.method != _FBGEMM, 80, "0.13.0"),
    _needs_card(FP8_FORMAT, lambda c: c.model.method in (_FBGEMM, "mxfp8"), 80, None),
    _needs_card(MODELOPT, _is_plain, 89, "0.26.0"),
    _needs_card(MODELOPT, _is_plain, 80, None, first="0.27.0"),
    _needs_card(MODELOPT, lambda c: c.model.method == _MIXED, 89, "0.23.0"),
    _needs_card(MODELOPT, lambda c: c.model.method == "mxfp8", 100, "0.19.1"),
    _needs_card(MODELOPT, lambda c: c.model.method == "mxfp8", 80, None, first="0.20.0"),

    # Releases without the layout
    _too_new(CT, lambda c: c.in_blocks and c.sm < 89, "0.15.1", "0.16.0", "compressed_tensors/schemes"),
    _too_new(CT, lambda c: c.microscaled, "0.19.1", "0.20.0", "compressed_tensors/schemes"),
    _too_new(FP8_FORMAT, lambda c: c.model.method == "mxfp8", "0.23.0", "0.24.0", "__init__.py"),
    _too_new(MODELOPT, lambda c: c.model.method in _LATER_ALGORITHMS, "0.13.0", "0.14.0", "modelopt.py"),
    _too_new(MODELOPT, lambda c: c.model.method == _MIXED, "0.16.0", "0.17.0", "modelopt.py"),
    _too_new(MODELOPT, lambda c: c.microscaled and not c.layer.routed, "0.15.1", "0.16.0", "modelopt.py"),
    _too_new(MODELOPT, lambda c: c.microscaled and c.layer.routed, "0.17.1", "0.18.0", "modelopt.py"),

    # Layouts
    Fault(id="static-experts", platforms=CUDA + CPU, formats=CT, schemes=(FP8,), routed=True, when=unread_scales,
          source=f"{_Q}/compressed_tensors/compressed_tensors_moe/compressed_tensors_moe_w8a8_fp8.py, __init__",
          message="In this format, vLLM needs FP8 experts to have one scale each for weights and inputs, or else "
                  "scales per channel and per token.", remedy="Use the latter.", command=_TO_FP8),
    Fault(id="modelopt-int8", formats=MODELOPT, schemes=(W8A8, W8A16), source=f"{_Q}/modelopt.py, QUANT_ALGOS",
          message="vLLM does not load ModelOpt's INT8, which is for TensorRT-LLM.",
          remedy="Make a checkpoint for vLLM from it.", command=FROM_SOURCE),
    Fault(id="modelopt-layout", platforms=CUDA + CPU, formats=MODELOPT, schemes=(FP8,), when=_unread_modelopt,
          source=f"{_Q}/modelopt.py, from_config; "
                 "transformers_utils/model_arch_config_convertor.py, _normalize_quantization_config",
          message="vLLM cannot load {case.layer.name} in {case.scheme} as ModelOpt declares it here.",
          remedy=_CONVERT, command=TO_CT),
    Fault(id="mxfp8-dtype", platforms=CUDA + CPU, formats=FP8_FORMAT + MODELOPT,
          source=f"{_Q}/modelopt.py, get_supported_act_dtypes",
          when=lambda c: c.model.method == "mxfp8" and c.model.dtype == "float16",
          message="vLLM runs this layout of MXFP8 only in bfloat16.", remedy=_CONVERT,
          command=TO_CT + " --dtype bfloat16"),
    Fault(id="fbgemm-deprecated", level="warning", platforms=CUDA + CPU, formats=FP8_FORMAT, first="0.14.0",
          when=lambda c: c.model.method == _FBGEMM, source="config/model.py, _verify_quantization",
          flag="--allow-deprecated-quantization",
          message="vLLM has deprecated fbgemm_fp8, and starts only with --allow-deprecated-quantization.",
          remedy=f"{ADDED} For later releases, convert it.", command=TO_CT),
    Fault(id="fbgemm-experts", platforms=CUDA + CPU, formats=FP8_FORMAT, schemes=(FP8,), routed=True,
          when=lambda c: c.model.method == _FBGEMM, source=f"{_Q}/fbgemm_fp8.py, get_quant_method",
          message="vLLM has no experts in fbgemm_fp8.", remedy=_CONVERT, command=TO_CT),

    # CPU
    Fault(id="cpu-fp8-kernel", platforms=CPU, formats=WITH_FP8, schemes=(FP8,), routed=False, source=_KERNELS,
          when=lambda c: (c.in_blocks or c.microscaled) and not uses_plugin(c)
          and not (has_amx(c) and c.in_usual_blocks),
          message="vLLM's CPU backend has no kernel for {case.scheme} on this CPU.",
          remedy=f"{PLUGIN} Or take it to int8.", command=_TO_INT8),
    Fault(id="cpu-fp8", level="warning", platforms=CPU, formats=WITH_FP8, schemes=(FP8,), routed=False,
          when=lambda c: not (c.group or uses_plugin(c) or has_amx(c)), source=_KERNELS,
          message="This CPU has no FP8 arithmetic, so vLLM's own kernel is slower than 16 bits.",
          remedy=f"{PLUGIN} Or take it to int8.", command=_TO_INT8),
    Fault(id="cpu-fp8", level="note", platforms=CPU, schemes=(FP8,), when=uses_plugin, evidence="ran",
          source="Octavo's plugin",
          message="This CPU has no FP8 arithmetic, so Octavo's kernels widen the weights as they read them.",
          remedy="For long prompts and large batches, int8 is faster.", command=_TO_INT8),
)
# fmt: on
