"""`octavo quantize`."""

from collections import Counter
from statistics import mean
from typing import Annotated, Any

import typer
from typer import Argument, Option

import octavo
from octavo.cli import options, printing
from octavo.cli.options import flag
from octavo.distributed.launch import launched
from octavo.registry import METHODS, WRITTEN_FORMATS
from octavo.scheme import SCHEMES
from octavo.util.files import format_size

RESULT, METHOD, CALIBRATION, HARDWARE = "Result", "Method", "Calibration", "Hardware"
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
    model: Annotated[str | None, Argument(metavar="MODEL", help="A folder, a Hub id, or id@revision.")] = None,
    out: Annotated[str | None, options.OUT] = None,
    recipe: Annotated[str | None, flag("FILE", "A YAML file with any of these options. Flags override it.")] = None,
    preset: Annotated[str | None, flag("fast|default|best", PRESET_HELP)] = None,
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
    verify: Annotated[bool | None, switch("verify", "Reload the result and measure its error. Default: on.")] = None,
    overwrite: Annotated[bool | None, switch("overwrite", options.OVERWRITE_HELP)] = None,
    dry_run: Annotated[bool | None, switch("dry-run", "Only estimate the time, memory, disk space and size.")] = None,
    json: Annotated[bool | None, switch("json", options.JSON_HELP)] = None,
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
        )
        if not is_rank_zero:
            return
        if as_json:
            printing.print_json({"out": settings["out"], **result})
        elif result.get("dry_run"):
            _print_estimate(result)
        else:
            _print_summary(settings["out"], result)


def _print_summary(out: str, manifest: dict[str, Any]) -> None:
    rows = {
        "Method": _describe_method(manifest),
        "Size": printing.size_change(manifest["source"]["weights_bytes"], manifest["weights_bytes"]),
    }
    if quantized := manifest["source"]["quantized"]:
        rows["Source"] = f"{quantized}, whose decoded weights stand in for the original below"
    if budget := manifest["budget"]:
        moved = [f"{count} to {scheme}" for scheme, count in Counter(budget["moved"].values()).items()]
        rows["Budget"] = f"of {budget['groups']} groups of layers, moved {' and '.join(moved) or 'none'}"
    if manifest["rounding"] and (losses := manifest["rounding"]["losses"]):
        remaining = mean(after / before if before else 1 for before, after in losses.values())
        rows["Tuning"] = f"{1 - remaining:.1%} less calibration loss than GPTQ, averaged over blocks"
    if (experts := manifest["experts"]) and not experts["few_tokens"]:
        rows["Experts"] = f"all {experts['total']:,} saw enough tokens to calibrate"
    rows |= _quality_rows(manifest["verification"])
    if manifest["source"]["tensors_only"]:
        rows["Quality"] = "UNKNOWN: quantized from its tensors alone, and never run"
    rows["Device"] = manifest["device"]
    printing.print_checkpoint(out, manifest, rows)


def _quality_rows(verification: dict[str, Any] | None) -> dict[str, str]:
    if not verification:
        return {"Quality": "not verified"}
    if verification["logit_error"] is not None:
        templates = {"Logits": "off by {logit_error:.1%} of their spread (limit {logit_limit:.0%})"}
        if verification["kl"] is not None:
            quality = "{top1:.1%} of predictions keep their label, with KL divergence {kl:.4f} (limit {limit})"
            templates = {"Quality": quality} | templates
    elif verification["kl"] is not None:
        templates = printing.kl_rows(verification) | {"Top-1": "{top1:.1%} agreement over {text[tokens]:,} tokens"}
        if verification["image_kl"] is not None:
            templates["Images"] = "KL divergence {image_kl:.4f} on answers about images (limit {limit})"
        if verification["same_output"] is not None:
            templates["Top-1"] = "{top1:.1%} agreement along the original's outputs"
            templates["Outputs"] = (
                "{same_output:.0%} are the original's word for word; {changed_words:.1%} of words differ"
            )
        if verification["accuracy"]:
            templates["Speech"] = "word error rate {accuracy[score]:.1%}, from {accuracy[base_score]:.1%}"
    elif verification["cosine"] is not None:
        templates = {"Quality": "Cosine similarity {cosine:.4f} (limit {limit}), at worst {worst_cosine:.4f}"}
    else:
        templates = {
            "Quality": "{rank_agreement:.1%} of pairs of passages keep their order (limit {limit:.0%})",
            "Top-1": "{top1:.1%} of queries keep their best passage",
        }
    return {label: template.format(**verification) for label, template in templates.items()}


def _print_estimate(estimate: dict[str, Any]) -> None:
    rows = {
        "Method": _describe_method(estimate),
        "Size": printing.size_change(estimate["source_bytes"], estimate["output_bytes"]),
        "Memory": _peak(estimate["memory_bytes"], estimate["installed_memory_bytes"], "of memory here"),
        "Disk": _peak(estimate["disk_bytes"], estimate["free_disk_bytes"], "free"),
        "Time": "not measured, because a block does not fit",
    }
    if estimate["seconds"]:
        rows["Time"] = printing.stage_times(estimate["seconds"])
    if estimate["recipe"]["max_kl"]:
        rows["Size"] += ", and more if --max-kl moves layers to float"
    if needed := estimate["device_memory_bytes"]:
        rows["GPU"] = _peak(needed, estimate["free_device_memory_bytes"], f"free on {estimate['device']}")
    title = "An estimate for this machine, not counting any download. Nothing was written."
    printing.print_rows(title, [*rows.items(), *printing.coverage_rows(estimate)])


def _peak(needed: int, available: int, resource: str) -> str:
    comparison = "MORE THAN" if needed > available else "of"
    return f"{format_size(needed)} at its peak, {comparison} the {format_size(available)} {resource}"


def _describe_method(record: dict[str, Any]) -> str:
    recipe, texts, steps = record["recipe"], record["calibration"], []
    if recipe["rotate"] != "none":
        steps.append(f"{'learned' if recipe['learn_rotation'] else 'QuaRot'} rotations ({recipe['rotate'].upper()})")
    if recipe["smooth"]:
        steps.append("SmoothQuant")
    steps.append("the source's own quantized weights" if record["kept_codes"] else METHODS[recipe["method"]].title)
    if recipe["scales"] == "mse":
        steps.append("MSE scales")
    if not texts:
        return ", ".join(steps)
    samples, tokens = (sum(text[key] for text in texts) for key in ("samples", "tokens"))
    return f"{', '.join(steps)}; calibrated on {tokens:,} tokens in {samples:,} samples"
