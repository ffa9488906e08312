"""The results of `eval` and `bench`."""

from typing import Any

from octavo.card import tables
from octavo.display.text import print_paragraph, print_table, wrap
from octavo.results import Quality, Retrieval, Speed, Tasks


def print_quality(outcome: dict[str, Any]) -> None:
    quality, retrieval, tasks, failures = {}, {}, {}, []
    for result in outcome["results"]:
        label = result["label"]
        if result["error"]:
            failures.append(f"{label}: {result['error']}")
            continue
        quality[label] = Quality.model_validate(result)
        if result["retrieval"]:
            retrieval[label] = Retrieval.model_validate(result["retrieval"])
        if result["tasks"]:
            tasks[label] = Tasks.model_validate(result["tasks"])

    print(f"Compared with {outcome['base']}")
    if quality:
        print_table(tables.quality(quality))
    if any(record.accuracy for record in quality.values()):
        print_table(tables.accuracy(quality))
    for label, record in quality.items():
        print_table(tables.worst_blocks(record.blocks, label if len(quality) > 1 else None))
    if retrieval:
        print_table(tables.retrieval(retrieval))
        print_table(tables.agreement(retrieval))
    if tasks:
        print_table(tables.tasks(tasks))
    written = _page_lines(*outcome["results"])
    if comparison := outcome["comparison"]:
        print_table(tables.comparison(comparison))
        written += [f"Wrote {comparison['plot']}"] if comparison["plot"] else []
    print_paragraph(failures + written)
    print_paragraph([_gate_line(result["label"], gate) for result in outcome["results"] for gate in result["gates"]])


def _gate_line(label: str, gate: dict[str, Any]) -> str:
    value = tables.MISSING if gate["value"] is None else f"{gate['value']:.5g}"
    verdict = "Passed" if gate["passed"] else "FAILED"
    return f"{verdict} {gate['flag']} {gate['limit']:g}: the {gate['figure']} of {label} is {value}."


def print_speed(result: dict[str, Any]) -> None:
    speed = Speed.model_validate(result)
    print(wrap(tables.setup(speed)))
    print_table(tables.throughput(speed))
    print_table(tables.latency(speed))
    print_paragraph(tables.failures(speed) + _page_lines(result))


def _page_lines(*results: dict[str, Any]) -> list[str]:
    """A line for each model card and report that `eval` or `bench` wrote."""
    return [f"Wrote {path}" for result in results for path in (result["card"], result["report"]) if path]
