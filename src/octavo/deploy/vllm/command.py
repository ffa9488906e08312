"""The flags of `vllm serve`: only those without which it would fail, or do less than was planned."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from octavo.checkpoint.kinds import named_architecture
from octavo.checkpoint.source import Source
from octavo.deploy.compatibility import required_flags
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.shape import Shape
from octavo.deploy.target import Target
from octavo.deploy.vllm import capacity
from octavo.deploy.vllm.capacity import Options
from octavo.errors import OctavoError
from octavo.families import qwen3_reranker
from octavo.util.files import open_text, public_name, read_json

Flags = dict[str, str | None]

# Fine-tunes change the form of a tool call, and a parser whose tokens the model lacks is an error. So where the chat
# template is at hand, these words in it decide.
_MARKS = {"<function=": "qwen3_coder", "<tool_call>": "hermes", "[TOOL_CALLS]": "mistral", "ipython": "llama3_json"}
_SHORT = {"-tp": "--tensor-parallel-size", "-q": "--quantization", "-sc": "--speculative-config"}
_SHORT["-ep"] = "--enable-expert-parallel"
_GRANITE_THINKING, _GRANITE_THINKING_SINCE = "granite_thinking_parser", "0.31.0"
_MAX_TEMPLATE = 1 << 20  # characters


@dataclass(frozen=True)
class Limits:
    """The limits to pass to vLLM. None leaves its default."""

    length: int | str | None = None
    requests: int | None = None
    cache_bytes: int | None = None


def flags(source: Source, model: ModelInfo, target: Target, options: Options, limits: Limits) -> Flags:
    shape = model.shape
    planned: Flags = {"--quantization": "ascend"} if model.format == "ascend" else {}
    if target.hardware.platform == "310p":
        planned |= {"--dtype": "float16", **_graphs_on_310p(model), "--gpu-memory-utilization": "0.9"}
        if shape.recurrent:
            planned["--mamba-ssm-cache-dtype"] = "float16"
    numbers = {
        "--tensor-parallel-size": target.tp if target.tp > 1 else None,
        "--pipeline-parallel-size": target.pp if target.pp > 1 else None,
        "--data-parallel-size": target.dp if target.dp > 1 else None,
        "--max-model-len": limits.length,
        "--max-num-seqs": options.requests or limits.requests,
        "--gpu-memory-utilization": options.memory_fraction,
        "--kv-cache-memory-bytes": limits.cache_bytes,
    }
    planned |= {flag: str(value) for flag, value in numbers.items() if value}
    if target.expert_parallel:
        planned["--enable-expert-parallel"] = None
    planned |= required_flags(model, target)
    # vLLM misses some of ModelOpt's ways to declare an FP8 cache, so for those the flag is always given.
    if options.fp8_cache != implies_fp8_cache(model, target) or (model.cache_scales and model.format == "modelopt"):
        dtype = planned.get("--dtype") or model.served_dtype(target)
        planned["--kv-cache-dtype"] = "fp8" if options.fp8_cache else dtype
    wanted, default = capacity.prefix_caching(shape, target, options), not shape.recurrent or target.since("0.28.0")
    if shape.layers and wanted != default:
        planned["--enable-prefix-caching" if wanted else "--no-enable-prefix-caching"] = None
    if shape.vision and not options.vision:
        no_images = {"--limit-mm-per-prompt": _json({"image": 0, "video": 0})}
        planned |= {"--language-model-only": None} if target.since("0.17.0") else no_images
    if options.mtp:
        planned["--speculative-config"] = _json({"method": "mtp", "num_speculative_tokens": options.mtp})
    return planned | (_parsers(source, model, target) if model.kind == "generator" else _pooling(source, model))


def implies_fp8_cache(model: ModelInfo, target: Target) -> bool:
    """Whether vLLM makes its cache FP8 unasked (`attention/attention.py` and `utils/torch_utils.py`).

    Under `quant_method: fp8` it loads the scales, but never does.
    """
    first = {"compressed-tensors": "0.16.0", "modelopt": "0.14.0"}.get(model.format)
    return bool(model.cache_scales and first and target.since(first))


def arguments(model: list[str], flags: Flags) -> list[str]:
    return ["vllm", "serve", *model, *words(flags)]


def words(flags: Flags) -> list[str]:
    return [word for pair in flags.items() for word in pair if word is not None]


def without(planned: Flags, user_flags: Flags) -> Flags:
    """The planned flags that the user has neither set nor negated with --no-."""
    overridden = {flag.replace("--no-", "--") for flag in user_flags}
    return {flag: value for flag, value in planned.items() if flag.replace("--no-", "--") not in overridden}


def redacted(words: list[str]) -> list[str]:
    """A user's flags as a card may show them: without secrets, or the folders of paths."""
    shown = []
    for previous, word in pairwise(["", *words]):
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        if (equals or not flag) and re.search(r"[-_](token|key)$", flag or previous):
            value = "SECRET"
        elif value.startswith("/"):
            value = public_name(value)
        shown.append(flag + equals + value)
    return shown


