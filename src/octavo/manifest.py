"""`octavo.json`: how a checkpoint was made, what it holds and what was measured. Every release reads format 1."""

from typing import Literal

from pydantic import BaseModel

from octavo.recipe import Recipe

MANIFEST = "octavo.json"


class Source(BaseModel):
    name: str  # a Hub id, or an absolute path
    revision: str | None  # the Hub commit
    model_type: str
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
    kl: float  # mean over tokens, original to quantized, in nats
    top1: float
    max_kl: float
    kernel: str


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    source: Source
    recipe: Recipe  # resolved: `smooth` says what was done
    calibration: list[Text]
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
