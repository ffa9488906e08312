"""A Docker Compose file for a planned command."""

import os
import textwrap
from typing import Any

import yaml

from octavo.deploy.findings import Finding
from octavo.deploy.sglang import server_command
from octavo.deploy.target import Target
from octavo.deploy.vllm.command import Flags, arguments
from octavo.errors import OctavoError
from octavo.util.files import local_path

# The release of vllm-ascend for each of vLLM's.
_ASCEND = {"0.23.0": "0.23.0"} | {
    version: f"{version}rc1" for version in ("0.24.0", "0.25.1", "0.26.0", "0.27.1", "0.28.0", "0.29.0", "0.35.0")
}
_ASCEND["0.30.0"] = "0.30.0rc2"
_ASCEND_FILES = (
    "/usr/local/bin/npu-smi",
    "/usr/local/dcmi",
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/version.info",
    "/etc/ascend_install.info",
)
_HEADERS = {
    "vllm": "# The port is open to this machine only. vLLM has no password unless VLLM_API_KEY is set in your shell.\n",
    "sglang": "# The port is open to this machine only. SGLang has no password unless you add --api-key.\n",
}


def render(model: list[str], local: bool, flags: Flags, target: Target, findings: list[Finding]) -> str:
    """`model` is the model's name, and any `--revision`."""
    # Names without values: Compose takes those from the shell, so that no secret is in the file.
    environment = ["VLLM_API_KEY"] if target.engine == "vllm" else []
    if local:
        folder = local_path(model[0]).resolve()
        volumes = [_mount(_literal(str(folder)), "/model")]
        model = ["/model", f"--served-model-name={folder.name}"]
    else:
        volumes = [_mount("${HOME}/.cache/huggingface", "/root/.cache/huggingface") | {"read_only": False}]
        environment.append("HF_TOKEN")
    service: dict[str, Any] = {
        "image": _image(target, findings),
        **({"environment": environment} if environment else {}),
    }
    service |= _process(model, flags, target) | {"ipc": "host"}
    if target.hardware.is_ascend:
        chips = (f"davinci{number}" for number in range(target.devices))
        service["devices"] = [f"/dev/{name}" for name in (*chips, "davinci_manager", "devmm_svm", "hisi_hdc")]
        volumes += [_mount(path, path) for path in _ASCEND_FILES]
    elif target.hardware.platform == "cuda":
        cards = {"driver": "nvidia", "count": target.devices, "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [cards]}}}
    remarks = ""
    for finding in findings:
        if finding.level == "error":
            warning = " ".join(f"THIS WILL NOT WORK AS IT IS. {finding.message} {finding.remedy}".split())
            remarks += "".join(f"# {line}\n" for line in textwrap.wrap(warning, 118))
    services = {target.engine: service | {"volumes": volumes}}
    return remarks + _HEADERS[target.engine] + yaml.safe_dump({"services": services}, sort_keys=False)


def _process(model: list[str], flags: Flags, target: Target) -> dict[str, list[str]]:
    if target.engine == "sglang":
        # It would listen only on the container's own loopback, which the published port does not reach.
        words = server_command.arguments(model, flags | {"--host": "0.0.0.0"})[len(server_command.PROGRAM) :]
        program, port = ["python3", *server_command.PROGRAM[1:]], 30000
    else:
        program, words, port = ["vllm", "serve"], arguments(model, flags)[2:], 8000
    words, ports = list(map(_literal, words)), [f"127.0.0.1:{port}:{port}"]
    if target.hardware.is_ascend:  # The image's own entrypoint prepares the chip's runtime, and then runs the command.
        return {"command": [*program, *words], "ports": ports}
    return {"entrypoint": program, "command": words, "ports": ports}


def write(file: str | os.PathLike[str], text: str, overwrite: bool) -> None:
    path = local_path(file)
    if path.is_dir():
        raise OctavoError(f"{path} is a folder. Give --compose the name of a file, such as compose.yaml.")
    if path.exists() and not overwrite and path.read_bytes() != text.encode():
        raise OctavoError(f"{path} exists. Choose another name, or add --overwrite.")
    path.write_text(text, encoding="utf-8")


def _image(target: Target, findings: list[Finding]) -> str:
    version, platform = str(target.version), target.hardware.platform
    if target.engine == "sglang":
        return f"lmsysorg/sglang:v{version}"
    if not target.hardware.is_ascend:
        build = "-cu129" if any(finding.id == "driver-needs-cu129" for finding in findings) else ""
        return f"vllm/vllm-openai{'-cpu' if platform == 'cpu' else ''}:v{version}{build}"
    if version not in _ASCEND:
        raise OctavoError(f"No Ascend image is known for vLLM {version}. Use --vllm {', '.join(sorted(_ASCEND))}.")
    return f"quay.io/ascend/vllm-ascend:v{_ASCEND[version]}{'-310p' if platform == '310p' else ''}"


def _mount(source: str, target: str) -> dict[str, Any]:
    return {"type": "bind", "source": source, "target": target, "read_only": True}


def _literal(text: str) -> str:
    """Escapes $NAME, which Compose would replace with a variable."""
    return text.replace("$", "$$")
