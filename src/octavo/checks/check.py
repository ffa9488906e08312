"""`octavo.check`: is the checkpoint sound, and will it start?"""

import os
from functools import partial
from typing import Any

from octavo import recipe_file
from octavo.checkpoint import quant_config
from octavo.checkpoint.source import fetch, locate
from octavo.checks.launch import review
from octavo.deploy import compatibility, findings, fit, target
from octavo.deploy.findings import Finding
from octavo.deploy.plan import model_arguments, wants_fp8_cache
from octavo.deploy.vllm import logs
from octavo.deploy.vllm.capacity import Options
from octavo.display import verdicts
from octavo.display.result import Result
from octavo.errors import OctavoError, from_os_error
from octavo.recipe import Recipe
from octavo.util.files import PathLike


def check(
    checkpoint: PathLike | None = None,
    *,
    gpu: str | None = None,
    tp: int = 1,
    vllm: str | None = None,
    kv_cache: str | None = None,
    recipe: Recipe | PathLike | None = None,
    log: PathLike | None = None,
    engine: str | None = None,
    driver: str | int | None = None,
    command: str | None = None,
    compose: PathLike | None = None,
) -> dict[str, Any]:
    """Check `checkpoint`, a folder or Hub id. With `gpu`, also whether it will start there, and on which kernels.

    With `log` alone, read that log of vLLM's or SGLang's instead. With `command` or `compose`, check the launch of vLLM
    in that text or Docker Compose file, which is never run; `checkpoint` then stands in for the model that it names.
    Returns `ok` and `findings`, among others. Raises `OctavoError` for bad input, but not for a faulty checkpoint.
    """
    show = partial(verdicts.print_verdict, log)
    if sum(given is not None for given in (log, command, compose)) > 1:
        raise OctavoError("--log, --command and --compose are separate checks. Give one at a time.")
    if command is not None or compose is not None:
        if tp != 1 or kv_cache or recipe or engine not in (None, "vllm"):
            raise OctavoError("A launch is checked by its own flags. Drop --tp, --kv-cache, --recipe and --engine.")
        return Result(_check_launch(command, compose, review.Given(checkpoint, gpu, vllm, driver)), show)
    if log is not None:
        if checkpoint or gpu or vllm or kv_cache or recipe or driver or tp != 1:
            raise OctavoError("--log reads only the log. Check the checkpoint with a second command.")
        return Result(logs.read(log), show)
    if checkpoint is None:
        raise OctavoError("Give a checkpoint, --command, --compose or --log, as in: octavo check CHECKPOINT --gpu NAME")
    if gpu is None and (tp != 1 or vllm or engine or driver):
        raise OctavoError("--tp, --vllm, --engine and --driver are about some hardware. Add --gpu NAME, or --gpu cpu.")
    deployment = None if gpu is None else target.resolve(gpu, tp, vllm, engine=engine, driver=driver)
    wants_fp8_cache(kv_cache)  # Refuses a bad value before any download.
    try:
        recipe_path = origin = None
        if recipe is not None and not isinstance(recipe, Recipe):
            recipe_path = os.fspath(recipe)
            settings = recipe_file.read(recipe_path)
            recipe, origin = recipe_file.recipe_of(settings), settings.get("model")
        source = fetch(locate(checkpoint), weights=False)
        # Imported late, so that bad arguments are refused before torch is loaded.
        from octavo.checks import integrity, provenance

        examined = integrity.examine(source, model_arguments(checkpoint, source)[0])
        report, info = examined.findings, examined.info
        if recipe:
            report += provenance.examine(source, examined.model, recipe, origin, recipe_path)
    except OSError as error:
        raise from_os_error(error) from None

    speed, kernels = None, []
    options = Options(wants_fp8_cache(kv_cache, info, deployment))
    if deployment and info:
        verdict = compatibility.judge(info, deployment, options.fp8_cache)
        speed, kernels = verdict.speed, verdict.kernels
        report += verdict.findings + fit.findings(fit.fit(info, deployment, options, None, None), info, deployment)
    elif deployment:
        report.append(Finding("no-sizes", "unknown", "Its config does not give the sizes that vLLM's rules need."))
    elif info:
        report += compatibility.cache_risk(info, options.fp8_cache)
    if info and engine != "sglang":
        report += compatibility.sglang_risk(info, for_vllm=deployment is not None)
    fields = {
        "ok": findings.passed(report),
        "checkpoint": source.name,
        "format": info.format if info else quant_config.format_name(source),
        "schemes": sorted({str(scheme) for _, scheme in info.layers if scheme}) if info else [],
        "hashed": source.manifest is not None,
        "provenance": all(finding.id != "provenance" for finding in report) if recipe else None,
        "target": str(deployment) if deployment else None,
        "starts": findings.starts(report) if deployment else None,
        "speed": speed,
        "kernels": kernels,
        "findings": findings.as_json(report),
    }
    return Result(fields, show)


def _check_launch(command: str | None, compose: PathLike | None, given: review.Given) -> dict[str, Any]:
    try:
        return review.of_command(command or "", given) if compose is None else review.of_compose(compose, given)
    except OSError as error:
        raise from_os_error(error) from None
