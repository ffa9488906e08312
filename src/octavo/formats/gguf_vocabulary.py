"""A tokenizer as GGUF metadata. llama.cpp hard-codes its pre-tokenizers, so the model's must be one of those."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase

from octavo.checkpoint.folder import read_optional_json
from octavo.checkpoint.gguf_tokenizer import BYTE, CONTROL, NORMAL, PRE_TOKENIZERS, UNKNOWN, UNUSED, USER_DEFINED
from octavo.formats.format import Json
from octavo.models.model import Model
from octavo.util.files import read_json

_NAMES = {steps: name for name, steps in PRE_TOKENIZERS.items()}


def tokenizer_json(model: Model, tokenizer: PreTrainedTokenizerBase) -> Json:
    """Prefers the file, because transformers rebuilds some tokenizers from their class, with another pre-tokenizer."""
    if (path := model.source.folder / "tokenizer.json").is_file():
        return read_json(path)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return json.loads(backend.to_str()) if backend else {"model": {}}


def pre_tokenizer_name(spec: Json) -> str | None:
    """llama.cpp's name, which is "default" for SentencePiece. None if it has none that splits text the same way."""
    if spec["model"].get("type", "BPE") != "BPE" or "merges" not in spec["model"]:
        return None
    if spec["model"].get("byte_fallback"):
        return "default"
    pre_tokenizer = spec.get("pre_tokenizer") or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    if any(step.get("add_prefix_space") or step.get("individual_digits") is False for step in steps):
        return None
    splits = (step.get("pattern", {}).get("Regex") or step.get("type") for step in steps if step.get("use_regex", True))
    name = _NAMES.get(tuple(splits))
    # dbrx has the same regex, but applies the merges even to a word that is in the vocabulary.
    return "dbrx" if name == "llama-bpe" and not spec["model"].get("ignore_merges") else name


def add(writer: Any, model: Model, tokenizer: PreTrainedTokenizerBase) -> None:
    spec = tokenizer_json(model, tokenizer)
    sentencepiece = pre_tokenizer_name(spec) == "default"
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in spec["model"]["merges"]]
    texts = {token_id: text for text, token_id in tokenizer.get_vocab().items()}
    added, size = tokenizer.added_tokens_decoder, model.vocab_size

    def token_type(token_id: int) -> int:
        if sentencepiece and token_id == tokenizer.unk_token_id:
            return UNKNOWN
        if token_id in added:
            return CONTROL if added[token_id].special else USER_DEFINED
        if token_id not in texts:
            return UNUSED
        is_byte = len(texts[token_id]) == 6 and texts[token_id].startswith("<0x")
        return BYTE if sentencepiece and is_byte else NORMAL

    tokens = [texts.get(token_id, f"[PAD{token_id}]") for token_id in range(size)]
    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_name(spec))
    writer.add_token_list(tokens)
    writer.add_token_types([token_type(token_id) for token_id in range(size)])
    if sentencepiece:
        # llama.cpp merges into the token with the highest score first, so an earlier merge scores higher.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix("".join(tokenizer.tokenize("a")).startswith("▁"))
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    _add_special_tokens(writer, model, tokenizer)


def _add_special_tokens(writer: Any, model: Model, tokenizer: PreTrainedTokenizerBase) -> None:
    plain, with_special = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    adds_bos, adds_eos = with_special[: len(plain)] != plain, with_special[-len(plain) :] != plain
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "unk", "pad")}
    # The tokens that are added need not be the declared BOS and EOS: Qwen3's embedder ends with its padding token.
    if adds_bos:
        ids["bos"] = with_special[0]
    if adds_eos:
        ids["eos"] = with_special[-1]
    stops = read_optional_json(model.source.folder / "generation_config.json").get("eos_token_id")
    stops = stops if isinstance(stops, list) else [stops]
    ids.update(zip(("eot", "eom"), [stop for stop in stops if stop not in (None, ids["eos"])], strict=False))
    for role, token_id in ids.items():
        if isinstance(token_id, int) and 0 <= token_id < len(tokenizer):
            getattr(writer, f"add_{role}_token_id")(token_id)
    writer.add_add_bos_token(adds_bos)
    writer.add_add_eos_token(adds_eos)
    template: Any = tokenizer.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)
