"""Working out from `generate`'s logits processors how few tokens they can choose from."""

from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn
from transformers import LogitsProcessorList

from octavo.runtime.float_tables import Head, TableOnDisk
from octavo.runtime.fused.overrides import has_hooks
from octavo.runtime.screening import Selection

# With a larger top-k, scoring the candidates would take as long as screening saves.
MAX_KEEP = 256

# These only forbid the tokens that end a text.
_MIN_LENGTHS = transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor
# These depend neither on a token's id nor on those that are already ruled out.
_AFTER_TOP_K = transformers.TopPLogitsWarper, transformers.MinPLogitsWarper


def narrow(
    processors: LogitsProcessorList, samples: bool, head: nn.Module, prompt: Tensor
) -> tuple[Selection | None, LogitsProcessorList]:
    """What the head must get exactly right, or None if that is everything; and processors that choose as these do."""
    kinds = list(map(type, processors))
    top_k = kinds.index(transformers.TopKLogitsWarper) if transformers.TopKLogitsWarper in kinds else None
    if top_k is None:
        keep, before, after = None if samples else 1, list(processors), []
    else:
        keep, before, after = processors[top_k].top_k, processors[:top_k], processors[top_k + 1 :]
    if not all(type(processor) in _AFTER_TOP_K for processor in after):
        return None, processors
    if top_k is not None and after:
        processors = LogitsProcessorList([*processors[: top_k + 1], _OnRemaining(after)])
    if not keep or keep > MAX_KEEP or not isinstance(head, Head | TableOnDisk) or has_hooks(head):
        return None, processors

    lowered = torch.zeros(head.out_features, dtype=torch.bool)
    for processor in before:
        if type(processor) in _MIN_LENGTHS:
            keep += processor.eos_token_id.numel()
        elif type(processor) is transformers.RepetitionPenaltyLogitsProcessor and processor.penalty >= 1:
            if prompt.is_floating_point():
                return None, processors
            # The head runs before the processors see the newest token, so that one is counted instead of marked.
            lowered[prompt], keep = True, keep + 1
            processors = LogitsProcessorList([_MarkNewest(lowered), *processors])
        elif type(processor) is not transformers.TemperatureLogitsWarper:
            return None, processors
    return Selection(head, keep, lowered), processors


@dataclass(frozen=True)
class _MarkNewest:
    lowered: Tensor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.lowered[input_ids[:, -1]] = True
        return scores


@dataclass(frozen=True)
class _OnRemaining:
    """Runs processors on the tokens that top-k left. Top-p would otherwise sort the whole vocabulary for each token."""

    processors: list[transformers.LogitsProcessor]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = (scores != -torch.inf).any(0).nonzero()[:, 0]
        remaining = scores[:, tokens]
        for processor in self.processors:
            remaining = processor(input_ids, remaining)
        return scores.index_copy_(1, tokens, remaining)
