"""Errors in finding and reading a model's files, its tokenizer and its architecture."""

from octavo.deploy.known_lines.known_line import CHECK, CONVERT, UPGRADE, KnownLine

# fmt: off
ERRORS = (
    KnownLine("gated-repo", "error",
              r"GatedRepoError|trying to access a gated repo|Cannot access gated repo|Access to model \S+ is restrict",
              "The repository is gated, and no token with access to it was sent.",
              "Accept its terms on the Hub, and set HF_TOKEN where vLLM runs."),
    KnownLine("hub-unreachable", "error",
              r"LocalEntryNotFoundError|OfflineModeIsEnabled|We couldn't connect to '|Error: 429 Client Error"
              r"|Error: .{0,80}HTTPSConnectionPool\(host='[\w.-]{0,40}(?:huggingface|hf)[.-]",
              "The Hub could not be reached, and the files are not in the cache.",
              "Check the network and HF_HUB_OFFLINE, or download the model and give its folder."),
    KnownLine("model-not-found", "error",
              r"RepositoryNotFoundError|RevisionNotFoundError|HFValidationError|Error: Repo id must "
              r"|is not a local folder and is not a valid model|Invalid repository ID or local directory"
              r"|Incorrect path_or_model_id|Can't load the configuration of",
              "The model is neither a folder with a config nor a repository that this token can see.",
              "Check the path, and in a container that it is mounted. For a private repository, set HF_TOKEN."),
    KnownLine("gguf", "error",
              r"GGUF model with architecture|Unknown gguf model_type|Failed to map GGUF param|Unsupported GGUF quant"
              r"|Unrecognised GGUF reference|ValueError: Architecture \w+ not supported|valid GGMLQuantizationType"
              r"|GGUF quantization hasn't supported",
              "vLLM's GGUF loader does not cover this architecture, tensor type or split.",
              "Serve a safetensors checkpoint. Octavo converts Q8_0 files.", CONVERT),
    KnownLine("gguf-plugin", "error", r"\.gguf' is not a valid JSON|Unknown quantization method: gguf",
              "This vLLM does not read GGUF by itself. From 0.24.0, that takes a plugin.",
              "Install the plugin, or convert a Q8_0 file with octavo convert.", "pip install vllm-gguf-plugin",
              vllm_only=True),
    KnownLine("missing-file", "error",
              r"Cannot find any model weights|No model weights found|referenced in index but missing|file\(s\) missing"
              r"|does not appear to have a file named|Could not detect config format|No supported config format"
              r"|Could not locate the \S+\.py|No such file or directory: .{0,300}\.(?:safetensors|json|bin)\b"
              r"|Can't load (?:image |video )?(?:processor|feature extractor) for|Unrecognized (?:image )?process",
              "A file that the model needs is not in its folder. Quantizers often leave out the side files.",
              "Finish the download, or copy the file from the original.", CHECK),
    KnownLine("damaged-file", "error",
              r"SafetensorError|Error while deserializing header|PytorchStreamReader failed|invalid load key"
              r"|is not a valid JSON file",
              "A file of the checkpoint is cut or damaged, or is only a Git LFS pointer.",
              "Download it again. This names it.", CHECK),
    KnownLine("damaged-file", "error", r"^json\.decoder\.JSONDecodeError",
              "A JSON file of the checkpoint is cut or damaged, or is only a Git LFS pointer.",
              "Download it again. This names it.", CHECK, frame=r"json/__init__\.py:\d+, in load\b"),
    KnownLine("pickled-objects", "error", r"Weights only load failed",
              "A pickled weight file holds objects that torch does not load safely.",
              "Use a safetensors checkpoint. Octavo converts torchao's 8-bit ones.", CONVERT),
    KnownLine("remote-code", "error",
              r"contains custom code which must be executed|requires you to execute the \w+ file"
              r"|Failed to load the (?:model config|tokenizer|processor)\. If the",
              "The model's config or tokenizer may be code from its repository, which runs only with your consent.",
              "If you trust that code, add --trust-remote-code."),
    KnownLine("remote-code-import", "error", r"No module named 'transformers_modules",
              "The model's own code could not be imported from transformers' cache. A dot in the model's name breaks "
              "that in some releases.",
              "Serve it from a folder with no dot in its name, or drop --trust-remote-code if vLLM has the model."),
    KnownLine("tokenizer-version", "error",
              r"Tokenizer class \w+ does not exist|did not match any variant of untagged enum"
              r"|has no attribute '?all_special_tokens_extended",
              "The tokenizer's files, transformers and vLLM come from releases that do not fit one another.",
              "Give the original model as the tokenizer, or use a later vLLM with the transformers that it requires."),
    KnownLine("tokenizer-version", "error", r"'list' object has no attribute 'keys'",
              "transformers 5 saved extra_special_tokens as a list, which transformers 4 does not read.",
              "Copy tokenizer_config.json from the original.", frame=r"special_tokens"),
    KnownLine("tokenizer", "error",
              r"Couldn't instantiate the backend tokenizer|Can't load tokenizer|Converting from .{0,30}Tiktoken failed"
              r"|No tokenizer file found|Found 0 files matching the pattern",
              "The tokenizer's files are missing or damaged.", "Copy them from the original.", CHECK),
    KnownLine("tokenizer", "error", r"not NoneType|not a string|'NoneType' object has no",
              "The tokenizer's files are missing or damaged.", "Copy them from the original.", CHECK,
              frame=r"vocab_file|merges_file|LoadFromFile"),
    KnownLine("architecture-removed", "error", r"is not supported (?:in-tree )?anymore",
              "vLLM has dropped the model's architecture.", "Use the release or the plugin that the message names."),
    KnownLine("architecture", "error",
              r"are not supported for now|Transformers does not recognize this architecture|Cannot find model module"
              r"|has no (?:vLLM|SG[lL]ang) implementation|Transformers implementation of .{0,80} is not compatible"
              r"|Unsupported architectures: ",
              "This vLLM, or its transformers, does not have the model's architecture.", "Use a later release.",
              UPGRADE),
    KnownLine("model-config", "error",
              r"No model architectures are specified|Unrecognized model in |Invalid type of HuggingFace config",
              "config.json does not name the model's type and architecture as vLLM expects them.",
              "Take model_type and architectures from the original's config.json.", CHECK),
    KnownLine("config-version", "error",
              r"AttributeError: '(?!Vllm|Model|Cache|Parallel|Scheduler)\w{1,60}(?<!Quant)(?<!Marlin)Config' object has"
              r"|Found conflicts between 'rope_type|rope_(?:scaling|parameters)`? (?:should have|must be a dict)"
              r"|Unknown RoPE scaling type|is already used by a Transformers config|assert .factor. in rope_scaling",
              "The model's config is not in the form that this code expects, as when config.json, transformers and "
              "vLLM come from different releases.",
              "Use a later vLLM with the transformers that it requires, and compare config.json with the original's."),
    KnownLine("model-import", "error", r"failed to be inspected",
              "vLLM could not import the model's code, usually for a missing or mismatched package.",
              "Look for the import's own error earlier in the log.", secondary=True),
    KnownLine("disk-full", "error", r"Error: .{0,200}(?:No space left on device|Disk quota exceeded)",
              "A disk is full, or in a container its shared memory.",
              "Free space in HF_HOME, the caches and /tmp. In a container, add --ipc=host."),
    KnownLine("permission", "error", r"PermissionError: \[Errno 13\]|\[Errno 30\] Read-only file system",
              "vLLM's user may not read or write that path.",
              "Give it access, or set HOME and HF_HOME to folders that it can write."),
)
# fmt: on
