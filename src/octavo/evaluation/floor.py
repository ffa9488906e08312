"""The bfloat16 floor: how far the original is from itself when it is computed in bfloat16 instead of float32."""

import torch
from torch import Tensor

from octavo.data.tokens import Samples
from octavo.errors import summary
from octavo.evaluation import scoring
from octavo.models import bfloat16
from octavo.models.model import Model
from octavo.models.walker import Extras, Walker
from octavo.util.progress import Step, log


def applies_to(model: Model) -> bool:
    return model.kind == "generator" and not model.is_seq2seq


def rate(model: Model) -> float:
    """The time that a token takes in a bfloat16 block, where a float32 block takes 1."""
    return 0.5 if bfloat16.is_native(model.device) else 1


def features(walker: Walker, batch: Samples, step: Step, extras: Extras | None = None) -> Tensor | None:
    """The head's input, from a `BFloat16Walker`. None if the model's code does not run in bfloat16."""
    visit = scoring.visitor(walker.model, "original in bfloat16", rate(walker.model), batch, step)
    try:
        found = walker.features(batch.tokens, visit, extras)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # A checkpoint must not fail for want of a figure that is only for comparison.
        log.warning("There is no bfloat16 floor, because the original does not run in bfloat16 (%s).", summary(error))
        return None
    return found if found.isfinite().all() else None
