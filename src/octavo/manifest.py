"""`octavo.json`: how a checkpoint was made, what it holds and what was measured. Every release reads format 1."""

from typing import Literal

from pydantic import BaseModel

from octavo.recipe import Recipe

MANIFEST = "octavo.json"


class Source(BaseModel):
    name: str  # a Hub id, or an absolute path
    revision: str | None  # the Hub commit
    model_type: str
    model_class: str  # the transformers class that it was read as
    family: str | None  # None: not one that Octavo describes, so only rounded
    weights_bytes: int


class Text(BaseModel):
    source: str  # a path, or "built-in"
    sha256: str
    samples: int
    tokens: int


class Tensors(BaseModel):
    """What became of each tensor of the source."""

    quantized: list[str]
    rescaled: list[str]  # still float, with smoothing folded in
    copied: list[str]
    tied: dict[str, str]  # a duplicate that was not written, and the tensor that it equals


class File(BaseModel):
    bytes: int
    sha256: str


class Verification(BaseModel):
    text: Text
    kernel: str
    limit: float  # on whichever of kl, cosine and rank_agreement is set
    kl: float | None = None  # generators: the mean over tokens, original to quantized, in nats
    cosine: float | None = None  # embedders: the mean over texts
    worst_cosine: float | None = None
    rank_agreement: float | None = None  # rerankers: the share of pairs of passages that keep their order
    top1: float | None = None  # the share of next tokens, or of best passages, that stay the same


class Experts(BaseModel):
    """How calibration reached the routed experts."""

    total: int
    few_tokens: int  # too few for smoothing, so rounded from their weights alone
    no_tokens: int  # of those


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    source: Source
    recipe: Recipe  # resolved: `smooth` and `kind` say what was done
    calibration: list[Text]
    experts: Experts | None
    layers: dict[str, str]  # each linear layer's scheme, or "float"
    tensors: Tensors
    weights_bytes: int
    files: dict[str, File]  # all but this file and the card
    files_left_out: list[str]
    verification: Verification | None
    loaders: list[str]  # the programs that read this layout
    notes: list[str]
    seconds: dict[str, float]
    versions: dict[str, str]
