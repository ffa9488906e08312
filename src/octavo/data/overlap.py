"""Detecting evaluation text that was also used for calibration."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from octavo.data import sources, tokens
from octavo.data.encoding import Encoder
from octavo.data.tokens import Samples
from octavo.errors import OctavoError
from octavo.manifest import Manifest
from octavo.privacy import local_name
from octavo.results import BUILT_IN_TITLES

# An n-gram of this many tokens does not recur by chance, even where a token is one byte.
NGRAM = 32
MIN_SHARE = 0.01


def find(record: Manifest, scored: Samples, encoder: Encoder, local: bool) -> str | None:
    """Describes the overlap, if any. The files that the manifest names are opened only for a `local` checkpoint."""
    if not record.recipe:
        return None
    calibrated = [text for text in record.calibration if text.source not in BUILT_IN_TITLES]
    identities = {text.source for text in scored.sources} | {text.sha256 for text in scored.sources}
    if any({local_name(text), text.sha256} & identities for text in calibrated):
        return "it was calibrated on the same source"
    if not local:
        return None
    encoder, sample_counts = replace(encoder, length=record.recipe.seq_len), Counter[int]()
    for text in calibrated:
        # The samples are drawn again. A file that is missing or has changed is skipped.
        with suppress(OctavoError, OSError):
            source = sources.parse(f"{local_name(text)}:{text.asked}")
            if source.files and source.file_hash() == text.sha256:
                columns = sources.columns_in(source, record.recipe.calib_columns)
                for item in tokens.draw(source, record.recipe.seed, encoder, columns)[0]:
                    sample_counts.update({*_ngrams(item.ids)})
    # An n-gram that is in most samples comes from a template, and does not count.
    template_count = max(2, sum(text.samples for text in calibrated) // 2 + 1)
    ngrams = [ngram for sample in scored.tokens for ngram in _ngrams(sample)]
    share = sum(0 < sample_counts[ngram] < template_count for ngram in ngrams) / len(ngrams)
    return f"{share:.0%} of it is in the calibration samples" if share >= MIN_SHARE else None


def _ngrams(ids: list[int]) -> list[int]:
    return [hash(tuple(ids[start : start + NGRAM])) for start in range(max(1, len(ids) - NGRAM + 1))]
