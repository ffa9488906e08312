"""A GGUF file's vocabulary as tokenizer.json. llama.cpp hard-codes its pre-tokenizers, and the file only names one.

transformers' own conversion splits SmolLM's digits wrongly, and ignores Llama 3's and SentencePiece's settings.
"""

import re
from typing import Any

from octavo.errors import UnreadableError

Json = dict[str, Any]

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_START, _END = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIXES, _PUNCTUATION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"| ?[^\s\p{L}\p{N}]+"
_WORDS = _SUFFIXES + "|" + _START + r"\p{L}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_START}{_UPPER}*{_LOWER}+|{_START}{_UPPER}+{_LOWER}*|"
_CASED_WITH_SUFFIXES = _CASED.replace("|", f"{_SUFFIXES}?|")
# By llama.cpp's name, the steps of each pre-tokenizer, given by their regex or else their type.
PRE_TOKENIZERS = {
    "gpt-2": ("ByteLevel",),
    "smollm": ("Digits", "ByteLevel"),
    "qwen2": (_WORDS + r"\p{N}" + _PUNCTUATION + r"[\r\n]*" + _END,),
    "qwen35": (_SUFFIXES + "|" + _START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _END,),
    "llama-bpe": (_WORDS + r"\p{N}{1,3}" + _PUNCTUATION + r"[\r\n]*" + _END,),
    "tekken": (_CASED + r"\p{N}" + _PUNCTUATION + r"[\r\n/]*" + _END,),
    "gpt-4o": (_CASED_WITH_SUFFIXES + r"\p{N}{1,3}" + _PUNCTUATION + r"[\r\n/]*" + _END,),
}
_LLAMA3 = "llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"
_SAME_STEPS = {
    **dict.fromkeys(("olmo", "phi-2"), "gpt-2"),
    **dict.fromkeys(("refact", "starcoder"), "smollm"),
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), "llama-bpe"),
    "deepseek-r1-qwen": "qwen2",
}
# These take a word that is in the vocabulary whole, and start a text with BOS unless the file says otherwise.
_WHOLE_WORDS = *_LLAMA3, "tekken"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}


def settings(metadata: Json) -> Json:
    """The tokenizer's metadata, without the prefix of its keys."""
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def special_ids(metadata: Json) -> dict[str, int]:
    stated = settings(metadata)
    if stated.get("model") == "llama":
        stated = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | stated
    ids = {role: stated.get(f"{name}_token_id") for role, name in (_ROLES | {"eot": "eot", "eom": "eom"}).items()}
    return {role: number for role, number in ids.items() if number is not None and number < len(stated["tokens"])}


def stop_ids(metadata: Json) -> list[int]:
    """llama.cpp also stops on the usual ends of a turn, which the file need not declare."""
    ids, tokens = special_ids(metadata), settings(metadata).get("tokens", [])
    ends = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
    declared = [ids[role] for role in ("eos", "eot", "eom") if role in ids]
    return list(dict.fromkeys(declared + [number for number, token in enumerate(tokens) if token in ends]))


def tokenizer_config(metadata: Json) -> Json:
    tokens, ids = settings(metadata).get("tokens", []), special_ids(metadata)
    named = {f"{role}_token": tokens[ids[role]] for role in _ROLES if role in ids}
    return {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **named}


def tokenizer_json(metadata: Json, label: str) -> Json:
    stated, ids = settings(metadata), special_ids(metadata)
    if (kind := stated.get("model")) not in ("gpt2", "llama"):
        raise _unknown(label, f"a tokenizer of the kind {str(kind)[:40]!r}")
    tokens = list(stated["tokens"])
    types = stated.get("token_type") or [NORMAL] * len(tokens)
    # The converter pads the vocabulary to the embedding's size.
    while re.fullmatch(r"\[PAD\d+\]", tokens[-1]):
        tokens.pop()
    vocabulary = {token: number for number, token in reversed(list(enumerate(tokens)))}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": token, "special": types[number] != USER_DEFINED, **flags}
        for number, token in enumerate(tokens)
        if types[number] in (UNKNOWN, CONTROL, USER_DEFINED) and vocabulary[token] == number
    ]
    parts = _byte_level(stated, label) if kind == "gpt2" else _sentencepiece(stated, vocabulary, types)
    parts["model"] |= {"type": "BPE", "vocab": vocabulary}
    adds_bos = stated.get("add_bos_token", kind == "llama" or stated.get("pre") in _WHOLE_WORDS) and "bos" in ids
    before = {tokens[ids["bos"]]: ids["bos"]} if adds_bos else {}
    after = {tokens[ids["eos"]]: ids["eos"]} if stated.get("add_eos_token") and "eos" in ids else {}
    return {"version": "1.0", "added_tokens": added, "post_processor": _template(before, after), **parts}


def _unknown(label: str, what: str) -> UnreadableError:
    return UnreadableError(f"{label} has {what}, which Octavo does not read. Run `octavo quantize` on the original.")


def _byte_level(stated: Json, label: str) -> Json:
    name = str(stated.get("pre", "default"))
    if not (steps := PRE_TOKENIZERS.get(_SAME_STEPS.get(name, name))):
        raise _unknown(label, f"the pre-tokenizer {name[:40]!r}")
    known = {"ByteLevel": _BYTE_LEVEL, "Digits": {"type": "Digits", "individual_digits": True}}
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    sequence = [known.get(step) or split | {"pattern": {"Regex": step}} for step in steps]
    if "ByteLevel" not in steps:
        sequence.append(_BYTE_LEVEL | {"use_regex": False})
    return {
        "normalizer": {"type": "NFC"} if "qwen" in name else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": sequence},
        "decoder": _BYTE_LEVEL,
        "model": {"merges": [pair.split(" ") for pair in stated["merges"]], "ignore_merges": name in _WHOLE_WORDS},
    }


def _sentencepiece(stated: Json, vocabulary: dict[str, int], types: list[int]) -> Json:
    """It has no merges. Two neighbours merge if they make a token, and those with the highest score go first."""
    pieces = [token for token, number in vocabulary.items() if types[number] == NORMAL]
    pieces.sort(key=lambda token: (-stated["scores"][vocabulary[token]], vocabulary[token]))
    halves = ([token[:cut], token[cut:]] for token in pieces for cut in range(1, min(len(token), 256)))
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders: list[Json] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if stated.get("add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    merges = [pair for pair in halves if pair[0] in vocabulary and pair[1] in vocabulary]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }


def _template(before: dict[str, int], after: dict[str, int]) -> Json:
    def around(text: str) -> list[Json]:
        first, last = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in (before, after))
        return [*first, {"Sequence": {"id": text, "type_id": 0}}, *last]

    special = {token: {"id": token, "ids": [number], "tokens": [token]} for token, number in (before | after).items()}
    templates = {"single": around("A"), "pair": around("A") + around("B")}
    return {"type": "TemplateProcessing", **templates, "special_tokens": special}
