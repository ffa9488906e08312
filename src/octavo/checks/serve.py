"""`octavo serve`: the command line that a checked and planned checkpoint is served with."""

import os
from dataclasses import dataclass, replace
from typing import Any

from octavo.checkpoint.source import fetch, locate
from octavo.checks.launch import draft, entry_checks, plan_request
from octavo.checks.launch.draft import Draft
from octavo.checks.launch.flag_table import Release
from octavo.checks.launch.invocation import Invocation
from octavo.checks.launch.shell_words import Word
from octavo.deploy import compatibility, findings, model_info, plan, target
from octavo.deploy.findings import Finding
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.vllm import command
from octavo.errors import OctavoError, VerdictError


@dataclass(frozen=True)
class ServeCommand:
    program: str
    arguments: list[str]
    defaults: dict[str, str]  # for environment variables that are not set
    target: str
    findings: list[dict[str, Any]]


def prepare(checkpoint: str, host: str, port: int | None, extra: list[str], checked: bool) -> ServeCommand:
    """`extra` is passed on to vLLM. The check and the plan take account of its flags."""
    engine = target.require_vllm()
    device = target.this_machine(engine, 1)
    own = draft.start(list(map(Word, extra)), Release(device.version))
    entry_checks.read_config(own, Invocation())
    deployment = plan_request.laid_out(own, device)
    source = fetch(locate(checkpoint), weights=False)
    names = plan.model_arguments(checkpoint, source)

    report, info, flags = [], None, command.Flags()
    if checked:
        from octavo.checks import integrity  # Imported late, because nothing else here needs torch.

        examined = integrity.examine(source, names[0])
        info = examined.info
        # People often edit a chat template or a sampling default, which should not keep the server from starting.
        for finding in examined.findings:
            report.append(replace(finding, level="warning") if finding.id == "file-changed" else finding)
    try:
        info = info or model_info.from_config(source, names[0])
    except OctavoError as error:
        report.append(Finding("not-planned", "unknown", f"It is served without a plan. {error}"))
    if info:
        _, planned, flags = plan.outcome(source, info, _request(own, info, deployment))
        report += compatibility.as_unknown(planned) if own.is_open or plan_request.unplanned(own) else planned
    if checked and not findings.passed(report):
        errors = "\n".join(f"  {findings.sentence(finding)}" for finding in report if finding.level == "error")
        raise VerdictError(
            f"{checkpoint} is not fit to serve on {deployment}. --no-check starts vLLM anyway.\n{errors}"
        )

    flags["--host"] = host
    if port is not None:
        flags["--port"] = str(port)
    given: command.Flags = dict.fromkeys(argument.name for argument in own.arguments)
    arguments = [*command.arguments(names, command.without(flags, given)), *extra]
    loopback = (own.text("--host") or host) in ("127.0.0.1", "::1", "localhost")
    if not loopback and "--api-key" not in given and not os.environ.get("VLLM_API_KEY"):
        message = "Whoever can reach this machine can use the server."
        report.append(Finding("no-key", "warning", message, "Set VLLM_API_KEY, or put it behind a proxy."))
    # vLLM's own processes would otherwise listen for each other on the machine's external address.
    is_alone = not plan_request.spans_machines(own) and "--kv-transfer-config" not in given
    defaults = {"VLLM_HOST_IP": "127.0.0.1"} if loopback and is_alone else {}
    return ServeCommand(engine.program, arguments, defaults, str(deployment), findings.as_json(report))


def _request(own: Draft, info: ModelInfo, deployment: target.Target) -> plan.Request:
    """Unless the user's flags choose the cache's type, the checkpoint's KV scales are used."""
    request = plan_request.request(own, info, deployment)
    if own.last("--kv-cache-dtype"):
        return request
    return replace(request, options=replace(request.options, fp8_cache=plan.wants_fp8_cache(None, info, deployment)))