def parse(words: list[str]) -> Flags:
    """A user's own flags, under their long names."""
    flags: Flags = {}
    for word, following in zip_longest(words, words[1:]):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            flags[_SHORT.get(flag, flag.replace("_", "-"))] = value if equals else following
    return flags


def number(flags: Flags, flag: str) -> int | None:
    """As vLLM reads it: 1k is 1,000 and 1K is 1,024. None for anything else, such as auto."""
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([kmgKMG]?)", flags.get(flag) or "")):
        return None
    power = " kmg".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power) or None


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _graphs_on_310p(model: ModelInfo) -> Flags:
    """vllm-ascend's guide captures a few sizes, in decoding only. With w8a16, that is reported to fail."""
    if any(scheme and scheme.weight_only for _, scheme in model.layers):
        return {"--enforce-eager": None}
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32]}
    return {"--compilation-config": _json(graphs)}


def _pooling(source: Source, model: ModelInfo) -> Flags:
    flags: Flags = {"--runner": "pooling"}
    if qwen3_reranker.is_original(model.shape.model_type, named_architecture(source), model.kind):
        flags |= qwen3_reranker.vllm_flags()
    return flags


def _parsers(source: Source, model: ModelInfo, target: Target) -> Flags:
    flags = Flags()
    if tools := tool_parser(source, model):
        flags |= {"--enable-auto-tool-choice": None, "--tool-call-parser": tools}
    if reasoning := reasoning_parser(source, model):
        # DeepSeek-R1's parser reads the same tags, and every release has it.
        is_new = reasoning == _GRANITE_THINKING and not target.since(_GRANITE_THINKING_SINCE)
        flags["--reasoning-parser"] = "deepseek_r1" if is_new else reasoning
    return flags


def tool_parser(source: Source, model: ModelInfo) -> str | None:
    return _tool_parser(model.shape, _template(source))


def reasoning_parser(source: Source, model: ModelInfo) -> str | None:
    """Fine-tunes of families that do not think, such as QwQ and the distillations of R1, show it in their template."""
    template, family = _template(source), model.shape.family
    if template is None:
        return family.reasoning_parser
    opens_thought = "<think>" in template.rpartition("add_generation_prompt")[2]
    if family.reasoning_parser:
        return family.reasoning_parser if opens_thought or "enable_thinking" in template else None
    if not (opens_thought and family.tool_parser):
        return None
    return _GRANITE_THINKING if family.tool_parser == "granite" else "deepseek_r1"


def _tool_parser(shape: Shape, template: str | None) -> str | None:
    parser = shape.family.tool_parser
    if template is None:
        # Llama calls tools from 3.1, and Mistral from 0.3. The sizes tell those from the earlier releases.
        old_llama = parser == "llama3_json" and (shape.vocabulary, shape.context) != (128_256, 131_072)
        old_mistral = parser == "mistral" and shape.vocabulary < 32_768
        return None if old_llama or old_mistral else parser
    if not parser or "tools" not in template:
        return None
    # The family's parser stands only if it has no mark that the template could lack.
    fallback = None if parser in _MARKS.values() else parser
    return next((marked for mark, marked in _MARKS.items() if mark in template), fallback)


def _template(source: Source) -> str | None:
    """None if the tokenizer's files are not here."""
    with suppress(OSError, UnicodeError), open_text(source.folder / "chat_template.jinja") as file:
        return file.read(_MAX_TEMPLATE)
    with suppress(OSError, OctavoError):
        return str(read_json(source.folder / "tokenizer_config.json").get("chat_template") or "")
    return None
