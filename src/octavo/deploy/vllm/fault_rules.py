"""Known failures in vLLM, and their remedies. Every rule that matches is reported."""

from typing import Any

from octavo.deploy.rules import (
    A310P,
    ADDED,
    AGAIN,
    ASCEND,
    AUTOGPTQ,
    BUILT_IN,
    CPU,
    CT,
    CUDA,
    FP8_FORMAT,
    FROM_SOURCE,
    NPUS,
    OTHER_ENGINES,
    PACKED,
    SYMMETRIC,
    TO_CT,
    TO_FORMAT,
    TORCHAO,
    Case,
    Fault,
)
from octavo.deploy.target import TESTED
from octavo.deploy.vllm.fp8_faults import FP8_FAULTS, PLUGIN
from octavo.deploy.vllm.kernel_rules import (
    exllama,
    has_amx,
    humming_first,
    machete,
    marlin,
    marlin_experts,
    saturates,
    uses_plugin,
)
from octavo.deploy.vllm.setup_faults import SETUP_FAULTS
from octavo.families.family import VllmGap
from octavo.families.known import EMBEDDING_IN_VLLM, FAMILIES, HEAD_IN_VLLM, NO_CACHE_SCALES_IN_VLLM, STACKED_IN_VLLM
from octavo.scheme import FP8, FP8A16, W8A8, W8A16

CPU_HEADS = 32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512

_Q = "model_executor/layers/quantization"
_CONFIG = f"{_Q}/compressed_tensors/compressed_tensors.py"
_EXPERTS = f"{_Q}/compressed_tensors/compressed_tensors_moe/compressed_tensors_moe"
_INT8_EXPERTS = f"{_EXPERTS}_w8a8_int8.py, CompressedTensorsW8A8Int8MoEMethod"
_PACKED_EXPERTS = f"{_EXPERTS}_wna16.py, __init__"
_METHODS = f"{_Q}/__init__.py, QuantizationMethods"
_KERNELS = "model_executor/kernels/linear"
_INT8_KERNELS = f"{_KERNELS}/__init__.py, _POSSIBLE_INT8_KERNELS, _filter_kernels_by_backend"
_ASCEND_CONFIGS = "vllm_ascend/quantization/configs"
_ASCEND_METHODS, _METHODS_310P = "vllm_ascend/quantization/methods", "vllm_ascend/_310p/quantization/methods"
# The first release with --linear-backend, and the one before it.
_LINEAR_BACKEND, _BEFORE_LINEAR_BACKEND = "0.22.0", "0.21.0"
_REPORT_310P = "adeepv/Qwen3.6-27B-W8A16-Ascend310P"


def _splits_group(case: Case) -> bool:
    # GPTQ's experts fall back to a kernel that makes the groups smaller.
    exempt = case.layer.routed and case.model.format in AUTOGPTQ and case.target.hardware.platform == "cuda"
    return case.parts > 1 and case.k % (case.group or 1) != 0 and not (exempt or case.in_blocks)


def _unread_experts(case: Case) -> bool:
    model_type = case.model.shape.model_type
    if model_type == "gpt_oss" and case.model.format in CT and case.base in (W8A8, W8A16):
        return False
    return bool(case.scheme) and model_type.startswith(STACKED_IN_VLLM)


def _has_w8a16(case: Case) -> bool:
    """With --linear-backend triton, such a layer is left with only a kernel for 4 bits."""
    return any(
        scheme and scheme.base == W8A16 and not (layer.routed or layer.is_embedding)
        for layer, scheme in case.model.layers
    )


def _int8_blackwell(**fields: Any) -> Fault:
    return Fault(
        id="int8-blackwell", platforms=CUDA, formats=CT, schemes=(W8A8,), routed=False,
        source=f"{_INT8_KERNELS}; csrc, scaled_mm_c3x_sm100.cu and _sm120.cu", command=FROM_SOURCE + " --scheme fp8",
        message="vLLM picks CUTLASS for int8 activations, which has no such kernel on Blackwell, and fails in the "
                "first forward pass.", **fields,
    )  # fmt: skip


