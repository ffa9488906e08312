"""Flags that are at odds with the checkpoint, whatever the hardware."""

import json
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from octavo.checkpoint import quant_config
from octavo.checkpoint.kinds import named_architecture
from octavo.checkpoint.source import Source
from octavo.checks.launch import plan_request, value_checks, vllm_arguments
from octavo.checks.launch.draft import Draft, to_json
from octavo.deploy.context_length import YARN_INCLUDED
from octavo.deploy.findings import Finding, Level
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.vllm import command
from octavo.families import qwen3_reranker
from octavo.families.known import REFUSE_FLOAT16

# The values of --quantization that vLLM takes for each quant_method. For the others, the config overrides the flag.
_METHODS = {
    "compressed-tensors": (),
    "torchao": (),
    "bitsandbytes": (),
    "fp8": ("deepseek_v4_fp8",),
    "gptq": ("gptq_marlin", "auto_gptq", "gptq_bitblas", "marlin", "moe_wna16"),
    "awq": ("awq_marlin", "auto_awq", "marlin", "moe_wna16"),
}
# These only load a checkpoint, where others quantize a float model as it loads.
_LOADERS = "compressed-tensors", "gptq", "auto_gptq", "awq", "auto_awq", "auto-round", "modelopt", "moe_wna16", "ascend"
# Parsers that read the same calls or thoughts.
_ALIKE = (
    {"qwen3_coder", "qwen3_xml"},
    {"hermes", "qwen3_json"},
    {"llama3_json", "llama4_json", "pythonic"},
    {"granite", "granite4", "granite-20b-fc", "hermes"},
    {"qwen3", "deepseek_r1", "granite_thinking_parser"},
)
E5M2_WITHOUT_SCALES = "0.24.0"  # From this release, compressed-tensors without KV scales may have an E5M2 cache.
AUTO_ROUND_OVERRIDES = "0.15.0"  # From this release, the config of AutoRound overrides any --quantization.


def overridden(source: Source, draft: Draft) -> Source:
    """With the config that --hf-overrides makes."""
    overrides = draft.object("--hf-overrides")
    return replace(source, config=vllm_arguments.merged(source.config, overrides)) if overrides else source


