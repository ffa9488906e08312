"""`octavo serve`: the command line that a checked and planned checkpoint is served with."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from octavo.checkpoint.source import fetch, locate
from octavo.deploy import compatibility, findings, model_info, plan, target
from octavo.deploy.findings import Finding
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.vllm import command
from octavo.deploy.vllm.capacity import Options
from octavo.errors import OctavoError, VerdictError

# Flags that split or offload the weights in ways that the plan does not cover.
_UNPLANNED = {"--pipeline-parallel-size", "-pp", "--cpu-offload-gb", "--enable-expert-parallel"}
_MULTI_NODE = {"--nnodes", "-n", "--distributed-executor-backend", "--data-parallel-address", "--kv-transfer-config"}


@dataclass(frozen=True)
class ServeCommand:
    program: str
    arguments: list[str]
    defaults: dict[str, str]  # for environment variables that are not set
    target: str
    findings: list[dict[str, Any]]


def prepare(checkpoint: str, host: str, port: int | None, extra: list[str], checked: bool) -> ServeCommand:
    """`extra` is passed on to vLLM. The check and the plan take account of its flags."""
    engine, user_flags = target.require_vllm(), command.parse(extra)
    deployment = target.this_machine(engine, command.number(user_flags, "--tensor-parallel-size") or 1)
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
        _, planned, flags = plan.outcome(source, info, _request(info, deployment, user_flags))
        report += compatibility.as_unknown(planned) if user_flags.keys() & _UNPLANNED else planned
    if checked and not findings.passed(report):
        errors = "\n".join(f"  {findings.sentence(finding)}" for finding in report if finding.level == "error")
        raise VerdictError(
            f"{checkpoint} is not fit to serve on {deployment}. --no-check starts vLLM anyway.\n{errors}"
        )

    flags["--host"] = host
    if port is not None:
        flags["--port"] = str(port)
    arguments = [*command.arguments(names, command.without(flags, user_flags)), *extra]
    loopback = user_flags.get("--host", host) in ("127.0.0.1", "::1", "localhost")
    if not loopback and "--api-key" not in user_flags and not os.environ.get("VLLM_API_KEY"):
        message = "Whoever can reach this machine can use the server."
        report.append(Finding("no-key", "warning", message, "Set VLLM_API_KEY, or put it behind a proxy."))
    # vLLM's own processes would otherwise listen for each other on the machine's external address.
    defaults = {"VLLM_HOST_IP": "127.0.0.1"} if loopback and not user_flags.keys() & _MULTI_NODE else {}
    return ServeCommand(engine.program, arguments, defaults, str(deployment), findings.as_json(report))


def _request(info: ModelInfo, deployment: target.Target, flags: command.Flags) -> plan.Request:
    """What the user's vLLM flags ask of the plan."""
    if (cache := flags.get("--kv-cache-dtype")) == "auto":
        fp8_cache = command.implies_fp8_cache(info, deployment)
    else:
        fp8_cache = cache.startswith("fp8") if cache else plan.wants_fp8_cache(None, info, deployment)
    drafts = re.search(r"num_speculative_tokens\W+(\d{1,2})", flags.get("--speculative-config") or "")
    options = Options(
        fp8_cache=fp8_cache,
        mtp=int(drafts[1]) if drafts and info.shape.draft_layers else 0,
        vision="--language-model-only" not in flags,
        batch_tokens=command.number(flags, "--max-num-batched-tokens"),
    )
    length, cache_bytes = command.number(flags, "--max-model-len"), command.number(flags, "--kv-cache-memory-bytes")
    return plan.Request(deployment, options, length, cache_bytes)
