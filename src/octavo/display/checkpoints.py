"""The summaries of `quantize` and `convert`."""

import os
import re
import shlex
from collections import Counter
from pathlib import Path
from statistics import mean
from typing import Any

from octavo.card import tables
from octavo.display.text import print_rows
from octavo.errors import abbreviate
from octavo.manifest import Coverage, Skipped
from octavo.registry import METHODS
from octavo.results import KlContext
from octavo.util.files import PathLike, format_size
from octavo.util.progress import duration


def print_quantized(out: PathLike, manifest: dict[str, Any]) -> None:
    rows = {
        "Method": _describe_method(manifest),
        "Size": _size_change(manifest["source"]["weights_bytes"], manifest["weights_bytes"]),
    }
    if quantized := manifest["source"]["quantized"]:
        rows["Source"] = f"{quantized}, whose decoded weights stand in for the original below"
    if manifest["source"]["adapter"]:
        base = manifest["source"]["base"]
        rows["Adapter"] = f"merged into {base['name']}" if base else "merged"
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
    _print_checkpoint(out, manifest, rows)


def _quality_rows(verification: dict[str, Any] | None) -> dict[str, str]:
    if not verification:
        return {"Quality": "not verified"}
    if verification["logit_error"] is not None:
        templates = {"Logits": "off by {logit_error:.1%} of their spread (limit {logit_limit:.0%})"}
        if verification["kl"] is not None:
            quality = "{top1:.1%} of predictions keep their label, with KL divergence {kl:.4f} (limit {limit})"
            templates = {"Quality": quality} | templates
    elif verification["kl"] is not None:
        templates = kl_rows(verification) | {"Top-1": "{top1:.1%} agreement over {text[tokens]:,} tokens"}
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


def print_estimate(estimate: dict[str, Any]) -> None:
    rows = {
        "Method": _describe_method(estimate),
        "Size": _size_change(estimate["source_bytes"], estimate["output_bytes"]),
        "Memory": _peak(estimate["memory_bytes"], estimate["installed_memory_bytes"], "of memory here"),
        "Disk": _peak(estimate["disk_bytes"], estimate["free_disk_bytes"], "free"),
        "Time": "not measured, because a block does not fit",
    }
    if estimate["seconds"]:
        rows["Time"] = _stage_times(estimate["seconds"])
    if estimate["recipe"]["max_kl"]:
        rows["Size"] += ", and more if --max-kl moves layers to float"
    if needed := estimate["device_memory_bytes"]:
        rows["GPU"] = _peak(needed, estimate["free_device_memory_bytes"], f"free on {estimate['device']}")
    title = "An estimate for this machine, not counting any download. Nothing was written."
    print_rows(title, [*rows.items(), *_coverage_rows(estimate)])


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


def print_converted(out: PathLike, manifest: dict[str, Any]) -> None:
    conversion = manifest["conversion"]
    rows = {
        "Format": f"{conversion['source_format']} -> {manifest['format']}",
        "Size": _size_change(conversion["source"]["weights_bytes"], manifest["weights_bytes"]),
        "Weights": f"all {conversion['codes']:,} quantized values read back unchanged",
        "Scales": "all unchanged",
    }
    if conversion["scales_rounded"]:
        rows["Scales"] = (
            "{scales_rounded:,} of {scales:,} rounded, by at most {largest_scale_change:.3%}; "
            "no layer changed by more than {largest_weight_change:.3%}"
        ).format(**conversion)
    _print_checkpoint(out, manifest, rows)


def _print_checkpoint(out: PathLike, manifest: dict[str, Any], details: dict[str, str]) -> None:
    """The summary of a checkpoint that `quantize` or `convert` wrote, around that command's own rows."""
    layer_counts = Counter(scheme for scheme in manifest["layers"].values() if scheme != "float")
    schemes = [f"{scheme} in {count:,} layers" for scheme, count in layer_counts.most_common()]
    if manifest["recipe"] and manifest["recipe"]["kv_cache"] != "none":
        schemes.append(f"{manifest['recipe']['kv_cache']} KV cache")
    rows = {
        "Model": f"{manifest['source']['family'] or manifest['source']['model_type']}, {manifest['kind']}",
        "Scheme": ", ".join(schemes),
        "Format": manifest["format"],
    } | details
    # A folder is named once, however many of its files were not copied.
    if left_out := dict.fromkeys("".join(name.partition("/")[:2]) for name in manifest["files_left_out"]):
        rows["Left out"] = abbreviate(list(left_out), 8)
    rows["Time"] = _stage_times(manifest["seconds"])
    upload = ("Publish", _upload_command(out, manifest))
    print_rows(f"Wrote {out}", [*rows.items(), *_coverage_rows(manifest), upload])


def kl_rows(verification: dict[str, Any]) -> dict[str, str]:
    """A generator's KL divergence with its interval and floor, on all tokens and without a chat template's."""
    record = KlContext.model_validate(verification)
    rows = {"Quality": f"KL divergence {verification['kl']:.4f} from the original (limit {verification['limit']})"}
    rows[""] = tables.kl_context(record)
    if record.content_kl is not None:
        limit = f" (limit {verification['content_limit']})" if verification["content_limit"] else ""
        rows["Content"] = f"KL divergence {record.content_kl:.4f} without the chat template's tokens{limit}"
        rows[" "] = tables.kl_context(record, content=True)
    return {label: text for label, text in rows.items() if text}


def _coverage_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    """What became 8-bit, what did not, and what was skipped, from a manifest or a dry run."""
    coverage = Coverage.model_validate(result["coverage"])
    skipped = tables.skipped(Skipped(**record) for record in result["skipped"])
    sections = {
        "8-bit": [tables.shares(coverage)],
        "Float": [f"{name}, {size}: {reason}" for name, size, reason in tables.largest_floats(coverage).rows],
        "Skipped": [f"{transform}, in {where}: {reason}" for transform, where, reason in skipped.rows],
        "WARNING": [coverage.warning] if coverage.warning else [],
    }
    return [("" if index else label, line) for label, lines in sections.items() for index, line in enumerate(lines)]


def _size_change(before: int, after: int) -> str:
    return f"{format_size(before)} -> {format_size(after)} ({after / before:.0%})"


def _stage_times(seconds: dict[str, float]) -> str:
    """The total, then each stage that took at least 1% of it, longest first."""
    total = sum(seconds.values())
    stages = [f"{stage} {duration(time)}" for stage, time in Counter(seconds).most_common() if time >= total / 100]
    return f"{duration(total)}: {', '.join(stages)}"


def _upload_command(out: PathLike, manifest: dict[str, Any]) -> str:
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", Path(os.path.realpath(out)).name).strip("-.") or "model"
    # The samples for Mobilint's compiler are the calibration text, as embeddings.
    private = (
        ["--exclude", "calibration/*"] if any(file.startswith("calibration/") for file in manifest["files"]) else []
    )
    return shlex.join(["hf", "upload", f"YOUR_NAME/{name}", os.fspath(out), ".", *private])