def check(draft: Draft, source: Source, model: ModelInfo, variables: dict[str, str]) -> None:
    _quantization(draft, model)
    _context(draft, source, model, variables.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0").lower() not in ("0", "false"))
    _parts(draft, model)
    _dtypes(draft, model)
    if model.kind != "generator":
        _pooling(draft, source, model)
    elif not draft.last("--chat-template"):
        _parser(draft, "--tool-call-parser", command.tool_parser(source, model), source)
        _parser(draft, "--reasoning-parser", command.reasoning_parser(source, model), source)


def quantization_name(draft: Draft, is_decisive: bool) -> None:
    """Some configs override the flag, so an unknown name stops vLLM only if `is_decisive`."""
    given = draft.text("--quantization")
    if given and given not in (*draft.release.table["--quantization"][0].registered, "ascend"):
        level, message, remedy, better = value_checks.refused_name(
            draft, "--quantization", "registered", given, not is_decisive
        )
        corrected = bool(better and draft.set("--quantization", better))
        draft.report("invalid-value", level, f"--quantization {message}", remedy, corrected)


def _quantization(draft: Draft, model: ModelInfo) -> None:
    is_float = model.format == quant_config.FLOAT
    if is_float:
        quantization_name(draft, True)
    given, method = draft.text("--quantization"), "ascend" if model.format == "ascend" else model.method
    if not given or given == "ascend" == method:
        return
    remedy = "Drop it, because vLLM reads the method from the checkpoint."
    if is_float:
        if given.startswith(_LOADERS):
            message = f"--quantization {given[:40]} needs a checkpoint in that format, and this one is not quantized."
            draft.report(
                "quantization", "error", message, "Drop it, or quantize the model.", draft.drop("--quantization")
            )
    elif model.format == "ascend":
        message = f"--quantization is {given[:40]}, and the checkpoint is in Ascend's format."
        draft.report("quantization", "error", message, "Use ascend.", draft.set("--quantization", "ascend"))
    elif given == method or (method == "auto-round" and draft.release.since(AUTO_ROUND_OVERRIDES)):
        draft.report("quantization", "note", f"--quantization {given[:40]} is not needed.", remedy)
    elif _contradicts(given, model):
        message = f"--quantization is {given[:40]}, and the checkpoint's config says {method}."
        draft.report("quantization", "error", message, remedy, draft.drop("--quantization"))


def _contradicts(given: str, model: ModelInfo) -> bool:
    is_plain = (model.method == model.format or model.foreign) and model.format != "modelopt"
    is_known = bool(is_plain) and model.method in (*_METHODS, "auto-round")
    return is_known and given not in (*_METHODS.get(model.method, ()), "humming")


def _context(draft: Draft, source: Source, model: ModelInfo, allowed: bool) -> None:
    length, contexts = draft.number("--max-model-len"), model.shape.contexts
    scaled = contexts.older_vllm.limit  # with YaRN's factor
    limit = contexts.vllm.limit if draft.release.since(YARN_INCLUDED) else scaled
    if not length or length <= limit or draft.is_unknown("--hf-overrides"):
        return
    message = f"--max-model-len is {length:,}, and the model's context is {limit:,} tokens."
    if length <= scaled and not allowed:
        longer: dict[str, Any] = {"max_position_embeddings": scaled}
        longer = {"text_config": longer} if "text_config" in source.config else longer
        overrides = to_json(vllm_arguments.merged(draft.object("--hf-overrides"), longer))
        remedy = f"This release does not multiply it by YaRN's factor, so set max_position_embeddings to {scaled}."
        draft.report("context-too-long", "error", message, remedy, draft.set("--hf-overrides", overrides))
    elif not allowed and not model.shape.known:
        draft.report("context-too-long", "unknown", message, "Look the context up in the model's card.")
    elif not allowed:
        remedy = "Lower it, or extend the context with --hf-overrides as the model's card says."
        draft.report("context-too-long", "error", message, remedy, draft.set("--max-model-len", str(limit)))
    elif length > scaled:
        remedy = "VLLM_ALLOW_LONG_MAX_MODEL_LEN lets vLLM start, but longer requests may give nonsense or crash it."
        draft.report("context-too-long", "warning", message, remedy)


def _parts(draft: Draft, model: ModelInfo) -> None:
    shape = model.shape
    if not shape.known:
        return
    if plan_request.mtp_tokens(draft) and not (model.sizes["draft"] if model.sizes else shape.draft_layers):
        message = "--speculative-config asks for MTP, and the checkpoint has no MTP head."
        dropped = [draft.drop(name) for name in ("--speculative-config", "--spec-method", "--spec-tokens")]
        draft.report("no-mtp-head", "error", message, "Drop it, or use a checkpoint that kept the head.", all(dropped))
    if draft.switch("--language-model-only") and not shape.vision:
        message = "--language-model-only does nothing, because the model has no vision tower."
        draft.report("no-vision-tower", "note", message, "Drop it.", draft.drop("--language-model-only"))
    if draft.switch("--enable-expert-parallel") and not any(layer.routed for layer in shape.linears):
        message = "--enable-expert-parallel needs a mixture of experts, and the model is dense."
        draft.report("no-experts", "error", message, "Drop it.", draft.drop("--enable-expert-parallel"))


def _dtypes(draft: Draft, model: ModelInfo) -> None:
    if draft.text("--dtype") in ("half", "float16"):
        if model.shape.model_type in REFUSE_FLOAT16:
            message = f"vLLM refuses float16 for {model.shape.model_type}, whose activations overflow it."
            draft.report("dtype", "error", message, "Drop --dtype.", draft.drop("--dtype"))
        elif model.shape.family.overflows_float16:
            draft.report("dtype", "warning", "This model's activations may overflow float16.", "Drop --dtype.")
    refuses = model.format == "compressed-tensors" and not draft.release.since(E5M2_WITHOUT_SCALES)
    if draft.text("--kv-cache-dtype") == "fp8_e5m2" and (refuses or model.cache_scales or model.format == "fp8"):
        message = f"vLLM refuses an fp8_e5m2 cache for this checkpoint in {model.format}."
        draft.report("cache-dtype", "error", message, "Use fp8.", draft.set("--kv-cache-dtype", "fp8"))


def _pooling(draft: Draft, source: Source, model: ModelInfo) -> None:
    """vLLM takes a causal language model for a generator, unless it has sentence-transformers' files."""
    if draft.text("--runner") == "generate" or draft.is_unknown("--hf-overrides") or draft.is_unknown("--runner"):
        return
    architecture, given = named_architecture(source), draft.object("--hf-overrides")
    has_pooling = model.kind == "embedder" and "modules.json" in source.listed
    if architecture.endswith("ForCausalLM") and not has_pooling and draft.text("--runner") != "pooling":
        # A bare config does not show whether the model has those files.
        level: Level = "error" if source.listed or model.kind != "embedder" else "unknown"
        message = f"vLLM takes this {model.kind} for a generator" + "," * (level == "unknown")
        message += " unless it has sentence-transformers' files." if level == "unknown" else "."
        draft.require(Finding("pooling", level, message, "Add --runner pooling.", stops=False), "--runner", "pooling")
    is_converted = bool(given.get("is_original_qwen3_reranker"))
    if not (is_converted or qwen3_reranker.is_original(model.shape.model_type, architecture, model.kind)):
        return
    flags = qwen3_reranker.vllm_flags()
    needed = json.loads(flags["--hf-overrides"])
    if missing := [key for key in needed if key not in given]:
        message = f"This reranker is stored as a generator, so it scores only with {', '.join(missing)} overridden."
        finding = Finding("pooling", "error", message, "Add them to --hf-overrides.", stops=False)
        draft.require(finding, "--hf-overrides", to_json(needed | given))
    if not draft.last("--chat-template"):
        message = "Without its prompt, this reranker's scores are unreliable."
        finding = Finding(
            "pooling", "warning", message, "Add this --chat-template, unless your client writes the prompt."
        )
        draft.require(finding, "--chat-template", flags["--chat-template"])


def _parser(draft: Draft, name: str, suitable: str | None, source: Source) -> None:
    given, registered = draft.text(name), draft.release.table[name][0].registered
    if not suitable or not given or given not in registered or given in (suitable, "hf", "auto"):
        return
    alike = {given}.union(*(group for group in _ALIKE if given in group and (given, suitable) != ("granite", "hermes")))
    # A fine-tune such as Qwen3-Coder or Hermes has its family's config and another form of call.
    is_named = any(parser.rpartition("_")[2] in PurePath(source.name).name.lower() for parser in alike - {"qwen3"})
    if suitable not in alike and not is_named:
        message = f"{name} is {given}, and this model writes what {suitable} reads."
        draft.report("wrong-parser", "warning", message, f"Use {suitable}.", draft.set(name, suitable))
