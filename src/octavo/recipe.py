"""Everything that decides what a quantized model holds."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from octavo.errors import OctavoError
from octavo.scheme import Scheme, SchemeName

Kind = Literal["generator", "embedder", "reranker"]
Count = Annotated[int, Field(gt=0, lt=2**31)]


class Recipe(BaseModel):
    """The choices of `octavo quantize`, under the names of its flags. A bad value raises `OctavoError`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    scheme: SchemeName = "w8a8"
    method: Literal["rtn"] = "rtn"
    format: Literal["compressed-tensors"] = "compressed-tensors"
    group_size: Count | None = None
    smooth: bool | None = None  # None: on for w8a8, where the family is known
    kind: Kind | None = None  # None: as the model's files say
    ignore: tuple[str, ...] = ()
    calib: tuple[str, ...] = ()  # FILE or FILE:COUNT; none means the built-in text
    samples: Count = 128
    seq_len: Count = 1024
    seed: int = 0

    def __init__(self, **choices: Any) -> None:
        try:
            super().__init__(**choices)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                raise OctavoError(f"A recipe has no key {key!r}. Use: {', '.join(Recipe.model_fields)}.") from None
            raise OctavoError(f"--{key.replace('_', '-')} is {problem['input']!r}. {problem['msg']}.") from None

    @field_validator("scheme", "method", "format", "kind", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("ignore", "calib", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        values = value if isinstance(value, list | tuple) else [value]
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in values]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.group_size and self.scheme != "w8a16":
            raise OctavoError(f"{self.scheme} has one scale a channel. Drop --group-size, or use --scheme w8a16.")
        for pattern in self.ignore:
            if pattern.startswith("re:"):
                try:
                    re.compile(pattern[3:])
                except (re.error, RecursionError, OverflowError) as error:
                    raise OctavoError(
                        f"--ignore {pattern!r} is not a regular expression ({error}). Repair it, or use a glob."
                    ) from None
        return self


def scheme_of(recipe: Recipe) -> Scheme:
    return Scheme(recipe.scheme, recipe.group_size)
