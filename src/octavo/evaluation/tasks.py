"""Task accuracy. lm-eval builds the prompts and scores the answers; Octavo only supplies the model."""

import io
import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedTokenizerBase

from octavo.checkpoint.quant_config import CONFIG_KEYS
from octavo.data import questions
from octavo.errors import OctavoError, needs_extra, summary
from octavo.evaluation import paired_scores
from octavo.models.model import Model
from octavo.results import Score
from octavo.runtime.load import assemble
from octavo.util import devices, progress
from octavo.util.files import local_path

with needs_extra("tasks", "--tasks"):
    import lm_eval
    from datasets import Dataset
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

ENGINE = f"lm-eval {version('lm_eval')}"
BATCH_SIZE = 8
MAX_ANSWER_TOKENS = 64  # for a local question without choices
# The limit on batch size times vocabulary size, because lm-eval keeps two float32 copies of a batch's logits.
MAX_LOGITS_PER_POSITION = 1 << 17


@dataclass(frozen=True)
class Suite:
    manager: Any
    roots: list[Any]  # lm-eval's tasks and groups to run, without those that a group among them contains
    rows: dict[str, list[str]]  # each task or group to report, and the tasks that it covers


def load(entries: list[str]) -> Suite:
    """Each entry is a file of questions, one of lm-eval's names, a task's YAML file, or a folder of those."""
    files = {entry: path for entry in entries if questions.is_questions(path := local_path(entry))}
    own = {path.name: questions.read(path) for path in files.values()}
    if len(own) < len(set(map(Path.resolve, files.values()))):
        raise OctavoError("Two files of questions have the same name, which is their task's. Rename one.")
    with _quiet():
        try:
            manager, loaded = _load_entries([entry for entry in entries if entry not in files])
            loaded += [{"tasks": {name: _task_of(name, rows)}, "groups": {}} for name, rows in own.items()]
        except OctavoError:
            raise
        except Exception as error:  # lm-eval passes on the errors of YAML, Jinja, datasets and the Hub.
            raise OctavoError(
                f"lm-eval could not load {', '.join(entries)} ({summary(error)}). Check the task's definition, and "
                "that its data set is on disk or can be downloaded."
            ) from None

    roots: dict[str, Any] = {}
    rows: dict[str, list[str]] = {}
    for entry in loaded:
        tasks, groups = entry["tasks"], entry["groups"]
        if unsafe := [name for name, task in tasks.items() if getattr(task, "UNSAFE_CODE", False)]:
            raise OctavoError(f"{unsafe[0]} runs code that the model writes. Use lm-eval itself, in a sandbox.")
        roots |= dict(list(groups.items())[:1]) or tasks  # The first group is the outermost.
        aggregated = {name: group for name, group in groups.items() if group.has_aggregation}
        members = {name: [task.task_name for task in group.get_all_tasks()] for name, group in aggregated.items()}
        rows |= members | {name: [name] for name in tasks if not any(name in names for names in members.values())}
    nested = {
        member.task_name if hasattr(member, "task_name") else member.name
        for root in roots.values()
        if hasattr(root, "get_all_groups")
        for member in (*root.get_all_tasks(), *root.get_all_groups())
    }
    return Suite(manager, [root for name, root in roots.items() if name not in nested], rows)


