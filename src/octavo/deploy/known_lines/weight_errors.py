"""Errors from a quantization config that the engine refuses, or that disagrees with the checkpoint's tensors."""

from octavo.deploy.known_lines.known_line import CHECK, CONVERT, QUANTIZE, REQUANTIZE, UPGRADE, KnownLine

_QUANTIZED = (
    r"(?:scales?(?:_inv|_2)?|qweight(?:_type)?|qzeros|g_idx|zero_point|_packed|weight_shape|_offset|absmax|quant_map"
    r"|quant_state[\w.]*|SCB|weight_format|_amax|_blocks)"
)
_TENSOR = r"[\w.]{0,200}\."
_UNKNOWN_TENSOR = rf"KeyError: ['\"]{_TENSOR}\w{{0,60}}(?:weight|bias|proj|{_QUANTIZED})['\"]"
_NO_PARAMETER = r"no module or parameter named|has no parameter .{0,80} for checkpoint weight|Unexpected weight: "
_NO_ATTRIBUTE = r"(?:Linear|MoE|Experts|LMHead|ParallelEmbedding)\w{0,30}'? (?:object )?has no attribute "
_NO_WEIGHT = rf"{_NO_ATTRIBUTE}'?\w{{0,40}}(?:weight|{_QUANTIZED})\b"
_WRONG_SHAPE = (
    r"Attempted to load weight|exceeds dimension size|Tried to load weights of size|start out of range"
    r"|(?:param|data)(?:\.data)?\.(?:shape|size\(\)) == loaded_weight\.|assert loaded_weight\.shape"
    r"|AssertionError: param_data\.shape"
)
# Outside a weight loader, these errors say nothing about the checkpoint.
_ANY_SHAPE = (
    r"^AssertionError(?!:)|must match the (?:size|existing size)|is invalid for input of size|[Ss]hape mismatch"
    r"|doesn't match the broadcast shape|IndexError: (?:Dimension|tuple index) out of range|split_with_sizes"
)
_LOADER = r", in (?:\w*weight_loader\w*|_?load_\w+_weight(?:_scale)?|_load_w(?:13|2)|_assert_and_load)\b"
_DRAFT = r"(?:mtp|eagle\d?|nextn|dflash)\.py:\d+, in load_weights"

