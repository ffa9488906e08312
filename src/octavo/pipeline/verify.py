"""Verification, which ends every run: `eval` on the written files and the built-in text, with a threshold."""

import math
from pathlib import Path

from octavo.checkpoint.source import locate
from octavo.errors import OctavoError, VerdictError
from octavo.evaluation import layer_error, quality
from octavo.evaluation.engines import engine_name
from octavo.evaluation.pairing import open_for_scoring
from octavo.evaluation.scoring import EvalSet, built_in_eval_set
from octavo.kernels import dispatch
from octavo.manifest import Budget, Verification
from octavo.models import architecture
from octavo.models.model import Model
from octavo.pipeline.job import Job
from octavo.scheme import W8A16
from octavo.util.progress import Step

# Each limit lies far from sound 8-bit models, and far from broken ones.
MAX_KL = 0.1
MIN_COSINE = 0.98
MIN_RANK_AGREEMENT = 0.8  # chance is 0.5
MAX_LOGIT_ERROR = 0.5  # a classifier that ignores its input has at least 1

# For speech, a rise in the word error rate. It counts only if the original understands the built-in English speech.
MAX_ADDED_WORD_ERRORS, UNDERSTANDS = 0.05, 0.5

_NAMES = {
    "kl": "KL",
    "content_kl": "KL without the chat template",
    "image_kl": "KL on images",
    "word_errors": "the word error rate",
    "cosine": "the mean cosine",
    "rank_agreement": "rank agreement",
    "logit_error": "the logit error",
}


def require_sound(job: Job, eval_set: EvalSet, folder: Path, budget: Budget | None, step: Step) -> Verification:
    try:
        written = open_for_scoring(locate(folder), job.format, job.model.kind, job.model.device)
        [figures] = quality.measure(job.original, [written], eval_set, step)
    except OctavoError as error:
        raise VerdictError(f"Verification failed: the files do not reload. {error}") from None

    limits = {key: limit for key, limit in _limits(budget).items() if figures.get(key) is not None}
    if job.model.takes_speech and (score := figures["accuracy"]).base_score < UNDERSTANDS:
        figures["word_errors"], limits["word_errors"] = score.score, round(score.base_score + MAX_ADDED_WORD_ERRORS, 3)
    failed = [key for key, limit in limits.items() if not _within(key, figures[key], limit)]
    if not failed:
        figures |= {"limit": next(iter(limits.values())), "logit_limit": limits.get("logit_error")}
        figures["content_limit"] = limits.get("content_kl")
        figures["engine"] = engine_name(written)
        return Verification(text=eval_set.samples.sources[0], kernel=dispatch.kernel_name(written.device), **figures)

    name, value, limit = _NAMES[failed[0]], figures[failed[0]], limits[failed[0]]
    failure = f"{name} is {value:.3g}, {'over' if value > limit else 'under'} the limit of {limit:.3g}"
    step("Looking for the worst block", 0)
    worst = layer_error.worst_block(job.model, written, eval_set.samples)
    worst_output = "not finite" if worst.error is None else f"off by {worst.error:.1%}"
    raise VerdictError(
        f"Verification failed: {failure if math.isfinite(value) else 'the output is not finite'}. The worst block is "
        f"{worst.name}, whose output is {worst_output}. {_remedy(job, worst.name)}, or add --no-verify to finish the "
        "checkpoint as it is."
    )


def require_sound_graph(job: Job, written: Model) -> None:
    """For `convert`. A file that holds a graph could compute something else, even with the right weights."""
    eval_set = built_in_eval_set(job.model, architecture.tokenizer(job.model.source))
    [figures] = quality.measure(job.model, [written], eval_set, lambda *_: None)
    for key, limit in _limits(None).items():
        if figures.get(key) is not None and not _within(key, figures[key], limit):
            raise VerdictError(
                f"In {engine_name(written)}, {_NAMES[key]} is {figures[key]:.3g} against the source's decoded weights, "
                f"and the limit is {limit}. Use another --format."
            )


def _limits(budget: Budget | None) -> dict[str, float]:
    """For each figure that a kind of model may have."""
    kl = (budget.raised_limit or budget.limit) if budget else MAX_KL
    on_kl = {"kl": max(kl, MAX_KL), "content_kl": kl} if budget and budget.content_only else {"kl": kl}
    return on_kl | {
        "image_kl": MAX_KL,
        "cosine": MIN_COSINE,
        "rank_agreement": MIN_RANK_AGREEMENT,
        "logit_error": MAX_LOGIT_ERROR,
    }


def _within(figure: str, value: float, limit: float) -> bool:
    return value >= limit if figure in ("cosine", "rank_agreement") else value <= limit


def _remedy(job: Job, worst_block: str) -> str:
    if job.recipe.max_kl:
        return "The budget held on the text that the search stopped on, but not on this one. Choose another --max-kl"
    if job.scheme.static:
        remedy = "One scale for all tokens suits few small models. Drop --static for the dynamic scheme"
        if job.model.kind == "generator" and not (job.model.is_seq2seq or job.model.includes_vision):
            remedy += " or keep it for the layers that bear it with --max-kl"
        return remedy
    options = []
    if not job.scheme.weight_only:
        options.append(f"--scheme {W8A16}")
    if job.has_kv_scales:
        options.append("--kv-cache none")
    return f"Try {' or '.join([*options, f'--ignore {worst_block}'])}"
