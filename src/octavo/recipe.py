"""Everything that decides what a quantized model holds."""

import os
import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from octavo.errors import OctavoError
from octavo.registry import FORMATS, METHODS, WRITTEN_FORMATS
from octavo.scheme import SCHEMES, W8A8, W8A16, Scheme

Kind = Literal["generator", "embedder", "reranker", "classifier"]
# The parts of a model that are quantized only if asked for.
Include = Literal["head", "embeddings", "mtp", "vision"]
if TYPE_CHECKING:
    SchemeName = str
    MethodName = str
    FormatName = str
    ReadFormatName = str
else:  # pydantic checks a name against the registered ones.
    SchemeName, MethodName, FormatName = (Literal[tuple(table)] for table in (SCHEMES, METHODS, WRITTEN_FORMATS))
    ReadFormatName = Literal[tuple(FORMATS)]
Count = Annotated[int, Field(gt=0, lt=2**31)]

TUNING_STEPS = 200
# The keys that describe the deployment target. They choose other keys' defaults, and change nothing else in the result.
TARGET_KEYS = "gpu", "tp", "vllm", "engine"
# The keys whose default each preset may choose.
PRESET_KEYS = {
    "fast": ("samples",),
    "default": ("scales",),
    "best": ("scales", "method", "calib", "rotate", "learn_rotation", "asymmetric", "group_size", "smooth"),
}
# Other tools write this group size to mean one scale for each channel.
_PER_CHANNEL = -1, "-1"
_ALIASES: dict[str, dict[str, str | None]] = {
    "scheme": {"fp8-e4m3": "fp8", "fp8-dynamic": "fp8", "block-fp8": "fp8-block"},
    "kv_cache": {"fp8-e4m3": "fp8"},
    "method": {alias: name for name, entry in METHODS.items() for alias in entry.aliases},
    "format": {alias: name for name, entry in FORMATS.items() for alias in entry.aliases},
    "dtype": {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "auto": None},
}