def _task_of(name: str, rows: list[dict[str, Any]]) -> Any:
    """Functions stand in for templates, so that lm-eval never renders a question's own text."""
    config: dict[str, Any] = {
        "task": name,
        "custom_dataset": lambda **_: {"test": Dataset.from_list(rows)},
        "test_split": "test",
        "doc_to_text": lambda row: f"Question: {row['question']}\nAnswer:",
    }
    if "choices" in rows[0]:
        metrics = ["acc", "acc_norm"]
        config |= {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"}
    else:
        metrics = ["exact_match"]
        config |= {"output_type": "generate_until", "doc_to_target": lambda row: row["answers"][0]}
        config |= {"generation_kwargs": {"until": ["\n"], "do_sample": False, "max_gen_toks": MAX_ANSWER_TOKENS}}
        config["process_results"] = lambda row, texts: {
            "exact_match": float(_words(texts[0]) in map(_words, row["answers"]))
        }
    config["metric_list"] = [{"metric": metric, "aggregation": "mean", "higher_is_better": True} for metric in metrics]
    return ConfigurableTask(config=config)


def _words(answer: str) -> list[str]:
    """Letter case, spacing and a final full stop do not count."""
    return answer.strip().removesuffix(".").casefold().split()


def _load_entries(entries: list[str]) -> tuple[Any, list[Any]]:
    # A folder without YAML files is not a definition, because a folder of data may be named after its task.
    paths = {entry: path for entry in entries if (path := local_path(entry)).is_file() or any(path.rglob("*.yaml"))}
    folders = [path for path in paths.values() if path.is_dir()]
    names = [name for folder in folders for name in _top_level_names(folder)]
    names += [str(paths.get(entry, entry)) for entry in entries if paths.get(entry) not in folders]
    # A group's members may be beside it, or among lm-eval's own tasks, which take some seconds to index.
    folders += [path.parent for path in paths.values() if path.is_file() and b"group:" in path.read_bytes()]
    manager = TaskManager(include_path=folders, include_defaults=bool(folders) or len(paths) < len(entries))
    for name in entries:
        if name not in paths and name not in manager.all_tasks:
            close = get_close_matches(name.lower(), manager.all_tasks, 1)
            advice = f"Did you mean {close[0]!r}?" if close else "`lm-eval ls tasks` lists them."
            raise OctavoError(f"{name[:80]!r} is neither a task of lm-eval's nor a file or folder of tasks. {advice}")
    return manager, [manager.load(name) for name in dict.fromkeys(names)]


def _top_level_names(folder: Path) -> list[str]:
    """The groups that a folder defines, and its tasks that are in no group."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not manager.all_tasks:
        raise OctavoError(f"{folder} defines no task. Give a folder of lm-eval's YAML files.")
    members = {name for group in manager.all_groups for name in manager.load(group)["tasks"]}
    return manager.all_groups + [name for name in manager.all_subtasks if name not in members]


def run(suite: Suite, model: Model, tokenizer: PreTrainedTokenizerBase, limit: int | None, label: str) -> Any:
    """lm-eval's results, in which each sample keeps only its metrics."""
    module = assemble(model)
    # Given a quantization config, lm-eval would call that format's own library.
    for key in CONFIG_KEYS:
        vars(module.config).pop(key, None)
    # To record its environment, lm-eval would run git and pip in the working folder.
    with _quiet(), patch.multiple("lm_eval.evaluator", get_git_commit_hash=str, add_env_info=lambda results: None):
        try:
            results = lm_eval.simple_evaluate(
                _Harness(module, tokenizer, label),
                tasks=suite.roots,
                task_manager=suite.manager,
                limit=limit,
                bootstrap_iters=0,
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A task's templates and metrics can fail in any way.
            raise OctavoError(
                f"lm-eval failed on {label} ({type(error).__name__}: {summary(error)}). Check the task's definition "
                "with lm-eval's own command."
            ) from error
    for samples in results["samples"].values():
        samples[:] = [{key: sample[key] for key in ("filter", "doc_id", *sample["metrics"])} for sample in samples]
    return results


def scores(suite: Suite, base: Any, quantized: Any) -> list[Score]:
    """Compares two results of `run`."""
    paired = []
    for name, tasks in suite.rows.items():
        for key, base_score in base["results"][name].items():
            metric, comma, filter_name = key.partition(",")
            score = quantized["results"][name].get(key)
            if not comma or "_stderr" in metric or not _is_number(base_score) or not _is_number(score):
                continue
            answers = _answers(base, tasks, metric, filter_name), _answers(quantized, tasks, metric, filter_name)
            higher_is_better = base["higher_is_better"].get(tasks[0], {}).get(metric) is not False
            label = metric if filter_name == "none" else f"{metric}, {filter_name}"
            paired.append(
                paired_scores.score(name, label, (float(base_score), float(score)), answers, higher_is_better)
            )
    return paired


def _answers(results: Any, tasks: list[str], metric: str, filter_name: str) -> paired_scores.Answers:
    return [
        [row[metric] for row in results["samples"][task] if row["filter"] == filter_name and metric in row]
        for task in tasks
    ]


def _is_number(value: Any) -> bool:
    return not isinstance(value, str | dict | list | None) and math.isfinite(value)


class _Harness(HFLM):  # type: ignore[misc]
    """lm-eval's class for transformers models, with Octavo's progress bar and a retry when memory runs out."""

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, label: str) -> None:
        super().__init__(model, backend="causal", tokenizer=tokenizer, batch_size=BATCH_SIZE)
        self._label = label
        self._scoring_batch_size = max(1, min(BATCH_SIZE, MAX_LOGITS_PER_POSITION // len(tokenizer)))

    def loglikelihood(self, requests: list[Any]) -> Any:
        return self._run(super().loglikelihood, requests, self._scoring_batch_size)

    def loglikelihood_rolling(self, requests: list[Any]) -> Any:
        return self._run(super().loglikelihood_rolling, requests, 1)

    def generate_until(self, requests: list[Any]) -> Any:
        return self._run(super().generate_until, requests, BATCH_SIZE)

    def get_model_info(self) -> dict[str, Any]:
        return {}  # The base class would query the Hub.

    def _run(self, method: Callable[..., Any], requests: list[Any], batch_size: int) -> Any:
        self.batch_size_per_gpu = batch_size
        with progress.bar(sum(len(request.args[0]) + 1 for request in requests)) as step:
            # lm-eval reports each finished request to its cache hook.
            hook = SimpleNamespace(add_partial=lambda _, args, __: step(f"Tasks: {self._label}", len(args[0]) + 1))
            self.set_cache_hook(hook)
            return devices.retry_on_oom(lambda: method(requests, disable_tqdm=True), self._halve_batches)

    def _halve_batches(self) -> bool:
        self.batch_size_per_gpu //= 2
        return self.batch_size_per_gpu > 0


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides lm-eval's and datasets' progress bars, and their advice on options that Octavo does not have."""
    logger, console_file = logging.getLogger("lm_eval"), progress.console._file
    level = logger.level
    logger.setLevel(logging.ERROR)
    progress.console.file = console_file or sys.stderr  # Octavo's own output must bypass the redirection.
    try:
        with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)
        progress.console._file = console_file
