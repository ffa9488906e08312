"""Which files of a model's folder belong to the model: its weights, and the side files that a loader may read.

A training run's folder also holds data, scripts and logs. Those must not reach a checkpoint, which gets published.
Functions take a list of the folder's file names, relative to it, because a Hub model's files may not be on disk yet.
"""

import ast
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from octavo.errors import OctavoError
from octavo.registry import ASCEND_DESCRIPTION, MODELOPT_CONFIG, ONNX_FILE
from octavo.util.files import front_matter, read_json, read_json_list

# In the order of transformers' preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
# Where quantized formats describe themselves, besides config.json.
FORMAT_FILES = ASCEND_DESCRIPTION, MODELOPT_CONFIG, "quantization_config.json", "quantize_config.json"
# Real modelling code is under 300 kB.
MAX_CODE_BYTES = 4 << 20

# The names that transformers, Mistral, msmodelslim and AutoGPTQ give to weights, their shards and their index.
USUAL_WEIGHTS = re.compile(
    r"((model|consolidated|quant_model_weight\w*|gptq_model-\w+-+\w+)(\.safetensors)?(-\d+-of-\d+)?\.safetensors"
    r"|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?|consolidated\.\d+\.pth|model\.gguf"
)
_ANY_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|ckpt|pkl|h5|msgpack|ot|gguf|onnx(_data)?|tflite|mlmodel|np[yz]|nemo)(\.index\.json)?"
)
# A tokenizer needs one of these.
VOCABULARY = re.compile(
    r"tokenizer(\.[\d.]+)?\.json|tekken\.json|vocab(-src|-tgt)?\.(json|txt)|[\w.-]*\.(tiktoken|spm|tokenizer)"
    r"|([\w.-]*tokenizer|tiktoken|spiece|sentencepiece|spm)[\w.-]*\.model(\.v\w+)?"
)
TOKENIZER_FILES = re.compile(
    rf"{VOCABULARY.pattern}|tokenizer_config\.json|(special_tokens_map|added_tokens|chat_template|byte_maps|emoji"
    r"|normalizer|(entity|target)_vocab|word_(pronunciation|shape))\.json|(merges|dict)\.txt|bpe\.codes"
    r"|chat_template\.jinja|additional_chat_templates/[^/]*\.jinja"
)
# The files that transformers, vLLM and sentence-transformers open by name.
LOADER_FILES = re.compile(
    rf"{TOKENIZER_FILES.pattern}|config\.json|(generation|audio_tokenizer|(video_)?(pre)?processor)_config\.json"
    r"|modules\.json|config_sentence_transformers\.json|sentence_[\w-]+_config\.json|router_config\.json"
)
# The tensors that have a row for each token.
EMBEDDINGS = re.compile(r"(embed_tokens|word_embeddings|embed_in|embed_out|wte|lm_head)\.weight$")
# vLLM's --chat-template takes any file.
_TEMPLATES = re.compile(r"([\w-]*templates?/)?[^/.][^/]*\.jinja2?")
_NOTICE = r"(LICEN[CS]ES?|NOTICES?|COPYING|COPYRIGHT|ATTRIBUTIONS?|USE[-_]POLICY|TERMS[-_]OF[-_]USE)"
# The word may be part of a longer name only if it is in capitals: LICENSE-MODEL matches, and license_key.txt does not.
_NOTICES = re.compile(
    rf"((?i:{_NOTICE})|([\w -]+[-_ ])?{_NOTICE}([-_ ][\w -]+)?(\.[A-Z\d][A-Z\d.-]*)?|LICEN[CS]ES/\w[\w.+-]*)"
    r"(?i:\.txt|\.md|\.rst|\.pdf|\.html)?|(?i:readme(\.source)?\.md)|CITATION\.(cff|bib)|\.gitattributes"
)
# The files whose `auto_map` transformers reads.
_AUTO_MAPS = re.compile(r"((tokenizer|(video_)?(pre)?processor)_)?config\.json")


def list_folder(folder: Path) -> set[str]:
    """The relative names of all its files, including broken links. Hidden folders such as .git are skipped."""
    names = set()
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names |= {Path(root, name).relative_to(folder).as_posix() for name in files}
    return names


def read_optional_json(path: Path) -> dict[str, Any]:
    """The file's JSON object, or an empty one if there is no such file."""
    return read_json(path) if path.is_file() else {}


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """The same, but a damaged file also counts as empty. `side_checks` reports the damage."""
    try:
        return read_json(path)
    except (OSError, OctavoError):
        return {}


