"""`octavo.json`: how a checkpoint was made, what it holds and what was measured. Every release reads format 1."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from octavo.errors import OctavoError, summary
from octavo.recipe import FormatName, Kind, ReadFormatName, Recipe
from octavo.results import KlContext, Measurements, Score, Text
from octavo.util.files import read_json, to_json

MANIFEST = "octavo.json"


class Origin(BaseModel):
    name: str  # a Hub id, or a folder's own name. The first release recorded an absolute path.
    revision: str | None  # the Hub commit
    location: str | None = None  # the key under which the machine that made the checkpoint remembers the folder's path


class Source(Origin):
    model_type: str
    model_class: str  # the transformers class that it was read as
    family: str | None  # None if Octavo has no `Family` for it
    encoder_input: Literal["text", "audio"] | None = None  # for an encoder-decoder that generates
    weights_bytes: int
    fingerprint: str | None = None  # of its config and weights. The first release recorded none.
    tensors_only: bool = False  # transformers could not build it, so `model_class` is only what its config names
    quantized: str | None = None  # its scheme, or else its format, if it was not a float model
    adapter: bool = False  # it is a PEFT adapter, which was merged into `base`
    in_memory: bool = False  # it was given as an object, which had been loaded from `base` if that is set
    base: Origin | None = None
    tokenizer: str | None = None  # its Hub id or its folder's name, if it came from elsewhere


class Tensors(BaseModel):
    """What became of each tensor of the source."""

    quantized: list[str]
    rescaled: list[str]  # still float, with smoothing or a rotation folded in
    copied: list[str]  # in another dtype, if one was asked for
    left_out: list[str] = []  # GGUF holds only what llama.cpp loads
    tied: dict[str, str]  # a duplicate that was not written, and the tensor that it equals


class File(BaseModel):
    bytes: int
    sha256: str


class Verification(KlContext):
    text: Text
    kernel: str
    engine: str | None = None  # if that ran the files, and not the kernel
    limit: float  # the threshold on the first that is set of kl, cosine, rank_agreement and logit_error
    kl: float | None = None  # the mean over tokens or a classifier's predictions, original to quantized, in nats
    cosine: float | None = None  # embedders: the mean over texts
    worst_cosine: float | None = None
    rank_agreement: float | None = None  # rerankers: the share of pairs of passages that keep their order
    top1: float | None = None  # the share of next tokens, best passages or predicted labels that stay the same
    logit_error: float | None = None  # classifiers: as a share of the spread of the original's logits
    logit_limit: float | None = None
    content_limit: float | None = None  # the threshold on content_kl, if that is what `max_kl` was applied to
    image_kl: float | None = None  # on the built-in images alone, with the same limit as kl
    same_output: float | None = None  # encoder-decoders: the share of greedy outputs that keep their words
    changed_words: float | None = None
    accuracy: Score | None = None  # speech models: the word error rate on the built-in speech


class Experts(BaseModel):
    """How calibration reached the routed experts."""

    total: int
    few_tokens: int  # experts that saw too few tokens to calibrate, and were quantized from their weights alone
    no_tokens: int  # those among them that saw no token at all


class Rounding(BaseModel):
    """Diagnostics from GPTQ and AutoRound."""

    damped: list[str]  # layers whose Hessian needed more than the usual damping
    nearest: list[str]  # layers whose Hessian could not be factored, so that they were rounded to nearest
    losses: dict[str, tuple[float, float]]  # AutoRound: each block's calibration loss before and after


class FloatTensors(BaseModel):
    """Tensors that stay in float for one reason, and whose names differ only in a block's or an expert's number."""

    name: str  # with `*` for the numbers that differ
    count: int
    bytes: int
    reason: str


class Coverage(BaseModel):
    """What became 8-bit. Every size is that of the tensors in float, before quantizing."""

    float_bytes: int  # of all the weights
    share: float  # of those bytes
    block_share: float  # of the bytes of the blocks' matrices
    in_float: list[FloatTensors]  # all the rest, largest first
    warning: str | None  # if much of the blocks stays in float, and no option asked for that


@dataclass(frozen=True)
class Skipped:
    """A transform that the recipe calls for, and that was left out."""

    transform: str  # as a sentence would name it, such as "smoothing" or "GPTQ"
    layers: list[str]  # empty for the whole model
    reason: str  # a clause, without a capital or a full stop


class Budget(BaseModel):
    """The layers that `max_kl` moved to higher precision. `verification` has the KL to quote, from a third text."""

    limit: float
    ranked_on: Text
    stopped_on: Text
    kl_before: float  # on `stopped_on`, before any layer was moved
    kl_after: float
    groups: int
    moved: dict[str, str]  # each fused group that moved, most sensitive first, and its scheme or "float"
    # If bfloat16 itself is over the limit on a chat template's tokens, the limit applies to the other tokens only.
    content_only: bool = False
    floor: float | None = None  # the bfloat16 floor on the tokens of `stopped_on` that the limit applies to
    raised_limit: float | None = None  # what was applied instead, where `limit` would have spent size on noise


class ConversionStep(BaseModel):
    format: FormatName
    dtype: str | None  # as it was asked for


class Conversion(BaseModel):
    """The round-trip check of `convert`. Every quantized value (code) and zero point read back the same."""

    source: Source  # the checkpoint that was converted
    source_format: ReadFormatName
    codes: int
    codes_sha256: str  # of the layers' codes as [N, K] bytes, in the order of `layers`
    scales: int
    scales_rounded: int
    largest_scale_change: float  # as a share of the scale
    largest_weight_change: float  # as a share of a layer's norm
    dequantized: list[str]  # layers that engines want in float, such as a head
    steps: list[ConversionStep] = []  # every conversion since it was quantized, this one last


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    format: ReadFormatName
    kind: Kind
    source: Source  # the original model or, if that is not known, the checkpoint that was converted
    recipe: Recipe | None  # with every default filled in. None if another tool quantized the model.
    calibration: list[Text] = []
    experts: Experts | None = None
    rounding: Rounding | None = None
    skipped: list[Skipped] = []
    budget: Budget | None = None
    kept_codes: bool = False  # the source's quantized values were copied, and not rounded again
    conversion: Conversion | None = None
    layers: dict[str, str]  # each linear layer's scheme, or "float"
    tensors: Tensors
    coverage: Coverage | None = None  # The first release recorded none.
    weights_bytes: int
    files: dict[str, File]  # all but this file, the card and its plots
    files_left_out: list[str]
    verification: Verification | None = None
    loaders: list[str]  # the programs that read this layout
    notes: list[str]
    device: str | None = None  # what quantized it, with the count if there were several ranks
    seconds: dict[str, float]
    versions: dict[str, str]
    measurements: Measurements = Measurements()
    card: str = ""  # as last rendered. It is the base of the three-way merge that keeps a user's edits.

    @property
    def conversion_steps(self) -> list[ConversionStep]:
        if not self.conversion:
            return []
        # The first release recorded only where the last conversion ended.
        return self.conversion.steps or [ConversionStep(format=self.format, dtype=None)]


def read(folder: Path) -> Manifest:
    try:
        return Manifest.model_validate(_stored(folder))
    except (OctavoError, ValidationError) as error:
        raise OctavoError(f"{MANIFEST} is damaged, or from a later Octavo ({summary(error)}).") from None


def find(folder: Path) -> Manifest | None:
    """None if the folder has none that can be read."""
    with suppress(OSError, OctavoError):
        return read(folder)
    return None


def recorded_recipe(folder: Path) -> object:
    """The recipe as it is stored. It can be used again even where the rest of the file cannot be read."""
    return _stored(folder).get("recipe")


def with_measurements(folder: Path, manifest: Manifest) -> bytes:
    """The stored file with this manifest's measurements and card. Keys that only a later release knows are kept."""
    return to_json(_stored(folder) | manifest.model_dump(mode="json", include={"measurements", "card"}))


def _stored(folder: Path) -> dict[str, Any]:
    """Every reading of the file comes through here, so this is where an earlier format would be migrated."""
    return read_json(folder / MANIFEST)
