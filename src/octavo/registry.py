"""The methods and formats that a recipe can name. Adding one takes its module and one line here.

The records themselves need torch. An entry holds only what the command line, recipes and `plan` must know without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class MethodEntry:
    record: str  # its `Method`, as MODULE:NAME within octavo.methods
    title: str  # as its paper calls it
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class FormatEntry:
    record: str  # its `Format`, as MODULE:NAME within octavo.formats
    # The recipe's values where the user gives none.
    defaults: Mapping[str, str] = field(default_factory=dict)
    # A checkpoint is recognised by the quant_method in its config, or by a file that only this format has.
    quant_methods: tuple[str, ...] = ()
    marker_file: str | None = None
    aliases: tuple[str, ...] = ()
    read_only: bool = False


METHODS = {
    "rtn": MethodEntry("rtn:METHOD", "round-to-nearest"),
    "gptq": MethodEntry("gptq:METHOD", "GPTQ", aliases=("optq",)),
    "autoround": MethodEntry("autoround:METHOD", "AutoRound", aliases=("auto-round",)),
}

_WEIGHT_ONLY = {"scheme": "w8a16"}
_AUTO_ROUND_NAMES = "auto-round", "auto_round", "intel/auto-round"
_MODELOPT_NAMES = "modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"
_MOBILINT_DEFAULTS = _WEIGHT_ONLY | {"method": "gptq", "rotate": "r1r2", "dtype": "float32"}
ASCEND_DESCRIPTION = "quant_model_description.json"
GGUF_FILE = "model.gguf"
MODELOPT_CONFIG = "hf_quant_config.json"
ONNX_FILE = "onnx/model.onnx"

FORMATS = {
    "compressed-tensors": FormatEntry("compressed_tensors:FORMAT", quant_methods=("compressed-tensors",)),
    "fp8": FormatEntry("fp8:FORMAT", {"scheme": "fp8-block"}, quant_methods=("fp8", "mxfp8", "fbgemm_fp8")),
    "torchao": FormatEntry("torchao:FORMAT", quant_methods=("torchao",)),
    "auto-round": FormatEntry("autogptq:AUTO_ROUND", _WEIGHT_ONLY, _AUTO_ROUND_NAMES, aliases=("autoround",)),
    "gptq": FormatEntry("autogptq:GPTQ", _WEIGHT_ONLY, quant_methods=("gptq",)),
    "ascend": FormatEntry("ascend:FORMAT", marker_file=ASCEND_DESCRIPTION, aliases=("ascendv1",)),
    "gguf": FormatEntry("gguf:FORMAT", _WEIGHT_ONLY, marker_file=GGUF_FILE),
    "mlx": FormatEntry("mlx:FORMAT", _WEIGHT_ONLY, quant_methods=("mlx",)),
    "mobilint": FormatEntry("mobilint:FORMAT", _MOBILINT_DEFAULTS),
    "onnx": FormatEntry("onnx:FORMAT", {"dtype": "float32"}, quant_methods=("onnx",)),
    "modelopt": FormatEntry("modelopt:FORMAT", {}, _MODELOPT_NAMES, MODELOPT_CONFIG, read_only=True),
    "mxfp4": FormatEntry("mxfp4:FORMAT", quant_methods=("mxfp4",), read_only=True),
}
# The choices of --format.
WRITTEN_FORMATS = [name for name, entry in FORMATS.items() if not entry.read_only]
ENGINE_TITLES = {"vllm": "vLLM", "sglang": "SGLang"}