def _missing_architecture(gap: VllmGap) -> Fault:
    return Fault(
        id="too-old", platforms=CUDA, last=gap.last_without, source="model_executor/models/registry.py",
        when=lambda c: gap in c.model.shape.family.vllm_gaps and c.model.shape.wrapped == gap.wrapped,
        message=f"vLLM {{version}} does not have {gap.models}.", remedy=f"Use vLLM {gap.first_with} or later.",
    )  # fmt: skip


def _other_engine(format: str) -> Fault:
    return Fault(
        id=f"{format}-format", formats=(format,), embedding=None, source=_METHODS,
        message=f"vLLM does not load this format, which is for {OTHER_ENGINES[format]}.",
        remedy="Use it there, or make a checkpoint for vLLM.", command=FROM_SOURCE,
    )  # fmt: skip


def _late_table(table: str, formats: tuple[str, ...], last: str, fixed: str) -> Fault:
    """`table` is its name in --include."""
    return Fault(
        id=f"quantized-{table}", formats=formats, embedding=table == "embeddings", when=lambda c: c.layer.is_table,
        last=last, source=f"{_Q}, get_quant_method", message="vLLM {version} builds {case.layer.name} only in float.",
        remedy=f"Use vLLM {fixed} or later, or quantize without --include {table}.", command=AGAIN,
    )  # fmt: skip


def _unlisted_table(case: Case) -> bool:
    known = EMBEDDING_IN_VLLM if case.layer.is_embedding else HEAD_IN_VLLM
    return case.layer.is_table and case.model.shape.model_type not in known


def _grouped_experts(first: str, last: str, fixed: str) -> Fault:
    return Fault(
        id="grouped-experts", platforms=CUDA, formats=CT, schemes=(W8A16,), routed=True,
        when=lambda c: c.group and marlin_experts(c), first=first, last=last, source=_PACKED_EXPERTS,
        message="vLLM {version} stops on an assertion that 8-bit experts have no groups.",
        remedy=f"Use vLLM {fixed}, or the same weights in AutoRound's format.", command=TO_FORMAT + "auto-round",
    )  # fmt: skip


