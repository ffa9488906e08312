"""The command that starts SGLang. The flags are those of its `srt/arg_groups/fields`."""

from octavo.checkpoint.kinds import named_architecture
from octavo.checkpoint.source import Source
from octavo.deploy.compatibility import required_flags
from octavo.deploy.findings import Finding
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.target import Target
from octavo.deploy.vllm import command
from octavo.deploy.vllm.capacity import Options
from octavo.deploy.vllm.command import Flags

PROGRAM = ["python", "-m", "sglang.launch_server"]
# Of the models that Octavo plans, those that take --language-model-only (`srt/server_args.py`).
WITHOUT_TOWER = "gemma4_text", "deepseek_v4"
# SGLang's names for vLLM's parsers (`srt/function_call/function_call_parser.py` and `srt/parser/reasoning_parser.py`).
# It has none for the tool calls of Granite 3.
_TOOL_PARSERS = {"hermes": "qwen", "qwen3_coder": "qwen3_coder", "llama3_json": "llama3", "mistral": "mistral"}
_REASONING_PARSERS = {
    "qwen3": "qwen3",
    "deepseek_r1": "deepseek-r1",
    "granite_thinking_parser": "granite_thinking_parser",
}


def flags(source: Source, model: ModelInfo, target: Target, options: Options, length: int | None) -> Flags:
    """`length` is the one that was asked for. Without it, SGLang takes requests as long as its pool allows."""
    numbers = {
        "--tp-size": target.tp if target.tp > 1 else None,
        "--pp-size": target.pp if target.pp > 1 else None,
        "--dp-size": target.dp if target.dp > 1 else None,
        "--ep-size": target.tp if target.expert_parallel and target.tp > 1 else None,
        "--context-length": length,
        "--max-running-requests": options.requests,
        "--mem-fraction-static": options.memory_fraction,
    }
    planned: Flags = {flag: str(value) for flag, value in numbers.items() if value}
    planned |= required_flags(model, target)
    if options.fp8_cache:
        planned["--kv-cache-dtype"] = "fp8_e4m3"
    elif model.cache_scales and model.served_dtype(target) == "bfloat16":
        # Some formats' scales would make the cache FP8 (`srt/mem_cache/kv_cache_dtype.py`).
        planned["--kv-cache-dtype"] = "bfloat16"
    if model.shape.vision and not options.vision:
        planned["--language-model-only"] = None
    if options.mtp:
        planned |= {"--speculative-algorithm": "NEXTN", "--speculative-num-steps": str(options.mtp)}
        planned |= {"--speculative-eagle-topk": "1", "--speculative-num-draft-tokens": str(options.mtp + 1)}
    return planned | (_parsers(source, model) if model.kind == "generator" else _pooling(source, model))


def arguments(model: list[str], flags: Flags) -> list[str]:
    return [*PROGRAM, "--model-path", *model, *command.words(flags)]


def _parsers(source: Source, model: ModelInfo) -> Flags:
    parsers = {
        "--tool-call-parser": _TOOL_PARSERS.get(command.tool_parser(source, model) or ""),
        "--reasoning-parser": _REASONING_PARSERS.get(command.reasoning_parser(source, model) or ""),
    }
    return {flag: name for flag, name in parsers.items() if name}


def _pooling(source: Source, model: ModelInfo) -> Flags:
    return {} if _answers_yes_or_no(source, model) else {"--is-embedding": None}


def _answers_yes_or_no(source: Source, model: ModelInfo) -> bool:
    """Such a reranker is served as a generator (`srt/entrypoints/openai/serving_rerank.py`)."""
    return model.kind == "reranker" and named_architecture(source).endswith("ForCausalLM")


def findings(source: Source, model: ModelInfo) -> list[Finding]:
    if not _answers_yes_or_no(source, model):
        return []
    message = "SGLang reranks with this model only if its chat template is the reranker's prompt, which asks yes or no."
    return [Finding("reranker-template", "warning", message, "Add --chat-template with a file that has that prompt.")]