# fmt: off
ERRORS = (
    KnownLine("quantization-flag", "error", r"does not match the quantization method specified in the",
              "--quantization names another method than the checkpoint's config.",
              "Drop the flag, since vLLM reads the method from the config."),
    KnownLine("quantization-flag", "error", r"ModelOpt\w+Config only supports",
              "The chosen ModelOpt method is not the one that the checkpoint was made with.",
              "Name the right one, as in --quantization modelopt_fp4."),
    KnownLine("mistral-format", "error", r"Found unknown quantization",
              "vLLM read the checkpoint's params.json, whose quantization entry it does not know.",
              "If the checkpoint has a config.json too, add --config-format hf --load-format hf."),
    KnownLine("not-quantized", "error",
              r"Cannot find the config file for|dynamic quantization is not supported|requires a serialized checkpoint",
              "The method needs a checkpoint that was quantized with it, and this config lacks its settings.",
              "Drop --quantization, which does not quantize with this method. Quantize the model first.", QUANTIZE),
    KnownLine("quantization-config", "error", r"Cannot find any of .{0,80} in the model's quantization config",
              "The quantization config lacks a field that this release requires for the method.",
              "Drop any --quantization that the config does not name, or use a later release.", UPGRADE),
    KnownLine("online-fp8", "error", r"no longer supports online quantization",
              "--quantization fp8 no longer quantizes a float model while it loads.",
              "Use --quantization fp8_per_tensor, or quantize the model first.", QUANTIZE),
    KnownLine("bitsandbytes-plugin", "error", r"Unknown (?:quantization method|load_format): bitsandbytes",
              "This vLLM does not read bitsandbytes by itself. From 0.28.0, that takes a plugin.",
              "On those releases, install the plugin.", "pip install vllm-bnb-plugin", vllm_only=True),
    KnownLine("unknown-method", "error",
              r"(?:Unknown|Invalid) quantization method|argument --quantization\S{0,3}: invalid choice"
              r"|Unsupported quantization config found|Model quantization method is not specified",
              "This release does not have the quantization method that the config or the flag names.",
              "Drop any --quantization, and use a release that has the method. Octavo converts 8-bit checkpoints.",
              CONVERT),
    KnownLine("deprecated-format", "error", r"set `--allow-deprecated-quantization`",
              "vLLM has deprecated the checkpoint's layout.", "Add --allow-deprecated-quantization, or convert it.",
              CONVERT),
    KnownLine("modelopt-layout", "error",
              r"Unknown ModelOpt quant algo|ModelOpt currently only supports|Unsupported ModelOpt \w+ quant_algo"
              r"|(?:Cannot find|Missing) 'quant_algo'|fields in hf_quant_config",
              "vLLM does not load this kind of ModelOpt checkpoint.", "Make a checkpoint for vLLM from it.",
              REQUANTIZE),
    KnownLine("quantization-config", "error",
              r"validation errors? for Quantization(?:Args|Scheme|Config)|validation errors? for VllmConfig"
              r" (?:scale_dtype|zp_dtype|block_structure|strategy|actorder|dynamic|observer\w*)\b",
              "The compressed-tensors library in this vLLM rejects a field of the quantization config, which usually "
              "means that another release of that library wrote it.",
              "Use a later vLLM. If the fields are scale_dtype and zp_dtype, deleting them from config.json works too.",
              UPGRADE),
    KnownLine("torchao-version", "error",
              r"version 1 of \w+Config has been removed|Failed to find class \w+ in any of the allowed",
              "The installed torchao does not read the config that another release of it wrote.",
              "Install the torchao that made the checkpoint, or convert an 8-bit one.", CONVERT),
    KnownLine("linear-target", "error", r"KeyError: 'Linear'",
              "This release looks the experts' scheme up under the target Linear, and the config names other targets.",
              "Use a later release.", UPGRADE),
    KnownLine("unmatched-layer", "error", r"Unable to find matching target for",
              "The quantization config neither targets nor ignores a layer, under the name that vLLM gives it.",
              "If that layer is stored in float, add it to ignore in config.json.", CHECK),
    KnownLine("fused-group", "error",
              r"different quantization schemes for (?:the shards|\[)|some but not all shards|All shards must use the"
              r"|requires consistent quant config|MoE projections need to have same|Not all shards of \S+ are quant",
              "Layers that vLLM fuses have different schemes.", "Find which they are.", CHECK),
    KnownLine("act-order", "error", r"activation ordering \(desc_act=True\) is no longer|GPTQ with desc_act=True",
              "vLLM does not run GPTQ's reordered groups here.", "Quantize the original without them.", QUANTIZE),
    KnownLine("sparsity", "error", r"Sparsity support has been removed|CompressedTensors\w*24\)? is not supported",
              "This release does not run 2:4 sparse checkpoints.", "Quantize the dense original.", QUANTIZE),
    KnownLine("bitsandbytes-split", "error", r"Prequant BitsAndBytes models with (?:TP|tensor parallelism)",
              "A bitsandbytes checkpoint cannot be split by tensor parallelism.",
              "Use --pipeline-parallel-size instead."),
    KnownLine("bitsandbytes-model", "error",
              r"does not support BitsAndBytes quantization|BitsAndBytes 8bit models with FusedMoE"
              r"|BitsAndBytes (?:loader does not support|quantization and QLoRA adapter only|load format and QLoRA)",
              "vLLM's bitsandbytes loader does not take this model, or these flags.",
              "Drop any --load-format and --quantization, or use another format.", QUANTIZE),
    KnownLine("draft-weights", "error", "|".join([_UNKNOWN_TENSOR, _NO_PARAMETER, _NO_WEIGHT, _WRONG_SHAPE]),
              "The draft layers for speculative decoding are not stored as vLLM builds them. Often they are in float "
              "and the config does not say so, or the reverse.",
              "Drop --speculative-config. To keep it, make the config's ignored layers agree with the draft's tensors.",
              CHECK, frame=_DRAFT),
    KnownLine("adapter-as-model", "error", r"KeyError: 'base_model\.|no module or parameter named 'base_model",
              "The weights are those of a PEFT model whose adapter was not merged.",
              "Merge the adapter before saving, or serve the base model with --enable-lora."),
    KnownLine("kv-scale-names", "error", rf"KeyError: '{_TENSOR}(?:[kvq]|kv)_(?:scale|zero_point)'",
              "This release's loader for the model has no place for the checkpoint's KV-cache scales.",
              "Use a later release, or a checkpoint without KV scales.", UPGRADE),
    KnownLine("quantized-tensor", "error", rf"KeyError: ['\"]{_TENSOR}\w{{0,60}}{_QUANTIZED}['\"]",
              "The checkpoint has a quantized tensor that vLLM did not build for that layer. The quantization config "
              "is missing or describes another scheme, or this release keeps the layer in float.",
              "If the check finds no fault, use a later release, or quantize again with that layer left in float.",
              CHECK),
    KnownLine("float-weight", "error", _NO_WEIGHT,
              "The model's code asks a layer for a tensor that the layer's quantization method does not create, so "
              "this release does not support that method for that layer.",
              "Use a later release, or a checkpoint that leaves the layer in float and lists it as ignored.", CHECK),
    KnownLine("layer-attribute", "error", rf"{_NO_ATTRIBUTE}|'\w{{0,40}}Parameter' object has no attribute '\w*load",
              "vLLM's code expects something of a layer that its quantization method does not set up. That is a gap in "
              "this release's support for the model in this scheme.",
              "Use another release, or a checkpoint in another scheme.", UPGRADE),
    KnownLine("tensors", "error", _UNKNOWN_TENSOR,
              "The checkpoint has a tensor that the model, as vLLM built it, lacks. Often a layer is stored in float "
              "while the config has it quantized.",
              "If so, list the layer as ignored in config.json. If the check finds no fault, use a later release.",
              CHECK),
    KnownLine("tensors", "error",
              rf"{_NO_PARAMETER}|{_WRONG_SHAPE}|size mismatch|weights (?:were|are) not initialized from"
              r"|Error\(s\) in loading state_dict|weight_scale .{0,200}was never loaded"
              r"|found activation scales are None",
              "The checkpoint's tensors are not those that vLLM builds from its config.",
              "Find where. If the check finds no fault, use a later release.", CHECK),
    KnownLine("tensors", "error", _ANY_SHAPE, "A tensor does not have the shape that vLLM derives from the config.",
              "Find which. If the check finds no fault, try a smaller --tensor-parallel-size or a later release.",
              CHECK, frame=_LOADER),
)
# fmt: on