def config_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config itself and the dicts directly inside it, such as text_config."""
    return [config, *(value for value in config.values() if isinstance(value, dict))]


def is_weights(name: str) -> bool:
    return bool(_ANY_WEIGHTS.fullmatch(name))


def weight_entry(names: Collection[str], config: dict[str, Any]) -> str | None:
    """The file that holds or lists the weights. msmodelslim and AutoGPTQ have names of their own for it."""
    tool_files = sorted(name for name in names if re.fullmatch(r"(quant_model_weight|gptq_model)(?!.*-of-)[^/]*", name))
    candidates = [str(config.get("transformers_weights")), *WEIGHT_FILES]
    for ending in ".safetensors.index.json", ".safetensors":
        candidates += [name for name in tool_files if name.endswith(ending)]
    # Many models come with an ONNX export, whose tensors have lost their names. Only Octavo's has this in its config.
    if isinstance(settings := config.get("quantization_config"), dict) and settings.get("quant_method") == "onnx":
        return ONNX_FILE
    return next((name for name in candidates if name in names), None)


def weight_files(folder: Path, entry: str) -> list[str]:
    """The shards that `entry` lists if it is an index, and otherwise `entry` itself."""
    if not entry.endswith(".json"):
        return [entry]
    index = read_json(folder / entry).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(name, str) for name in index.values()):
        raise OctavoError(f"{folder / entry} has no usable weight_map. Download it again.")
    for name in index.values():
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise OctavoError(f"{folder / entry} names {name!r}, outside the model's folder. Use a sound copy.")
    return sorted(set(index.values()))


def may_be_loaded(name: str) -> bool:
    """Whether an engine may take this file for the model's weights. vLLM reads every safetensors file that it finds."""
    return bool(USUAL_WEIGHTS.fullmatch(name) or re.fullmatch(r"[^/.][^/]*\.safetensors", name))


def side_files(folder: Path, names: Collection[str]) -> list[str]:
    """What a loader may read besides the weights, and the licence and notices.

    Some side files name others, so the list can grow as more are downloaded.
    """
    chosen = {name for name in names if any(kind.fullmatch(name) for kind in (LOADER_FILES, _TEMPLATES, _NOTICES))}
    licence = front_matter(folder / "README.md").get("license_link")
    chosen.update(name for name in names if licence in (name, f"./{name}"))
    chosen.update(module_files(folder, names))
    # Classes that may be in the model's own code, each as MODULE.CLASS.
    classes = [str(module.get("type")) for module in _listed_modules(folder, names)]
    for name in filter(_AUTO_MAPS.fullmatch, names):
        for section in config_sections(read_json_or_empty(folder / name)):
            classes += _strings([section.get("auto_map"), section.get("custom_pipelines")])
    return sorted(chosen | _custom_code(folder, names, classes))


def sentence_transformers_modules(folder: Path) -> list[dict[str, Any]]:
    path = folder / "modules.json"
    return [module for module in read_json_list(path) if isinstance(module, dict)] if path.is_file() else []


def _listed_modules(folder: Path, names: Collection[str]) -> list[dict[str, Any]]:
    try:
        return sentence_transformers_modules(folder) if "modules.json" in names else []
    except (OSError, OctavoError):  # `side_checks` reports a damaged file.
        return []


def module_files(folder: Path, names: Collection[str]) -> Iterator[str]:
    """The configs and weights of sentence-transformers' modules, such as 2_Dense, and of those nested in a Router."""
    paths = tuple(f"{PurePosixPath(str(module.get('path')))}/" for module in _listed_modules(folder, names))
    for name in names:
        leaf = PurePosixPath(name).name
        if name.startswith(paths) and (leaf in WEIGHT_FILES or LOADER_FILES.fullmatch(leaf)):
            yield name


def _strings(value: object) -> list[str]:
    """All the strings in a JSON value, except for its keys."""
    if isinstance(value, dict):
        return _strings(list(value.values()))
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _custom_code(folder: Path, names: Collection[str], classes: list[str]) -> set[str]:
    """The files that define these classes, and all that those import. The code is parsed, and never run."""
    pending = [file for name in classes for file in _module_paths(PurePosixPath(), name.rpartition(".")[0])]
    pending += ["custom_generate/generate.py", "custom_generate/requirements.txt"]
    available, code = set(names), set[str]()
    while pending:
        if (name := pending.pop()) in available and name not in code:
            code.add(name)
            if name.endswith(".py"):
                pending += _needed_by(folder, name)
    return code


def _module_paths(package: PurePosixPath, module: str) -> list[str]:
    """The files that importing `module` from `package` may open."""
    paths = []
    for part in filter(None, module.split(".")):
        package /= part
        paths += [f"{package}.py", f"{package}/__init__.py"]
    return paths


def _needed_by(folder: Path, name: str) -> list[str]:
    """The files that a module may import, and those that a tokenizer's VOCAB_FILES_NAMES names."""
    try:
        if (folder / name).stat().st_size > MAX_CODE_BYTES:
            raise OctavoError(
                f"{folder / name} is over the limit of {MAX_CODE_BYTES >> 20} MiB. Check that it is the right file."
            )
        tree = ast.parse((folder / name).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    packages, needed = PurePosixPath(name).parents, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            needed += [path for alias in node.names for path in _module_paths(PurePosixPath(), alias.name)]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(packages):
            package = packages[node.level - 1] if node.level else PurePosixPath()
            modules = (f"{node.module or ''}.{alias.name}" for alias in node.names)
            needed += [path for module in modules for path in _module_paths(package, module)]
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).lower() == "vocab_files_names":
            needed += [str(value.value) for value in ast.walk(node.value) if isinstance(value, ast.Constant)]
    return needed
