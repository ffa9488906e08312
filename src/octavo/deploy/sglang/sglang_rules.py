"""Which kernel SGLang gives a layer on an NVIDIA card, and its known failures. They work as vLLM's rules do."""

from octavo.checkpoint.quant_config import FLOAT
from octavo.deploy.rules import (
    AGAIN,
    ASCEND,
    AUTOGPTQ,
    CT,
    FP8_FORMAT,
    FROM_SOURCE,
    MODELOPT,
    OTHER_ENGINES,
    SYMMETRIC,
    TO_CT,
    TORCHAO,
    WITH_FP8,
    Case,
    Fault,
    Kernel,
)
from octavo.deploy.vllm.block_splits import misfits, needs_expert_parallel
from octavo.families.known import CACHE_SCALES_IN_SGLANG, REFUSE_FLOAT16
from octavo.scheme import FP8, FP8A16, W8A8, W8A16

_Q = "sglang/srt/layers/quantization"
_CONFIG = f"{_Q}/compressed_tensors/compressed_tensors.py"
_SCHEMES = f"{_Q}/compressed_tensors/schemes/compressed_tensors"
_DENSE, _EXPERTS = f"{_CONFIG}, _get_scheme_from_parts", f"{_CONFIG}, _get_moe_scheme_from_dict"
_INT8 = f"{_SCHEMES}_w8a8_int8.py, CompressedTensorsW8A8Int8"
_MARLIN = f"{_SCHEMES}_wNa16.py, CompressedTensorsWNA16, _check_marlin_supports_padded_shape"
_FP8 = f"{_Q}/fp8.py, Fp8Config, Fp8LinearMethod"
_METHODS = f"{_Q}/__init__.py"
_OLD_CARDS = (
    "sglang/srt/model_executor/model_runner_components/load_model_utils.py, maybe_downgrade_dtype_for_legacy_gpu"
)


