"""What `eval` and `bench` record. Fields that start with `base` are the original's; an `error` is a standard error."""

from itertools import pairwise
from statistics import median
from typing import Literal, Self, TypeVar

from pydantic import BaseModel

BUILT_IN, BUILT_IN_IMAGES, BUILT_IN_SPEECH = "built-in", "built-in images", "built-in speech"
# The source that is recorded for `--calib self`. Its hash is that of the built-in prompts.
MODEL_WRITTEN = "model-written"
BUILT_IN_TITLES = {
    BUILT_IN: "Octavo's built-in text (model-written)",
    BUILT_IN_IMAGES: "Octavo's built-in images (drawn by a program)",
    BUILT_IN_SPEECH: "Octavo's built-in speech (synthetic)",
    MODEL_WRITTEN: "The original's own answers to Octavo's prompts (model-written)",
}
WORD_ERROR_RATE = "word error rate"


class Text(BaseModel):
    source: str  # a path, a dataset's id, or a key of BUILT_IN_TITLES. A path is stored without its folders.
    location: str | None = None  # the key under which the machine that made the checkpoint remembers that path
    sha256: str  # of a file, of a folder's `sha256sum` lines, or of the records read from a dataset
    asked: int  # the number of samples requested
    samples: int
    cut: int  # the number of samples that were truncated
    tokens: int
    tokens_sha256: str  # of the samples, as a JSON list of lists


class Measurement(BaseModel):
    base: str  # a Hub id with its commit, or a folder's last name
    flags: list[str]  # the flags that repeat this measurement, without local folders
    engine: str  # what ran it, with versions

    def subject(self) -> object:
        """What was measured. A later measurement with the same subject and the same original replaces this one."""
        raise NotImplementedError


class Block(BaseModel):
    """Relative errors when the block is given the original's input. An error that is not finite is None."""

    name: str
    error: float | None
    layers: dict[str, float | None]  # at each quantized layer's output


class Score(BaseModel):
    name: str  # of a task or a dataset
    metric: str
    count: int  # of questions or queries
    score: float
    base_score: float
    recovery: float | None  # 1 is as good as the original, and more is better
    error: float | None  # of the difference, paired by question. None if the metric is not a mean.
    # Where an answer is right or wrong: how many became wrong, how many became right, and both as a share.
    lost: int | None = None
    gained: int | None = None
    flipped: float | None = None


class KlContext(BaseModel):
    """What a generator's mean KL divergence is read against. The first release recorded none of it."""

    kl_interval: tuple[float, float] | None = None  # 95% confidence, between samples
    kl_floor: float | None = None  # of the original in bfloat16 against itself in float32, on the same tokens
    # The same three without the predictions of a chat template's own tokens, if the text has any.
    content_kl: float | None = None
    content_kl_interval: tuple[float, float] | None = None
    content_kl_floor: float | None = None


class Quality(KlContext, Measurement):
    texts: list[Text]
    overlap: bool = False  # whether the texts overlap the calibration data
    # For generators. The KL divergence is from the original to the checkpoint, in nats per token.
    kl: float | None = None
    kl_error: float | None = None  # computed across samples, because a sample's tokens are not independent
    kl_median: float | None = None
    kl_p99: float | None = None
    kl_max: float | None = None
    top1: float | None = None  # the share of next tokens, best passages or predicted labels that stay the same
    perplexity: float | None = None
    base_perplexity: float | None = None
    image_kl: float | None = None  # the mean over the samples that have images, if any do
    # For encoder-decoders, whose KL divergence is taken along the original's greedy output.
    same_output: float | None = None  # the share of samples whose greedy output has the same words
    changed_words: float | None = None  # the word error rate against the original's output
    # For embedders and rerankers.
    cosine: float | None = None
    worst_cosine: float | None = None
    rank_agreement: float | None = None
    # For classifiers, which also have kl, kl_max and top1 unless they are regressions.
    logit_error: float | None = None  # as a share of the spread of the original's logits
    accuracy: Score | None = None  # if the records have labels, or an encoder-decoder's expected outputs
    blocks: list[Block] = []

    def subject(self) -> object:
        columns = [value for flag, value in pairwise(self.flags) if flag == "--text-columns"]
        return [text.sha256 for text in self.texts], columns


class Tasks(Measurement):
    names: list[str]
    limit: int | None
    scores: list[Score]

    def subject(self) -> object:
        return sorted(self.names)


class Retrieval(Measurement):
    name: str
    documents: int
    candidates: int | None  # how many documents a reranker scores for each query
    scores: list[Score]
    rank_agreement: float  # the share of pairs among the original's best ten that keep their order
    top1: float
    cosine: float | None = None
    worst_cosine: float | None = None

    def subject(self) -> object:
        return self.name


class Series(BaseModel):
    median: float
    runs: list[float]
    dtype: str | None  # for the original, the dtype that was fastest at this measure

    @classmethod
    def of(cls, runs: list[float], dtype: str | None) -> Self:
        return cls(median=median(runs), runs=runs, dtype=dtype)


class Side(BaseModel):
    """The timings of the original or of the checkpoint. After a failure, some are missing."""

    throughput: Series | None = None  # output tokens per second, or texts per second if it generates none
    latency: Series | None = None  # seconds for one batch
    first_token: Series | None = None  # seconds
    peak_bytes: int | None = None  # while throughput was measured: the resident set, or a GPU's tensors
    device_weights_bytes: int | None = None  # as vLLM logs it
    failure: str | None = None


class Workload(BaseModel):
    input_len: int
    output_len: int  # 0 for a model that does not generate
    num_prompts: int
    batch_size: int  # for latency
    repeats: int


Measure = Literal["throughput", "latency", "first_token"]


class Speed(Measurement):
    hardware: str
    workload: Workload
    method: str
    original: Side = Side()
    checkpoint: Side = Side()

    def subject(self) -> object:
        return self.hardware, self.flags

    def series(self, measure: Measure) -> tuple[Series | None, Series | None]:
        """The original's runs and the checkpoint's."""
        return getattr(self.original, measure), getattr(self.checkpoint, measure)

    def speedup(self, measure: Measure) -> float | None:
        """A value under 1 means that the checkpoint is slower."""
        before, after = self.series(measure)
        if not (before and after):
            return None
        return after.median / before.median if measure == "throughput" else before.median / after.median


M = TypeVar("M", bound=Measurement)


class Measurements(BaseModel):
    """Each list runs from the oldest to the latest."""

    quality: list[Quality] = []
    tasks: list[Tasks] = []
    retrieval: list[Retrieval] = []
    speed: list[Speed] = []

    def __or__(self, later: "Measurements") -> "Measurements":
        return Measurements(**{kind: _joined(earlier, getattr(later, kind)) for kind, earlier in self})


def _joined(earlier: list[M], later: list[M]) -> list[M]:
    replaced = [(record.base, record.subject()) for record in later]
    return [record for record in earlier if (record.base, record.subject()) not in replaced] + later
