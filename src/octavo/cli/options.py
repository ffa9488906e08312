"""The arguments and options that several commands take."""

from typing import Annotated, Any

from typer import Argument, Context, Option


def flag(metavar: str, help: str, panel: str | None = None) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel=panel)


def examples(*pairs: tuple[str, str]) -> str:
    """The end of a command's help. Each pair says what a command does, and gives it."""
    return "\n\n".join(["Examples:", *(f"# {purpose}\n{command}" for purpose, command in pairs)])


def arguments(context: Context) -> dict[str, Any]:
    """A command's values by parameter name, without `as_json` and without those that are unset."""
    return {key: value for key, value in context.params.items() if key != "as_json" and value not in (None, (), [])}


DEPLOYMENT, OUTPUT = "Deployment", "Output"
GPU_HELP = "The hardware to deploy on, such as 3090, A100-40GB, 310P3, 310P3-patched, cpu or sm89:24GB."
TP_HELP = "The number of devices for tensor parallelism."
VLLM_HELP = "The version of vLLM. Default: the newest that Octavo knows."
ENGINE_HELP = "The serving engine to check against. Default: vllm."
DRIVER_HELP = "The version of NVIDIA's driver there, as nvidia-smi shows it."
DEVICE_HELP = "Where to compute: auto, cpu or cuda[:N]. Default: auto, which uses a GPU if torch finds one."
DTYPE_HELP = "The dtype of unquantized tensors: bfloat16, float16 or float32. Default: the model's own."
COLUMNS_HELP = "The fields of each record to read. Default: those with well-known names."
OVERWRITE_HELP = "Replace the checkpoint in DIR. Other files there are kept."
JSON_HELP = "Print one JSON object on standard output."
OUT = Option("--out", "-o", metavar="DIR", help="The folder to write.")

Checkpoint = Annotated[str, Argument(metavar="CHECKPOINT", help="A quantized model, as a folder, GGUF file or Hub id.")]
VllmFlags = Annotated[list[str] | None, Argument(metavar="[-- VLLM_FLAGS]", help="Flags to pass on to vLLM.")]
Json = Annotated[bool, Option("--json", help=JSON_HELP, rich_help_panel=OUTPUT)]
Device = Annotated[str, Option(metavar="DEVICE", help=DEVICE_HELP, show_default=False)]
Base = Annotated[str | None, flag("MODEL", "The original model. Default: the one that octavo.json names.")]
Report = Annotated[str | None, flag("DIR", "Also write a report, with its plots, to this folder.", OUTPUT)]
Tp = Annotated[int, flag("N", TP_HELP, DEPLOYMENT)]
Vllm = Annotated[str | None, flag("VERSION", VLLM_HELP, DEPLOYMENT)]
Engine = Annotated[str | None, flag("vllm|sglang", ENGINE_HELP, DEPLOYMENT)]
Driver = Annotated[str | None, flag("VERSION", DRIVER_HELP, DEPLOYMENT)]
KvCache = Annotated[
    str | None, flag("fp8|none", "The KV cache's type. Default: fp8 if the checkpoint has KV scales.", DEPLOYMENT)
]
