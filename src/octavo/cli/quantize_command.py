"""`octavo quantize`."""

from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

import octavo
from octavo.cli import options, printing
from octavo.cli.options import OUTPUT, examples, flag
from octavo.display import checkpoints, measurements
from octavo.distributed.launch import launched
from octavo.errors import UntimeableError
from octavo.registry import METHODS, WRITTEN_FORMATS
from octavo.scheme import SCHEMES
from octavo.util.progress import log

EXAMPLES = examples(
    (
        "Quantize to W8A8, with the built-in calibration text.",
        "octavo quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smollm",
    ),
    ("Merge a LoRA adapter, and finish the model card.", "octavo quantize my-adapter -o my-model --report"),
    ("Choose what suits a GPU, with your own text.", "octavo quantize my-model -o out --gpu h100 --calib chats.jsonl"),
)
SOURCE, RESULT, METHOD, CALIBRATION, HARDWARE = "Source", "Result", "Method", "Calibration", "Hardware"
MODEL_HELP = "A model, a PEFT adapter or a trainer's checkpoint, as a folder, a Hub id or id@revision."
BASE_HELP = "The model to merge an adapter into. Default: the one that the adapter names."
RECIPE_HELP = "A YAML file with any of these options, or llm-compressor's recipe.yaml. Flags override it."
REPORT_HELP = "Then run `octavo eval` and `octavo bench`, which complete the model card."
SCHEME_HELP = " ".join(f"{name} has {scheme.describe()}." for name, scheme in SCHEMES.items())
METHOD_HELP = ", ".join(f"{name} ({entry.title})" for name, entry in METHODS.items())
FORMAT_HELP = f"One of {', '.join(WRITTEN_FORMATS)}. Default: the first."
PRESET_HELP = "How much time to spend on accuracy. It chooses the methods that no other flag gives."
GROUP_HELP = "With w8a16 or fp8, give every N weights a scale. With fp8-block, use blocks of N by N."
ASYMMETRIC_HELP = "With w8a8, give each token's activations a zero point. vLLM uses it, but SGLang ignores it."
INCLUDE_HELP = "Also quantize the head, the embeddings, the MTP layers (mtp) or the vision tower (vision). Repeatable."
SCALES_HELP = "How weight scales are chosen. Default: mse for fp8, and otherwise minmax."
CALIB_HELP = "A file, a folder, a Hub dataset, or self for text that the model writes. Repeatable."
SMOOTH_HELP = "Move activation outliers into the weights, as SmoothQuant does. Default: on for w8a8."
ROTATE_HELP = "Rotate the residual stream (R1) and the attention values (R2), as QuaRot and SpinQuant do."
LEARN_HELP = "With --rotate and w8a8, fit R1 to the calibration text."
MAX_KL_HELP = "Move the most sensitive layers to w8a16, then to float, until the KL divergence is under X."


def switch(name: str, help: str, panel: str | None = None) -> Any:
    return Option(f"--{name}/--no-{name}", help=help, rich_help_panel=panel)