def _marlin_takes(case: Case) -> bool:
    """It pads the outputs to a multiple of 64."""
    padded = -(-case.n // 64) * 64
    return case.k % 64 == 0 and not (case.k % 128 and padded % 128) and case.group in (None, 32, 64, 128)


def _is_plain_fp8(case: Case) -> bool:
    return (case.in_usual_blocks or not case.group) and case.model.method != "fbgemm_fp8"


# fmt: off
KERNELS = (
    Kernel(name="float", speed="same", formats=(FLOAT, *WITH_FP8, *AUTOGPTQ), schemes=(None,),
           when=lambda c: c.sm >= 75, source=_OLD_CARDS),
    Kernel(name="CUTLASS int8", speed="faster", formats=CT, schemes=(W8A8,), routed=False,
           when=lambda c: 80 <= c.sm < 100 and not (c.k % 16 or c.n % 16), source=_INT8),
    Kernel(name="Marlin", speed="smaller", formats=CT, schemes=(W8A16,), routed=False,
           when=lambda c: c.sm >= 80 and _marlin_takes(c), source=_MARLIN),
    Kernel(name="Marlin", speed="smaller", formats=AUTOGPTQ, schemes=(W8A16,), routed=False,
           when=lambda c: c.sm >= 80 and _marlin_takes(c) and not (c.n % 64 or c.k % 128 or c.asymmetric),
           source=f"{_Q}/auto_round.py, AutoRoundConfig; {_METHODS}"),
    Kernel(name="Marlin experts", speed="smaller", formats=CT, schemes=(W8A16,), routed=True,
           when=lambda c: c.sm >= 80 and _marlin_takes(c),
           source=f"{_EXPERTS}; {_SCHEMES}_wNa16_moe.py, CompressedTensorsWNA16MoE"),
    Kernel(name="FP8", speed="faster", formats=WITH_FP8, schemes=(FP8,),
           when=lambda c: c.sm >= 89 and _is_plain_fp8(c), source=f"{_DENSE}; {_EXPERTS}; {_FP8}"),
    Kernel(name="MXFP8", speed="faster", formats=CT, routed=False, when=lambda c: c.sm >= 100 and c.microscaled,
           source=_DENSE),
    Kernel(name="Marlin FP8, weight-only", speed="smaller", formats=CT + FP8_FORMAT, schemes=(FP8, FP8A16),
           routed=False, source=f"{_DENSE}; {_FP8}",
           when=lambda c: c.sm >= 80 and _is_plain_fp8(c) and not (c.group and c.model.format in CT)),
)

FAULTS = (
    # Formats
    Fault(id="unread-format", formats=(*TORCHAO, *ASCEND), embedding=None, source=_METHODS,
          message="SGLang does not load {case.model.format} on an NVIDIA card.", remedy="Convert it.", command=TO_CT),
    Fault(id="unread-format", formats=tuple(OTHER_ENGINES.keys() - {"gguf"}), embedding=None, source=_METHODS,
          message="SGLang does not load {case.model.format} on an NVIDIA card.",
          remedy="Make a checkpoint for it.", command=FROM_SOURCE),
    Fault(id="unread-format", formats=FP8_FORMAT, when=lambda c: c.model.method == "fbgemm_fp8", source=_METHODS,
          message="SGLang does not load fbgemm_fp8.", remedy="Convert it.", command=TO_CT),
    Fault(id="no-scheme", formats=CT, schemes=(W8A8, FP8, FP8A16), source=_DENSE,
          when=lambda c: c.asymmetric or (c.group and not (c.in_blocks or c.microscaled)),
          message="SGLang has no kernel for {case.scheme}.",
          remedy="Quantize the original again, symmetric and per channel.", command=AGAIN),
    Fault(id="quantized-embeddings", formats=CT, embedding=True, source=f"{_CONFIG}, get_quant_method",
          message="SGLang builds the embedding only in float.", remedy="Quantize without --include embeddings.",
          command=AGAIN),
    Fault(id="quantized-table", level="unknown", when=lambda c: c.layer.is_table,
          source=f"{_CONFIG}, get_quant_method", remedy="Try it.",
          message="SGLang is not known to load a quantized {case.layer.name} in this architecture."),

    # int8
    Fault(id="int8-experts", formats=CT, schemes=(W8A8,), routed=True, source=_EXPERTS,
          message="SGLang refuses w8a8 experts on an NVIDIA card.",
          remedy="Use w8a16, or FP8 on Ada and later.", command=AGAIN),
    Fault(id="zero-points-ignored", level="warning", formats=CT, schemes=(W8A8,), routed=False, source=_INT8,
          when=lambda c: c.asymmetric_inputs and not c.static,
          message="SGLang ignores the activations' zero points, and rounds them symmetrically, so the measured "
                  "accuracy does not hold there.",
          remedy="Make a symmetric copy, and measure that.", command=SYMMETRIC),
    Fault(id="static-ignored", level="note", formats=CT, schemes=(W8A8,), routed=False, when=lambda c: c.static,
          source=_INT8, message="SGLang ignores the static scales of the activations, and finds one for each token.",
          remedy="Expect the accuracy of dynamic w8a8."),
    Fault(id="marlin-widths", formats=CT, schemes=(W8A16,), routed=False, source=_MARLIN,
          when=lambda c: not _marlin_takes(c) or c.k % (c.group or 1),
          message="SGLang's only kernel for {case.scheme} does not take {case.layer.name}, which is {case.n} by "
                  "{case.k} on each device.", remedy="Use fewer devices, or another scheme.", command=AGAIN),
    Fault(id="group-split", formats=CT, schemes=(W8A16,), routed=True, when=lambda c: c.k % (c.group or 1),
          source=f"{_SCHEMES}_wNa16_moe.py, CompressedTensorsWNA16MoE",
          message="Each device gets {case.k} inputs of {case.layer.name}, which groups of {case.group} do not divide.",
          remedy="Use {splits}, or smaller groups.", command=AGAIN + " --scheme w8a16 --group-size 32"),

    # FP8
    Fault(id="block-split", formats=WITH_FP8, when=misfits, source=_FP8,
          message="A device's share of {case.layer.name} is no whole number of blocks of {case.group}.",
          remedy="Use {splits}, or per-channel scales.", command=FROM_SOURCE + " --scheme fp8"),
    Fault(id="expert-parallel", level="warning", formats=WITH_FP8, when=needs_expert_parallel,
          source=f"{_SCHEMES}_w8a8_fp8_moe.py, CompressedTensorsW8A8Fp8MoE", flag="--ep-size {case.target.tp}",
          message="--tp {case.target.tp} would cut the experts' blocks of {case.group}, so SGLang starts only with "
                  "--ep-size {case.target.tp}.", remedy="`plan` adds that flag. Without it, use {splits}."),
    Fault(id="fp8-weight-only", level="warning", formats=CT + FP8_FORMAT, schemes=(FP8,), routed=False,
          when=lambda c: 80 <= c.sm < 89 and not c.microscaled, source=_DENSE,
          message="This card has no FP8 arithmetic, so the model is smaller but its matmuls stay 16-bit.",
          remedy="For speed, use the scheme that it computes in.", command=FROM_SOURCE),
    Fault(id="fp8-needs-card", formats=CT, schemes=(FP8,), routed=True, when=lambda c: 80 <= c.sm < 89,
          source=f"{_SCHEMES}_w8a8_fp8_moe.py, CompressedTensorsW8A8Fp8MoE",
          message="SGLang runs FP8 experts in this format on Triton, which needs compute capability 8.9.",
          remedy="Use the scheme that suits this card.", command=FROM_SOURCE),
    Fault(id="fp8-needs-card", formats=MODELOPT, schemes=(FP8,), when=lambda c: 80 <= c.sm < 89,
          source=f"{_Q}/modelopt_quant.py, ModelOptFp8Config",
          message="SGLang refuses ModelOpt's FP8 below compute capability 8.9.",
          remedy="Use the scheme that suits this card.", command=FROM_SOURCE),
    Fault(id="fp8-needs-card", formats=WITH_FP8, when=lambda c: c.microscaled and c.sm < 100,
          source=f"{_DENSE}; {_FP8}",
          message="SGLang refuses MXFP8 before Blackwell.", remedy="Use the scheme that suits this card.",
          command=FROM_SOURCE),

    # Cards, drivers and caches
    Fault(id="too-old-card", when=lambda c: c.sm < 75 or (c.sm < 80 and c.scheme and c.model.format in WITH_FP8),
          source=f"{_OLD_CARDS}; {_INT8}; {_MARLIN}",
          message="SGLang needs compute capability 7.5, and its 8-bit kernels need 8.0.",
          remedy="Use GGUF in llama.cpp, or vLLM on a card of 7.5.",
          command="octavo quantize {source} -o {new} --format gguf"),
    Fault(id="float16-overflow", level="warning", source=_OLD_CARDS,
          when=lambda c: c.sm < 80
          and (c.model.shape.family.overflows_float16 or c.model.shape.model_type in REFUSE_FLOAT16),
          message="SGLang runs in float16 on this card, which this architecture overflows.",
          remedy="Use a card that has bfloat16."),
    Fault(id="driver-too-old", when=lambda c: (c.target.hardware.driver or 580) < 580, evidence="reported",
          source="SGLang's requirements, which name CUDA 13",
          message="SGLang {version} is built for CUDA 13, which needs driver R580 or later.",
          remedy="Update the driver."),
    Fault(id="kv-scales-dropped", level="warning", when=lambda c: c.model.per_head_cache_scales,
          source=f"{_CONFIG}, get_quant_method", message="SGLang ignores KV scales for each head.",
          remedy="Keep the cache in 16 bits."),
    Fault(id="kv-scales-unread", level="unknown",
          source="sglang/srt/model_loader/weight_utils.py, maybe_remap_kv_scale_name",
          when=lambda c: c.model.cache_scales and c.model.shape.model_type not in CACHE_SCALES_IN_SGLANG,
          message="SGLang is not known to load this architecture's KV scales.", remedy="Try it."),
)
# fmt: on
