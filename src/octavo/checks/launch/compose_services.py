"""The services of a Docker Compose file, and their corrected commands as YAML."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from octavo.checks.launch import containers, redaction, shell_words
from octavo.checks.launch.containers import Container
from octavo.checks.launch.shell_words import Script, Word
from octavo.errors import OctavoError
from octavo.util import bounded_yaml

MAX_SERVICES = 64
MAX_ITEMS = 1000  # in one command

Field = Script | list[Word]


@dataclass(frozen=True)
class Service:
    name: str
    settings: dict[str, Any]
    fields: dict[str, Field]  # `entrypoint` and `command`, if it has them
    folder: Path

    @property
    def text(self) -> str:
        return " ".join(_texts([self.settings.get(key) for key in ("image", "entrypoint", "command")]))


def read(path: Path) -> list[Service]:
    if path.is_dir() or not path.exists():
        raise OctavoError(f"There is no file {str(path)!r}. Give --compose a Docker Compose file.")
    services = _mapping(_mapping(bounded_yaml.read(path, bounded_yaml.TextLoader)).get("services"))
    if not services:
        raise OctavoError(f"{path} has no `services`. Give a Docker Compose file, or give the command to --command.")
    if len(services) > MAX_SERVICES:
        raise OctavoError(f"{path} has over {MAX_SERVICES} services. Give a file with only those that run vLLM.")
    found = []
    for name in services:
        settings = _extended(services, name)
        fields = {
            key: _field(settings[key], key, name) for key in ("entrypoint", "command") if settings.get(key) is not None
        }
        found.append(Service(str(name), settings, fields, path.parent))
    return found


def container(service: Service) -> Container:
    settings = service.settings
    words = {
        key: next(shell_words.statements(field, {}), []) if isinstance(field, Script) else field
        for key, field in service.fields.items()
    }
    listed = settings.get("environment")
    if isinstance(listed, dict):
        listed = [f"{name}={value}" for name, value in listed.items() if isinstance(value, str)]
    environment = shell_words.assignments(map(shell_words.item, _texts(listed)))
    volumes = []
    for volume in _list(settings.get("volumes")):
        text = f"{volume.get('source', '')}:{volume.get('target', '')}" if isinstance(volume, dict) else str(volume)
        volumes.append(containers.short_volume(text, _expanded(text)))
    return Container(
        image=_expanded(settings.get("image")).strip(shell_words.UNKNOWN),
        entrypoint=words.get("entrypoint"),
        command=words.get("command", []),
        name=service.name,
        environment=environment,
        mounts=containers.mounts(volumes, service.folder),
        devices=_devices(settings, environment),
        workdir=_expanded(settings.get("working_dir")),
    )


def corrected(service: Service, changes: dict[Script, list[str]], secrets: list[str]) -> str:
    """Its `command`, in the form that it had, and its `entrypoint` if that changes."""
    shown: dict[str, Any] = {}
    for key, field in service.fields.items():
        scripts = [field] if isinstance(field, Script) else [word.place.script for word in field if word.place]
        if key == "command" or "command" not in service.fields or changes.keys() & scripts:
            texts = [
                redaction.redact(text, secrets) for one in scripts for text in changes.get(one, [one.text.strip()])
            ]
            shown[key] = texts[0] if isinstance(field, Script) else texts
    return yaml.dump(shown, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else ">" if len(data) > 80 and " " in data else None
        # Compose reads YAML 1.2, in which more is a number than in PyYAML's 1.1.
        return self.represent_scalar("tag:yaml.org,2002:str", data, style or ("'" if data[:1].isdigit() else None))


_Dumper.add_representer(str, _Dumper.represent_str)


def _extended(services: dict[str, Any], name: str) -> dict[str, Any]:
    """With the settings of the services in this file that it extends. An `extends` that remains names another file."""
    settings = dict(_mapping(services[name]))
    for _ in services:
        base = settings.get("extends")
        base = base.get("service") if isinstance(base, dict) and "file" not in base else base
        if not isinstance(base, str) or base not in services:
            break
        del settings["extends"]
        inherited = _mapping(services[base])
        settings = inherited | settings | {"volumes": _list(inherited.get("volumes")) + _list(settings.get("volumes"))}
    return settings


def _field(value: Any, key: str, name: str) -> Field:
    if isinstance(value, str):
        return Script(value, "compose", True)
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise OctavoError(
            f"The `{key}` of the service {name} should be a string or a list of strings. Put quotes around any item "
            "that is JSON, is empty or has a colon and a space."
        )
    if len(value) > MAX_ITEMS:
        raise OctavoError(f"The `{key}` of the service {name} has over {MAX_ITEMS:,} items. Shorten it.")
    return list(map(shell_words.item, value))


def _devices(settings: dict[str, Any], environment: dict[str, str]) -> int | None:
    reserved = settings
    for key in "deploy", "resources", "reservations":
        reserved = _mapping(reserved.get(key))
    counts = []
    for request in map(_mapping, _list(reserved.get("devices")) + _list(settings.get("gpus"))):
        ids = ",".join(map(_expanded, _texts(request.get("device_ids"))))
        counts.append(containers.count_ids(ids) or containers.count(_expanded(request.get("count"))))
    if counts:
        return sum(filter(None, counts)) if all(counts) else None
    files = [] if settings.get("privileged") == "true" else _texts(settings.get("devices"))
    return containers.other_devices(files, environment)


def _expanded(value: Any) -> str:
    return shell_words.item(value).text if isinstance(value, str) else ""


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _texts(value: Any) -> list[str]:
    return [text for item in _list(value) for text in _list(item) if isinstance(text, str)]
