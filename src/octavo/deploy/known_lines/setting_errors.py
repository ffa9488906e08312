"""Errors from flags that do not suit the release or the model, and from requests that the server refuses."""

from octavo.deploy.known_lines.known_line import PLAN, KnownLine

# fmt: off
ERRORS = (
    KnownLine("too-long", "error", r"greater than the derived (?:max_model_len|context_length)",
              "--max-model-len is beyond the model's context.", "Drop the flag."),
    KnownLine("batch-tokens", "error",
              r"max_num_batched_tokens \(\d+\) (?:is smaller than|must be greater)|must be <= max_num_batched_tokens"
              r"|is larger than max_num_batched_tokens",
              "A step's budget of tokens is smaller than another setting needs.",
              "Raise --max-num-batched-tokens to the size in the message."),
    KnownLine("tensor-parallel", "error",
              r"must be divisible by tensor parallel size| is not divisible by \d"
              r"|assert [\w.]{0,40}heads % [\w.]{0,40}size == 0|assert [\w.]{0,40}tp_size % [\w.]{0,40}heads == 0",
              "The model cannot be split over this many devices.", "Use a size that the plan lists.", PLAN,
              sglang="Use a --tp-size that divides the model's heads and widths."),
    KnownLine("pipeline-parallel", "error", r"Pipeline parallelism is (?:not|only) supported for",
              "vLLM cannot split this architecture into stages.", "Use --tensor-parallel-size instead."),
    KnownLine("bfloat16", "error",
              r"Bfloat16 is only supported on GPUs|bfloat16 requires SM80|Feature '\.bf16' requires \.target",
              "The card has no bfloat16.", "Add --dtype float16."),
    KnownLine("float16", "error", r"does not support float16\. Reason",
              "The model overflows in float16, so vLLM refuses that type.",
              "Add --dtype bfloat16, or --dtype float32 on a card without it. Drop any --quantization gptq or awq, "
              "whose kernels need float16."),
    KnownLine("method-dtype", "error",
              r"is not supported for quantization method \S+ Supported dtypes|float16 is required for",
              "The quantization method's kernels do not compute in the model's type.",
              "Drop any --quantization, so that vLLM may choose other kernels, or set a --dtype that the message lists."
              ),
    KnownLine("chat-template", "error",
              r"default chat template is no longer allowed|tokenizer\.chat_template is not set"
              r"|does not have a chat template|chat template .{0,200}(?:looks like a file path|appears path-like)",
              "The tokenizer has no chat template, or --chat-template names no file.",
              "Copy chat_template.jinja from the original, or give it with --chat-template."),
    KnownLine("chat-messages", "error", r"jinja2\.exceptions\.(?:TemplateError|UndefinedError)|roles must alternate",
              "The model's chat template refused a request's messages.",
              "Send the roles and fields that it expects, or give another with --chat-template."),
    KnownLine("tool-flags", "error", r"requires --enable-auto-tool-choice|tool-choice requires --tool-call-parser",
              "Automatic tool calls need two flags.", "Add both --enable-auto-tool-choice and --tool-call-parser."),
    KnownLine("parser", "error",
              r"invalid (?:tool call|reasoning) parser|(?:Tool|Reasoning) parser '\S+' not found"
              r"|argument --(?:tool-call|reasoning)-parser: invalid|tool_parser:\S+ which has not been registered",
              "This release has no parser of that name.", "Choose one that it lists, or use a later release."),
    KnownLine("parser-tokens", "error", r"[Pp]arser could not locate .{0,60}tokens?",
              "The tokenizer lacks the tokens that the parser looks for, so the parser is for another model.",
              "Choose the model's own --tool-call-parser or --reasoning-parser."),
    KnownLine("lora-rank", "error", r"LoRA rank \d+ is greater than max_lora_rank",
              "The adapter's rank is above the server's limit.", "Raise --max-lora-rank to that rank."),
    KnownLine("lora-adapter", "error",
              r"expected target modules in|is unsupported LoRA weight|only supports modules_to_save being None"
              r"|does not yet support DoRA",
              "The adapter changes modules, or uses a method, that vLLM's LoRA does not support.",
              "Merge it into the original, and quantize the result."),
    KnownLine("lora-model", "error",
              r"(?:LoRA is not supported (?:for|with)|is not supported for LoRA|does not support LoRA)"
              r"|Unsupported base layer: |MoE LoRA requires",
              "vLLM has no LoRA for this architecture, quantization method or backend.",
              "Drop --enable-lora. Merge the adapter into the original, and quantize the result."),
    KnownLine("lora-missing", "error", r"No adapter found for|but LoRA is not enabled",
              "The adapter's path holds no adapter, or the server has no LoRA.",
              "Give the folder with adapter_config.json, and add --enable-lora."),
    KnownLine("speculative-config", "error",
              r"draft model should have the same vocabulary|num_speculative_tokens(?::\d+)? (?:must be|was provided)"
              r"|(?:Unknown|Unsupported) speculative method|does not contain MTP weights"
              r"|Speculative decoding with draft model is not supported|not supported with speculative method",
              "The settings for speculative decoding do not suit this model or this release.",
              "Correct --speculative-config as the message says, or drop it."),
    KnownLine("hybrid-cache", "error", r"Hybrid KV cache manager is disabled but failed",
              "A hybrid model needs the hybrid cache manager, which a flag or a KV connector has turned off.",
              "Drop --disable-hybrid-kv-cache-manager, or the --kv-transfer-config whose connector lacks support."),
    KnownLine("runner", "error", r"not support `--runner|This model does not support (?:generation|pooling)",
              "The model is not of the kind that --runner or the request asks for.",
              "Use --runner pooling for embedders and rerankers, and drop it for generation."),
    KnownLine("media-limit", "error", r"At most \d+ \w+\(s\) may be provided|is only supported for multimodal models",
              "A request or a flag has more images, videos or recordings than the server or the model takes.",
              "Raise the limit for each prompt, or drop it for a text model."),
    KnownLine("prompt-too-long", "error",
              r"Error: .{0,120}(?:maximum context length is|is longer than the (?:maximum model|model's context) len)",
              "A request was longer than the server's context.", "Shorten it, or raise --max-model-len.",
              secondary=True),
    KnownLine("flags", "error",
              r"error: (?:unrecognized arguments|argument --|ambiguous option|the following arguments are required)"
              r"|(?:Engine|Server)Args\.__init__\(\) got an unexpected keyword",
              "This release does not take the command's arguments.", "Start from the planned command.", PLAN,
              sglang="Compare the command with this release's --help."),
    KnownLine("main-guard", "error",
              r"An attempt has been made to start a new process before|Cannot re-initialize CUDA in forked subprocess",
              "vLLM starts worker processes, and the script is not safe to fork or to import again.",
              "Put the script's work under if __name__ == '__main__', and use no GPU before the engine starts."),
)
# fmt: on