# Every default is None, which leaves the choice to the recipe file and then to `Recipe`.
def quantize(
    context: typer.Context,
    model: Annotated[str | None, Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    out: Annotated[str | None, options.OUT] = None,
    recipe: Annotated[str | None, flag("FILE", RECIPE_HELP)] = None,
    preset: Annotated[str | None, flag("fast|default|best", PRESET_HELP)] = None,
    base: Annotated[str | None, flag("MODEL", BASE_HELP, SOURCE)] = None,
    tokenizer: Annotated[str | None, flag("MODEL", "Take the tokenizer from this folder or Hub id.", SOURCE)] = None,
    scheme: Annotated[str | None, flag("NAME", f"{SCHEME_HELP} Default: w8a8, if the format has it.", RESULT)] = None,
    group_size: Annotated[int | None, flag("N", GROUP_HELP, RESULT)] = None,
    static: Annotated[bool | None, switch("static", "Calibrate one activation scale for each layer.", RESULT)] = None,
    asymmetric: Annotated[bool | None, switch("asymmetric", ASYMMETRIC_HELP, RESULT)] = None,
    kv_cache: Annotated[str | None, flag("fp8|none", "Calibrate scales for an FP8 KV cache.", RESULT)] = None,
    ignore: Annotated[
        list[str] | None, flag("PATTERN", "Leave modules unquantized, by name, glob or re:REGEX. Repeatable.", RESULT)
    ] = None,
    include: Annotated[list[str] | None, flag("PART", INCLUDE_HELP, RESULT)] = None,
    max_kl: Annotated[float | None, flag("X", MAX_KL_HELP, RESULT)] = None,
    format: Annotated[str | None, flag("NAME", FORMAT_HELP, RESULT)] = None,
    dtype: Annotated[str | None, flag("DTYPE", options.DTYPE_HELP, RESULT)] = None,
    kind: Annotated[
        str | None, flag("KIND", "One of generator, embedder, reranker, classifier. Default: detected.", RESULT)
    ] = None,
    method: Annotated[str | None, flag("NAME", f"One of {METHOD_HELP}. Default: the first.", METHOD)] = None,
    scales: Annotated[str | None, flag("minmax|mse", SCALES_HELP, METHOD)] = None,
    steps: Annotated[int | None, flag("N", "AutoRound's tuning steps for each block. Default: 200.", METHOD)] = None,
    smooth: Annotated[bool | None, switch("smooth", SMOOTH_HELP, METHOD)] = None,
    rotate: Annotated[str | None, flag("r1r2|r2|none", ROTATE_HELP, METHOD)] = None,
    learn_rotation: Annotated[bool | None, switch("learn-rotation", LEARN_HELP, METHOD)] = None,
    calib: Annotated[list[str] | None, flag("SOURCE[:COUNT]", CALIB_HELP, CALIBRATION)] = None,
    calib_columns: Annotated[str | None, flag("A,B", options.COLUMNS_HELP, CALIBRATION)] = None,
    samples: Annotated[int | None, flag("N", "Use at most N samples. Default: 128.", CALIBRATION)] = None,
    seq_len: Annotated[int | None, flag("N", "Truncate samples to N tokens. Default: 1024.", CALIBRATION)] = None,
    seed: Annotated[int | None, flag("N", "The random seed for choosing samples and rotations.", CALIBRATION)] = None,
    max_memory: Annotated[str | None, flag("8GiB", "Keep activations on disk beyond this much.", CALIBRATION)] = None,
    device: Annotated[str | None, flag("DEVICE", options.DEVICE_HELP, HARDWARE)] = None,
    gpu: Annotated[
        str | None, flag("NAME", f"{options.GPU_HELP} Defaults suit it, and what fails on it is refused.", HARDWARE)
    ] = None,
    tp: Annotated[int | None, flag("N", options.TP_HELP, HARDWARE)] = None,
    vllm: Annotated[str | None, flag("VERSION", options.VLLM_HELP, HARDWARE)] = None,
    engine: Annotated[str | None, flag("vllm|sglang", options.ENGINE_HELP, HARDWARE)] = None,
    verify: Annotated[
        bool | None, switch("verify", "Reload the result and measure its error. Default: on.", OUTPUT)
    ] = None,
    report: Annotated[bool | None, switch("report", REPORT_HELP, OUTPUT)] = None,
    tasks: Annotated[
        list[str] | None, flag("NAMES", "With --report, tasks as `octavo eval` takes them.", OUTPUT)
    ] = None,
    limit: Annotated[int | None, flag("N", "With --tasks, use at most N questions of each.", OUTPUT)] = None,
    overwrite: Annotated[bool | None, switch("overwrite", options.OVERWRITE_HELP, OUTPUT)] = None,
    dry_run: Annotated[
        bool | None, switch("dry-run", "Only estimate the time, memory, disk space and size.", OUTPUT)
    ] = None,
    json: Annotated[bool | None, switch("json", options.JSON_HELP, OUTPUT)] = None,
) -> None:
    """Quantize a model, reload the result and compare it with the original."""
    with printing.reporting(bool(json)):
        from octavo import recipe_file

        flags = options.arguments(context)
        flags.pop("recipe", None)
        settings = (recipe_file.read(recipe) if recipe else {}) | flags
        # Under torchrun, only rank 0 writes to standard output.
        launch = launched()
        is_rank_zero = not launch or launch.rank == 0
    as_json = settings.get("json", False) and is_rank_zero
    with printing.reporting(as_json):
        choices = recipe_file.recipe_of(settings)
        if not {"model", "out"} <= settings.keys():
            raise octavo.OctavoError("Give a model and --out, as in: octavo quantize MODEL -o DIR")
        # A task's definition can run code, so a recipe file alone must not start one.
        if settings.get("tasks") and settings.get("report") and not (report or tasks):
            raise octavo.OctavoError(f"{recipe} names tasks, which can run code. If you trust them, add --report.")
        _require_report(settings)
        result = octavo.quantize(
            settings["model"],
            settings["out"],
            choices,
            verify=settings.get("verify"),
            # A recipe file may come from someone else, so it must not both choose a folder and overwrite it.
            overwrite=settings.get("overwrite", False) and (out is not None or bool(overwrite)),
            dry_run=settings.get("dry_run"),
            device=settings.get("device"),
            distributed=True,
            base=settings.get("base"),
            tokenizer=settings.get("tokenizer"),
        )
        if not is_rank_zero:
            return
        if not as_json:
            show = (
                checkpoints.print_estimate
                if result.get("dry_run")
                else partial(checkpoints.print_quantized, settings["out"])
            )
            show(result)
        if settings.get("report") and not result.get("dry_run"):
            result = result | _report(settings, result, as_json)
        if as_json:
            printing.print_json({"out": settings["out"], **result})
    raise typer.Exit(not result.get("ok", True))


def _require_report(settings: dict[str, Any]) -> None:
    """What would stop the report is refused before the model is quantized."""
    if settings.get("tasks") or settings.get("limit"):
        if not (settings.get("report") and settings.get("tasks")):
            raise octavo.OctavoError("--tasks and --limit are for the report. Give both --report and --tasks.")
        from octavo.evaluation.evaluate import require_tasks

        require_tasks(settings["tasks"], settings.get("limit"))


def _report(settings: dict[str, Any], manifest: dict[str, Any], as_json: bool) -> dict[str, Any]:
    """Runs `eval` and `bench`. The checkpoint is finished, so one that cannot run does not stop the other."""
    out, device = settings["out"], settings.get("device", "auto")
    # The original is named again, because this machine may have no cache in which to remember its path.
    base = None if manifest["source"]["revision"] else settings["model"]
    evaluate = partial(octavo.evaluate, tasks=settings.get("tasks"), limit=settings.get("limit"))
    steps: dict[str, Any] = {
        "eval": (evaluate, measurements.print_quality),
        "bench": (octavo.bench, measurements.print_speed),
    }
    report: dict[str, Any] = {"ok": True}
    for name, (measure, show) in steps.items():
        try:
            report[name] = measure(out, base, device=device)
        except octavo.OctavoError as error:
            log.warning("The checkpoint is written, but `octavo %s` could not run. %s", name, error)
            # Some formats and models can never be timed, and the card says so.
            report[name] = {"ok": isinstance(error, UntimeableError), "error": str(error)}
        else:
            if not as_json:
                print()
                show(report[name])
        report["ok"] &= report[name]["ok"]
    return report
