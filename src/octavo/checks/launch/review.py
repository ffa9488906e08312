"""`octavo check --command` and `--compose`: the findings on each launch of vLLM, and its corrected command."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octavo.checkpoint.source import Source
from octavo.checks.launch import (
    compose_services,
    conflict_checks,
    entry_checks,
    hardware_checks,
    invocation,
    model_checks,
    plan_request,
    redaction,
    shell_words,
    spelling_checks,
    value_checks,
)
from octavo.checks.launch import draft as drafts
from octavo.checks.launch.compose_services import Service
from octavo.checks.launch.draft import Draft
from octavo.checks.launch.flag_table import Release
from octavo.checks.launch.invocation import Invocation
from octavo.checks.launch.shell_words import Script, Word
from octavo.deploy import compatibility, findings, model_info, plan, target
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.shape import split_obstacle
from octavo.deploy.target import Target
from octavo.deploy.vllm import command
from octavo.errors import OctavoError
from octavo.util.files import PathLike, local_path

SGLANG_REFUSAL = (
    "Octavo checks only vLLM's commands, and this is SGLang's. To check its checkpoint, run: "
    "octavo check CHECKPOINT --gpu NAME --engine sglang"
)


@dataclass(frozen=True)
class Given:
    """What the user says beside the command."""

    checkpoint: PathLike | None
    gpu: str | None
    vllm: str | None
    driver: str | int | None


def of_command(text: str, given: Given) -> dict[str, Any]:
    script = Script(re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").strip("\ufeff \n"), "shell")
    found = list(invocation.in_script(script, Invocation(), []))
    if not found and invocation.SGLANG.search(text):
        raise OctavoError(SGLANG_REFUSAL)
    if not found:
        raise OctavoError(
            "The command does not start vLLM's server. Give one with `vllm serve`, "
            "`python -m vllm.entrypoints.openai.api_server`, or `docker run` and an image of vLLM."
        )
    return _summary([_review(found, script, given)])


def of_compose(file: PathLike, given: Given) -> dict[str, Any]:
    path = local_path(file)
    services, launches = compose_services.read(path), []
    for service in services:
        try:
            found = list(invocation.in_container(compose_services.container(service), Invocation()))
        except OctavoError as error:
            if "vllm" in service.text.lower():
                raise OctavoError(f"In the service {service.name}: {error}") from None
            continue
        if found:
            launches.append(_review(found, service, given))
    if not launches and any(invocation.SGLANG.search(service.text) for service in services):
        raise OctavoError(SGLANG_REFUSAL)
    if not launches:
        raise OctavoError(
            f"No service in {path} has a command that starts vLLM's server. If a script or another file holds it, give "
            "that command to --command."
        )
    return _summary(launches)


def _summary(launches: list[dict[str, Any]]) -> dict[str, Any]:
    """The first launch's result, with the verdicts and the findings of all."""
    starts = {launch["starts"] for launch in launches}
    return launches[0] | {
        "ok": all(launch["ok"] for launch in launches),
        "starts": False if False in starts else None if None in starts else True,
        "findings": [finding for launch in launches for finding in launch["findings"]],
        "launches": launches,
    }


def _review(found: list[Invocation], origin: Script | Service, given: Given) -> dict[str, Any]:
    launch = found[0]
    if not launch.words:
        raise OctavoError("The command gives vLLM no model and no flag. Give the whole command.")
    release, deployment = _platform(launch, given)
    draft = drafts.start(launch.words, release)
    secrets = [word.text for one in draft.arguments if redaction.is_secret(one.spelling) for word in one.values]
    entry_checks.read_config(draft, launch)
    spelling_checks.check(draft)
    is_ascend = bool(launch.container and launch.container.is_ascend) or bool(
        deployment and deployment.hardware.is_ascend
    )
    value_checks.check(draft, is_ascend)
    conflict_checks.repeats(draft, launch.words)
    entry_checks.check(draft, launch, deployment, given.vllm is not None)
    if len(found) > 1:
        draft.report(
            "unchecked", "unknown", f"Only the first of {len(found)} launches is checked.", "Check each alone."
        )
    if isinstance(origin, Service) and "extends" in origin.settings:
        message = "The service extends one in another file, which is not read."
        draft.report("unchecked", "unknown", message, "Check what `docker compose config` prints.")
    opened = _open_model(draft, launch, given.checkpoint)
    figures = _check_against(draft, launch, opened, deployment)
    model = opened[1] if opened else None

    report = [
        replace(one, message=redaction.redact_message(one.message), command=redaction.redact(one.command, secrets))
        for one in draft.findings
    ]
    starts = findings.starts(report)
    left = [finding for finding in draft.findings if finding.level == "error" and finding not in draft.corrected]
    return {
        "ok": findings.passed(report),
        "checkpoint": opened[0].name if opened else None,
        "format": model.format if model else None,
        "schemes": sorted({str(scheme) for _, scheme in model.layers if scheme}) if model else [],
        "hashed": False,
        "provenance": None,
        "target": str(plan_request.laid_out(draft, deployment)) if deployment else None,
        "starts": starts if deployment or starts is False else None,
        "speed": None,
        "kernels": [],
        "memory": None,
        **figures,
        "findings": findings.as_json(report),
        "service": origin.name if isinstance(origin, Service) else None,
        "vllm": str(release.version),
        "uncorrected": list(dict.fromkeys(finding.id for finding in left)),
        **_corrected(draft, launch, origin, secrets),
    }