class Recipe(BaseModel):
    """The choices of `octavo quantize`, under the names of its flags. A bad value raises `OctavoError`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    preset: Literal["fast", "default", "best"] = "default"  # chooses those of PRESET_KEYS that are not given
    scheme: SchemeName = "w8a8"
    method: MethodName = "rtn"
    format: FormatName = "compressed-tensors"
    dtype: Literal["bfloat16", "float16", "float32"] | None = None  # None: the source's
    group_size: Count | None = None
    static: bool = False
    asymmetric: bool | None = None  # None: off, unless a quantized source has it and keeps its scheme
    scales: Literal["minmax", "mse"] = "minmax"
    steps: Count | None = None  # for autoround; None means TUNING_STEPS
    smooth: bool | None = None  # None: on for w8a8
    rotate: Literal["r1r2", "r1", "r2", "none"] = "none"
    learn_rotation: bool = False
    kv_cache: Literal["fp8", "none"] = "none"
    max_kl: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    kind: Kind | None = None  # None: as the model's files say
    ignore: tuple[str, ...] = ()
    include: tuple[Include, ...] = ()
    calib: tuple[str, ...] = ()  # SOURCE or SOURCE:COUNT; none means the built-in text
    calib_columns: tuple[str, ...] = ()  # the fields of a record to read; none means those with well-known names
    samples: Count = 128
    seq_len: Count = 1024
    seed: int = 0
    max_memory: Annotated[ByteSize, Field(gt=0)] | None = None  # has no effect on the result
    gpu: str | None = None  # chooses the scheme, format and dtype that are not given
    tp: Count | None = None
    vllm: str | None = None
    engine: Literal["vllm", "sglang"] | None = None

    def __init__(self, **choices: Any) -> None:
        try:
            super().__init__(**choices)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                raise unknown_key("A recipe", key, Recipe.model_fields) from None
            advice = "Give a size such as 8GiB" if key == "max_memory" else problem["msg"]
            if key == "calib":
                advice = "Give names of files. Data in memory goes in the `calib` argument of `quantize`"
            raise OctavoError(f"--{key.replace('_', '-')} is {str(problem['input'])[:80]!r}. {advice}.") from None

    @model_validator(mode="before")
    @classmethod
    def _dependent_defaults(cls, choices: Any) -> Any:
        defaults = {}
        # The GPU would otherwise choose the scheme, and might choose one that has no groups.
        if choices.get("gpu") and choices.get("group_size") not in (None, *_PER_CHANNEL):
            defaults["scheme"] = W8A16.name
        if entry := FORMATS.get(_canonical("format", str(choices.get("format"))) or ""):
            defaults |= entry.defaults
        return defaults | choices

    @field_validator("gpu", mode="before")
    @classmethod
    def _number_as_name(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value

    @field_validator(
        "preset", "scheme", "method", "format", "dtype", "scales", "rotate", "kv_cache", "kind", mode="before"
    )
    @classmethod
    def _any_spelling(cls, value: object, info: ValidationInfo) -> object:
        if info.field_name == "dtype" and value is not None:
            value = str(value).removeprefix("torch.")  # A torch.dtype counts as its name.
        return _canonical(info.field_name or "", value) if isinstance(value, str) else value

    @field_validator("rotate", "kv_cache", mode="before")
    @classmethod
    def _off_as_none(cls, value: object) -> object:
        return "none" if value is None or value is False else value

    @field_validator("group_size", mode="before")
    @classmethod
    def _per_channel(cls, value: object) -> object:
        return None if value in _PER_CHANNEL else value

    @field_validator("ignore", "include", "calib", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        values = value if isinstance(value, list | tuple) else [value]
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in values]

    @field_validator("calib_columns", mode="before")
    @classmethod
    def _comma_separated(cls, value: object) -> object:
        """A list is taken as it is, which allows a name with a comma in it."""
        return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        scheme = SCHEMES[self.scheme]
        if self.group_size and scheme.activations == "int8":
            raise OctavoError(
                f"Engines run {scheme} with one scale per channel. Drop --group-size, or use --scheme {W8A16}."
            )
        if self.group_size not in (None, scheme.group_size) and scheme.microscaled:
            raise OctavoError(f"{scheme} always has groups of {scheme.group_size}. Drop --group-size.")
        if self.static and scheme.activation_granularity == "group":
            raise OctavoError(
                f"{self.scheme} has a scale for each group of inputs. Drop --static, or use --scheme fp8."
            )
        if self.static and scheme.weight_only:
            raise OctavoError(f"{scheme} does not round activations. Drop --static, or use --scheme w8a8 or fp8.")
        if self.asymmetric and scheme != W8A8:
            format = "" if self.format == "compressed-tensors" else " --format compressed-tensors"
            raise OctavoError(
                f"--asymmetric is for int8 activations, which {self.scheme} does not have. Drop it, or use --scheme "
                f"{W8A8}{format}."
            )
        if self.asymmetric and self.static:
            raise OctavoError("--asymmetric has a zero point for each token, and --static one scale for all. Drop one.")
        if (self.tp or self.vllm or self.engine) and not self.gpu:
            raise OctavoError("--tp, --vllm and --engine are about some hardware. Add --gpu NAME, or --gpu cpu.")
        for pattern in self.ignore:
            if pattern.startswith("re:"):
                try:
                    re.compile(pattern[3:])
                except (re.error, RecursionError, OverflowError) as error:
                    raise OctavoError(
                        f"--ignore {pattern!r} is not a regular expression ({error}). Repair it, or use a glob."
                    ) from None
        return self


def _canonical(key: str, text: str) -> str | None:
    word = text.strip().lower().replace("_", "-")
    return _ALIASES.get(key, {}).get(word, word)


def scheme_of(recipe: Recipe) -> Scheme:
    asymmetric = bool(recipe.asymmetric)
    return Scheme.named(recipe.scheme, recipe.group_size, static=recipe.static, asymmetric_activations=asymmetric)


def dependent_keys(recipe: Recipe) -> set[str]:
    """The keys whose default is chosen by the recipe's format, scheme or GPU."""
    from_gpu = ("scheme", "format", "dtype") if recipe.gpu else ()
    return {*FORMATS[recipe.format].defaults, *from_gpu, *(("scales",) if scheme_of(recipe).is_fp8 else ())}


def split_count(entry: str) -> tuple[str, int | None]:
    """A `calib` entry's source and count."""
    match = re.fullmatch(r"(.+):\s*([0-9]{1,9})", entry, re.DOTALL)
    return (match[1], int(match[2])) if match and not os.path.lexists(entry) else (entry, None)


def unknown_key(where: str, key: str, known: Collection[str]) -> OctavoError:
    close = get_close_matches(key, known, 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"Use: {', '.join(known)}."
    return OctavoError(f"{where} has no key {key[:80]!r}. {advice}")
