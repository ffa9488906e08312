"""All that can be said of a checkpoint without knowing the hardware."""

from dataclasses import dataclass, replace

from octavo.audit import side_files, tensors
from octavo.deploy import subject
from octavo.deploy.findings import Finding
from octavo.deploy.subject import Subject
from octavo.errors import OctavoError, UnreadableError
from octavo.manifest import Manifest
from octavo.models import declared
from octavo.models.source import Source
from octavo.pipeline import aim


@dataclass(frozen=True)
class Examined:
    findings: list[Finding]
    subject: Subject | None  # None: its config does not give its sizes
    opened: tensors.Opened
    record: Manifest | None


def examine(source: Source, name: str) -> Examined:
    record, found = side_files.manifest(source)
    opened = tensors.examine(source, name)
    found += opened.findings
    try:
        given = subject.from_config(source, name)
    except UnreadableError:
        raise
    except OctavoError:  # If that is a fault, the tensors have shown it.
        given = None
    if given and record and record.source.name != source.name and record.recipe:
        given = replace(given, original=record.source.name)
    if given and opened.model:
        format = opened.format.name if opened.format else declared.FLOAT
        given = replace(given, format=format, layers=aim.layers(opened.model, tensors.schemes(opened.model)))
    found += side_files.examine(source, given.kind if given else "generator")
    found += side_files.hashes(source, record) if record else []
    return Examined(found, given, opened, record)