def _platform(launch: Invocation, given: Given) -> tuple[Release, Target | None]:
    container = launch.container
    vllm = given.vllm or (container.release if container else None)
    gpu = given.gpu or (container.gpu if container else None)
    if given.driver and not gpu:
        raise OctavoError("--driver is about some hardware. Add --gpu NAME.")
    deployment = target.resolve(gpu, 1, vllm, driver=given.driver) if gpu else None
    version = deployment.version if deployment else target.parse_version(vllm or target.NEWEST)
    return Release(version, bool(given.vllm) or not container or container.is_stock), deployment


def _open_model(draft: Draft, launch: Invocation, checkpoint: PathLike | None) -> tuple[Source, ModelInfo] | None:
    opened = plan.open_model(checkpoint) if checkpoint is not None else None
    try:
        source, name = opened or plan.open_model(_model_name(draft, launch))
        source = model_checks.overridden(source, draft)
        return source, model_info.from_config(source, name[0])
    except (OctavoError, OSError, ValueError) as error:
        cause = re.split(r"(?<=\.) (?=[A-Z])", str(error))[0]
        message = f"The flags were not checked against the model, and its memory was not planned. {cause}"
        draft.report("unchecked", "unknown", message, "Give its folder, Hub id or config.json as CHECKPOINT.")
        return None


def _model_name(draft: Draft, launch: Invocation) -> str | Path:
    model = draft.model
    if not model or (model.spelling and not model.values):
        raise OctavoError("The command names none.")
    word = model.values[0] if model.spelling else model.words[0]
    if not word.is_known:
        raise OctavoError("Its name has a variable.")
    if launch.container and (path := launch.container.on_host(word.text)):
        return path
    if launch.container and word.text.startswith(("/", ".", "~")):
        raise OctavoError(f"No volume maps {word.text[:200]} to a folder here.")
    revision = draft.text("--revision")
    return f"{word.text}@{revision}" if revision and not local_path(word.text).exists() else word.text


def _check_against(
    draft: Draft, launch: Invocation, opened: tuple[Source, ModelInfo] | None, deployment: Target | None
) -> dict[str, Any]:
    """The checks that the model and the hardware bear on. The result has the plan's figures, if there is a plan."""
    figures, tool_parser, implied = {}, None, []
    # Without --gpu, this stands in where only the release matters.
    anywhere = deployment or target.resolve("H100", vllm=str(draft.release.version))
    if opened:
        source, model = opened
        tool_parser = command.tool_parser(source, model)
        model_checks.check(draft, source, model, launch.variables)
        if model.kind == "generator" and not anywhere.hardware.is_ascend:
            caches = not model.shape.recurrent or anywhere.since("0.28.0")
            implied = ["--enable-chunked-prefill", *["--enable-prefix-caching"] * caches]
    else:
        model_checks.quantization_name(draft, False)
    conflict_checks.check(draft, tool_parser)
    conflict_checks.devices(draft, launch)
    if deployment:
        hardware_checks.check_device(draft, deployment, opened[1] if opened else None)
    if opened and deployment:
        figures = hardware_checks.check_plan(draft, *opened, deployment)
    elif opened:
        _without_hardware(draft, opened[1], anywhere)
    value_checks.defaults(draft, implied)
    return figures


def _without_hardware(draft: Draft, model: ModelInfo, anywhere: Target) -> None:
    tp = plan_request.laid_out(draft, anywhere).tp
    if obstacle := split_obstacle(model.shape, tp, plan_request.uses_vision(draft)):
        draft.report("tensor-parallel", "error", f"--tensor-parallel-size {obstacle}.", "Use a size that does.")
    for finding in compatibility.cache_risk(model, plan_request.wants_fp8_cache(draft, model, anywhere)):
        draft.add(finding)


def _corrected(draft: Draft, launch: Invocation, origin: Script | Service, secrets: list[str]) -> dict[str, Any]:
    for argument in [one for one in draft.arguments if redaction.is_secret(f"{one.spelling}.{one.key}".strip("."))]:
        if not all(redaction.is_variable(word.shown) for word in argument.values):
            name = f"{argument.name}.{argument.key}".strip(".")
            draft.swap(argument, name, Word(shell_words.UNKNOWN, redaction.placeholder(argument.key or name)))
    before = [*entry_checks.surplus(launch), *launch.words]
    changes = shell_words.rewrite(before, draft.words, list(launch.context))
    if isinstance(origin, Script):
        text, compose = changes.get(origin, [origin.text])[0], None
    else:
        text = " ".join(["vllm", "serve", *map(shell_words.quote, draft.words)]).replace("$$", "$")
        compose = compose_services.corrected(origin, changes, secrets)
    return {"changed": bool(draft.corrected), "command": redaction.redact(text, secrets), "compose": compose}