# fmt: off
FAULTS = (
    # Formats
    Fault(id="torchao-int-mm", platforms=CUDA, formats=TORCHAO, schemes=(W8A8,), evidence="reported",
          source="seen on vLLM 0.12.0; no fix found (torchao issue 2376)",
          message="torchao's int8 matmul needs more than 16 rows, so vLLM dies while it captures CUDA graphs, with "
                  "'self.size(0) needs to be greater than 16'.",
          remedy="Convert it, losslessly, to a format whose kernel takes any number of rows.", command=TO_CT),
    Fault(id="torchao-package", level="note", platforms=CUDA + CPU, formats=TORCHAO,
          source=f"{_Q}/torchao.py, from_config",
          when=lambda c: c.target.hardware.platform == "cpu" or c.base in (W8A16, FP8, FP8A16),
          message="vLLM reads this format only with torchao, which it does not install.",
          remedy="Add that to vLLM's environment.", command="pip install torchao"),
    Fault(id="torchao-fp8", platforms=CUDA, formats=TORCHAO, schemes=(FP8,), when=lambda c: c.sm < 89,
          source=f"{_Q}/torchao.py, _check_torchao_fp8_activation_capability",
          message="torchao's FP8 matmul needs compute capability 8.9.",
          remedy="As compressed-tensors it runs weight-only.", command=TO_CT),
    Fault(id="ascend-format", platforms=CUDA + CPU, formats=ASCEND, source=_METHODS,
          message="Only vllm-ascend reads ascendV1.", remedy="Convert it.", command=TO_CT),
    Fault(id="gguf-format", formats=("gguf",), embedding=None, first="0.24.0", source=_METHODS,
          message="vLLM {version} does not read GGUF by itself.", remedy="Run it in llama.cpp, or convert it.",
          command=TO_CT),
    *(_other_engine(format) for format in OTHER_ENGINES if format != "gguf"),
    Fault(id="no-scheme", platforms=CUDA + CPU, formats=CT + FP8_FORMAT, schemes=(W8A8, FP8, FP8A16),
          when=lambda c: c.asymmetric or (c.group and (c.static or not (c.in_blocks or c.microscaled))),
          source=f"{_CONFIG}, _get_scheme_from_parts", message="vLLM has no kernel for {case.scheme}.",
          remedy="Quantize the original again, symmetric and per channel.", command=AGAIN),
    Fault(id="reordered-groups", platforms=CUDA + CPU, formats=("gptq",), first="0.30.0",
          when=lambda c: c.scheme and c.scheme.act_order,
          source=f"{_Q}/utils/gptq_utils.py, normalize_and_validate_gptq_desc_act",
          message="vLLM {version} refuses desc_act with groups.",
          remedy="Use a release before 0.30.0, or quantize again: Octavo's GPTQ needs no index.",
          command=AGAIN + " --scheme w8a16 --method gptq"),
    Fault(id="reordered-groups", platforms=CUDA + CPU, formats=CT, first="0.30.0",
          when=lambda c: c.model.reordered_groups,
          source=f"{_CONFIG}, _quantization_scheme_map_from_config; compressed-tensors' QuantizationArgs",
          message="vLLM {version} refuses `actorder: group`.",
          remedy="Use a release before 0.30.0, or quantize again: Octavo's GPTQ needs no index.",
          command=AGAIN + " --scheme w8a16 --method gptq"),
    Fault(id="mistral-config", level="warning", when=lambda c: c.model.lone_mistral_config, last="0.15.1",
          source="transformers_utils/config.py, get_config", flag="--config-format hf",
          message="vLLM {version} reads params.json instead of config.json, which is the one that describes these "
                  "weights. It starts only with --config-format hf.", remedy=f"{ADDED} Or delete params.json."),
    Fault(id="group-split", platforms=CUDA + CPU, formats=BUILT_IN, when=_splits_group,
          source=f"{_Q}/compressed_tensors/schemes/compressed_tensors_wNa16.py, create_weights",
          message="At --tp {case.target.tp}, each device gets {case.k} inputs of {case.layer.name}, which "
                  "groups of {case.group} do not divide.",
          remedy="Use {splits}, or per-channel scales.", command=AGAIN + " --scheme w8a16"),
    Fault(id="static-experts", platforms=CUDA + CPU, formats=CT, schemes=(W8A8,), routed=True,
          when=lambda c: c.static, source=_INT8_EXPERTS,
          message="vLLM runs int8 experts only with per-token scales.",
          remedy="Quantize the original again.", command=AGAIN),
    Fault(id="asymmetric-experts", level="warning", platforms=CUDA + CPU, formats=CT, schemes=(W8A8,), routed=True,
          when=lambda c: c.asymmetric_inputs and not (c.static or uses_plugin(c)), source=_INT8_EXPERTS,
          message="vLLM ignores the zero point of the experts' activations, and rounds them symmetrically.",
          remedy="Expect the accuracy of symmetric w8a8 in the experts."),

    *FP8_FAULTS,
    *SETUP_FAULTS,

    # The head and the embedding
    _late_table("head", CT, "0.19.1", "0.20.0"),
    _late_table("head", ("modelopt",), "0.22.1", "0.23.0"),
    _late_table("embeddings", CT, "0.22.1", "0.23.0"),
    Fault(id="quantized-table", formats=TORCHAO, embedding=None, when=lambda c: c.layer.is_table,
          source=f"{_Q}/torchao.py, get_quant_method",
          message="In this format, vLLM builds the head and the embedding only in float.",
          remedy="Use compressed-tensors, or leave them out of --include.", command=AGAIN),
    Fault(id="quantized-table", formats=CT, embedding=True, when=lambda c: c.base != W8A16, first="0.23.0",
          source=f"{_CONFIG}, get_quant_method", message="vLLM takes an embedding only in w8a16.",
          remedy="Quantize the original again.", command=AGAIN + " --include embeddings"),
    Fault(id="quantized-table", level="unknown", formats=BUILT_IN, embedding=None, when=_unlisted_table,
          source="model_executor/models/llama.py, LlamaModel, LlamaForCausalLM", remedy="Try it.",
          message="vLLM is not known to load a quantized {case.layer.name} in this architecture."),

    # Architectures
    *map(_missing_architecture, dict.fromkeys(gap for family in FAMILIES.values() for gap in family.vllm_gaps)),
    Fault(id="older-release", level="unknown", last="0.31.0", source="model_executor/models/registry.py",
          when=lambda c: not c.model.shape.family.vllm_history and not c.target.since(TESTED),
          message=f"vLLM {TESTED} has {{case.model.shape.family.name}}, but whether {{version}} does is unknown.",
          remedy="Look it up in that release's list of supported models."),
    Fault(id="unread-experts", formats=PACKED + FP8_FORMAT, routed=True, first=TESTED,
          when=_unread_experts, source="model_executor/models/gpt_oss.py, GptOssModel",
          message="vLLM cannot read this architecture's experts in {case.scheme} and {case.model.format}.",
          remedy="Leave the experts in float. Those of gpt-oss also load in w8a8 and w8a16, as compressed-tensors.",
          command=AGAIN + " --ignore experts"),
    Fault(id="kv-scales-refused", first=TESTED, source="model_executor/models/lfm2.py, Lfm2Attention",
          when=lambda c: c.model.cache_scales and c.model.shape.model_type in NO_CACHE_SCALES_IN_VLLM,
          message="vLLM has no place for this architecture's KV scales, and stops on them.",
          remedy="Quantize the original again, without --kv-cache.", command=AGAIN),
    Fault(id="kv-scales-dropped", level="warning", first=TESTED,
          when=lambda c: c.model.cache_scales and c.fp8_cache and c.model.shape.latent,
          source="model_executor/model_loader/weight_utils.py, maybe_remap_kv_scale_name",
          message="vLLM does not load the KV scales of latent attention, so its FP8 cache differs from the one that "
                  "was verified.", remedy="Compare its answers with those under --kv-cache none."),
    Fault(id="reranker-template", level="warning", last="0.13.0", source="entrypoints/score_utils.py, get_score_prompt",
          when=lambda c: c.model.kind == "reranker" and c.model.shape.model_type == "qwen3",
          message="vLLM {version} applies no template to a query and a document, and Qwen3-Reranker's scores are "
                  "unreliable without its prompt.",
                  remedy="Use vLLM 0.14.0 or later, or put the prompt in each request."),
    Fault(id="mla-warning", level="note", platforms=CUDA, formats=CT, first="0.7.1", last="0.7.1",
          when=lambda c: not c.model.shape.latent, source="config.py; vLLM issue 12680",
          message="This release warns that 'compressed-tensors MLA support requires fp8 activations'. That is "
                  "harmless: the model has no MLA.", remedy="Ignore it. 0.7.2 no longer prints it."),

    # NVIDIA
    _int8_blackwell(when=lambda c: c.sm >= 100, last=_BEFORE_LINEAR_BACKEND,
                    remedy=f"Use FP8 on this card, or vLLM {_LINEAR_BACKEND} or later with --linear-backend triton."),
    _int8_blackwell(when=lambda c: c.sm >= 100 and _has_w8a16(c), first=_LINEAR_BACKEND,
                    remedy="Use FP8 on this card, or try VLLM_DISABLED_KERNELS=CutlassInt8ScaledMMLinearKernel."),
    _int8_blackwell(when=lambda c: c.sm >= 100 and not _has_w8a16(c), first=_LINEAR_BACKEND, level="warning",
                    flag="--linear-backend triton",
                    remedy=f"It starts only with --linear-backend triton. {ADDED} FP8 suits this card better."),
    Fault(id="asymmetric-widths", platforms=CUDA, formats=CT, schemes=(W8A8,), routed=False,
          when=lambda c: c.asymmetric_inputs and 75 <= c.sm < 100 and (c.k % 16 or c.n % 16),
          source="_custom_ops.py, cutlass_scaled_mm_azp",
          message="vLLM's kernel for asymmetric activations needs widths that 16 divides, and {case.layer.name} is "
                  "{case.n} by {case.k} on each device.", remedy="Use --no-asymmetric.", command=SYMMETRIC),
    Fault(id="no-weight-only-kernel", platforms=CUDA, formats=CT, schemes=(W8A16,), routed=False, last="0.22.1",
          when=lambda c: c.sm >= 75 and not (machete(c) or marlin(c) or exllama(c)),
          source="model_executor/kernels/linear/mixed_precision",
          message="No kernel of vLLM {version} takes {case.scheme} in {case.layer.name}, which is "
                  "{case.n} by {case.k} on each device.",
          remedy="Use vLLM 0.24.0 or later, or another scheme.", command=AGAIN),
    Fault(id="asymmetric-gptq", platforms=CUDA + CPU, formats=AUTOGPTQ, when=lambda c: c.asymmetric,
          first="0.32.0", source=f"{_Q}/auto_gptq.py, TYPE_MAP",
          message="vLLM reads this format only if it is symmetric.",
          remedy="Convert it.", command=TO_CT),
    Fault(id="marlin-int8-experts", platforms=CUDA, formats=AUTOGPTQ, routed=True, schemes=(W8A16,),
          when=marlin_experts, first="0.20.0", last="0.22.1",
          source="model_executor/layers/fused_moe, marlin_moe.py; vLLM issue 41955",
          message="vLLM {version} stops on 8-bit experts in this format, with 'Supports only "
                  "{{mxfp,nvfp,int}}4_w4a16 or fp8_w8a16'.",
          remedy="Use vLLM 0.23.0 or later, which needs no patch.", command="pip install 'vllm>=0.23.0'"),
    _grouped_experts("0.23.0", "0.24.0", "0.25.0, 0.26.0, or 0.29.0 or later"),
    _grouped_experts("0.27.0", "0.28.0", "0.29.0 or later"),
    Fault(id="channel-experts", platforms=CUDA, formats=CT, schemes=(W8A16,), routed=True, source=_PACKED_EXPERTS,
          when=lambda c: c.sm >= 75 and not c.group and not marlin_experts(c),
          message="Only Marlin runs w8a16 experts with per-channel scales, and it does not take these on this card.",
          remedy="Use groups.", command=AGAIN + " --scheme w8a16 --group-size 32"),
    Fault(id="humming-channel-experts", level="warning", platforms=CUDA, formats=CT, schemes=(W8A16,), routed=True,
          when=lambda c: humming_first(c) and not c.group and marlin_experts(c), flag="--moe-backend marlin",
          source=f"{_PACKED_EXPERTS}; {_Q}/utils/humming/priority.py, prioritize_humming",
          message="On Hopper, vLLM picks Humming for w8a16 experts, and then stops on their per-channel scales. It "
                  "starts only with --moe-backend marlin.",
          remedy=f"{ADDED} Experts in groups do not need it.", command=AGAIN + " --scheme w8a16 --group-size 128"),

    # CPU
    Fault(id="cpu-weight-only", platforms=CPU, formats=PACKED, schemes=(W8A16,), routed=False, embedding=None,
          when=lambda c: not uses_plugin(c), evidence="ran",
          source="model_executor/kernels/linear/mixed_precision/cpu.py, can_implement",
          message="vLLM's CPU backend has no kernel for {case.scheme}.", remedy=PLUGIN),
    Fault(id="cpu-experts", platforms=CPU, formats=BUILT_IN, schemes=(W8A8, W8A16, FP8), routed=True, evidence="ran",
          when=lambda c: not uses_plugin(c) and "avx2" in c.target.hardware.features
          and not (has_amx(c) and (c.in_usual_blocks or c.base == W8A8)),
          source="model_executor/layers/fused_moe/experts/cpu_moe.py, _supports_current_device, _supports_quant_scheme",
          message="vLLM's CPU backend has no kernel for {case.scheme} experts.", remedy=PLUGIN),
    Fault(id="cpu-static-fp8", platforms=CPU, formats=CT, schemes=(FP8,), routed=False, evidence="ran",
          when=lambda c: c.static and not (c.per_tensor or uses_plugin(c)),
          source="model_executor/kernels/linear/scaled_mm/pytorch.py, ChannelWiseTorchFP8ScaledMMLinearKernel",
          message="vLLM's CPU backend fails on static FP8 with per-channel weight scales.", remedy=PLUGIN),
    Fault(id="cpu-saturation", level="warning", platforms=CPU, formats=CT, schemes=(W8A8,), routed=False,
          when=lambda c: saturates(c) and not uses_plugin(c), evidence="ran",
          source="model_executor/kernels/linear/scaled_mm/cpu.py, CPUInt8ScaledMMLinearKernel",
          message="This CPU has no VNNI, so vLLM's own int8 matmul overflows, and answers are worse than verified.",
          remedy=PLUGIN),
    Fault(id="cpu-plugin", level="note", platforms=CPU, when=uses_plugin, evidence="ran",
          source="Octavo's plugin", message="This counts on Octavo's kernels.", remedy=PLUGIN),
    Fault(id="cpu-heads", platforms=CPU, when=lambda c: c.model.shape.kv.width not in CPU_HEADS
          and not c.model.shape.latent, evidence="ran",
          source="v1/attention/backends/cpu_attn.py, get_supported_head_sizes",
          message="vLLM's CPU attention does not take heads of width {case.model.shape.kv.width}.",
          remedy="Run it without vLLM.", command="octavo run {checkpoint} PROMPT"),
    Fault(id="cpu-latent", platforms=CPU, when=lambda c: c.model.shape.latent not in (0, 576) and not has_amx(c),
          source="v1/attention/backends/mla/cpu_mla.py, CPUMLABackend",
          message="vLLM's CPU attention takes a latent of width 576, not {case.model.shape.latent}.",
          remedy="Run it without vLLM.", command="octavo run {checkpoint} PROMPT"),
    Fault(id="cpu-sparse-attention", platforms=CPU, when=lambda c: c.model.shape.indexer_bytes, evidence="ran",
          source="platforms/cpu.py, get_attn_backend_cls",
          message="vLLM's CPU backend has no sparse attention.",
          remedy="Run it without vLLM.", command="octavo run {checkpoint} PROMPT"),
    Fault(id="cpu-architecture", platforms=CPU, when=lambda c: c.model.shape.family.missing_on_cpu, evidence="ran",
          source="vLLM's errors on float models",
          message="vLLM's CPU backend has no {case.model.shape.family.missing_on_cpu}.",
          remedy="Run it without vLLM.", command="octavo run {checkpoint} PROMPT"),
    Fault(id="cpu-ungated-experts", platforms=CPU, routed=True, when=lambda c: not c.model.shape.family.gated_mlp,
          evidence="ran", source="vLLM's errors on float models",
          message="vLLM's CPU backend has no experts without a gate.",
          remedy="Run it without vLLM.", command="octavo run {checkpoint} PROMPT"),
    Fault(id="cpu-deltanet", level="unknown", platforms=CPU, evidence="ran", source="vLLM's runs of float models",
          when=lambda c: (net := c.model.shape.recurrent) and net.name == "DeltaNet"
          and {net.keys.width, net.values.width} != {128},
          message="DeltaNet has run in vLLM's CPU backend only with heads of width 128.", remedy="Try it."),

    # Ascend
    Fault(id="ascend-needs-format", platforms=NPUS, formats=PACKED + TORCHAO, schemes=(W8A8, W8A16),
          when=lambda c: c.target.hardware.platform == "310p" or c.model.format not in CT or c.base == W8A16,
          source=f"{_ASCEND_CONFIGS}/compressed_tensors_config.py, _detect_quant_type; {_METHODS_310P}/__init__.py",
          message="vllm-ascend does not read {case.scheme} in {case.model.format} on this chip.",
          remedy="Use its own format.", command=AGAIN),
    Fault(id="ascend-fp8", platforms=NPUS, schemes=(FP8, FP8A16), embedding=None,
          source=f"{_ASCEND_CONFIGS}/fp8_config.py",
          message="This chip has no FP8, so vllm-ascend cannot run the model.",
          remedy="Take it to int8.", command=FROM_SOURCE + " --scheme w8a8"),
    Fault(id="ascend-asymmetric", platforms=NPUS, schemes=(W8A8,),
          when=lambda c: c.asymmetric_inputs and not (c.static and c.model.format in ASCEND),
          source=f"{_ASCEND_CONFIGS}/compressed_tensors_config.py, _detect_quant_type",
          message="vllm-ascend takes asymmetric activations only if they are static, and in its own format.",
          remedy="Use --no-asymmetric.", command=SYMMETRIC),
    Fault(id="ascend-experts", platforms=NPUS, formats=ASCEND, schemes=(W8A8, W8A16), routed=True,
          when=lambda c: c.base == W8A16 or c.static, source=f"{_ASCEND_METHODS}/__init__.py",
          message="vllm-ascend runs 8-bit experts only in dynamic w8a8.", remedy="Use that.", command=AGAIN),
    Fault(id="ascend-encoder", platforms=NPUS, formats=ASCEND, when=lambda c: c.scheme and c.model.shape.family.encoder,
          source=f"model_executor/models/bert.py, BertAttention; "
                 f"{_ASCEND_CONFIGS}/modelslim_config.py, get_quant_type_for_layer",
          message="vLLM names this architecture's attention layers otherwise than the checkpoint does, so vllm-ascend "
                  "stops with a KeyError as it looks up their types.", remedy="Serve the original."),
    Fault(id="310p-patched", level="note", platforms=A310P, formats=ASCEND, schemes=(W8A16,), routed=False,
          when=lambda c: c.target.hardware.patched, evidence="reported", source=_REPORT_310P,
          message="This counts on the patched runtime.", remedy=f"Mount the six files that {_REPORT_310P} ships."),
    Fault(id="310p-patch", platforms=A310P, formats=ASCEND, schemes=(W8A16,), routed=False,
          when=lambda c: not c.target.hardware.patched,
          source=f"{_METHODS_310P}/__init__.py; {_REPORT_310P}",
          message="The 310P's stock runtime has no w8a16: it needs a patched runtime, or ends in 'task not supported'.",
          remedy=f"Mount the six patched files that {_REPORT_310P} ships and give --gpu 310P3-patched, or use "
                 "w8a8, which runs unpatched.",
          command=AGAIN),
    Fault(id="310p-slower", level="warning", platforms=A310P, formats=ASCEND, schemes=(W8A16,), evidence="reported",
          source=_REPORT_310P,
          message="w8a16 saves memory on the 310P, but decoding is slower: Qwen3.6-27B on four chips fell from 3.8 to "
                  "3.1 tokens a second.", remedy="If the original fits, serve that, or use w8a8."),
    Fault(id="310p-dtype", platforms=A310P, formats=ASCEND, source=f"{_METHODS_310P}/w8a8_static.py",
          when=lambda c: c.static and c.model.dtype == "bfloat16",
          message="The 310P takes static scales only in the form that a float16 model stores them.",
          remedy="Convert it.", command=TO_FORMAT + "ascend --dtype float16"),
    Fault(id="310p-dynamic", level="warning", platforms=A310P, formats=ASCEND, schemes=(W8A8,), routed=False,
          when=lambda c: not c.static, source=f"{_METHODS_310P}/w8a8_dynamic.py",
          message="The 310P's runtime has dynamic w8a8, but its source notes an open accuracy problem in it.",
          remedy="Check the answers on the chip, or use static scales.", command=AGAIN + " --static"),
)
# fmt: on
