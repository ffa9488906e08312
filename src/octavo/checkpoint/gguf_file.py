"""The header of a GGUF file: its metadata, and where its tensors are. This needs no torch.

The gguf library reads only local files, takes seconds for a vocabulary, and does not say where a file was cut short.
"""

import math
import re
import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.errors import UnreadableError, damaged, needs_extra, summary
from octavo.util.files import refuse_lfs_pointer

MAX_BYTES = 100_000_000  # a vocabulary of 262,144 tokens with its merges takes about 16 MB
_CHUNK_BYTES = 4 << 20
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", 10))

# Takes an offset and a count. It gives fewer bytes where the file ends.
Read = Callable[[int, int], bytes]


@dataclass(frozen=True)
class GgufTensor:
    file: str
    type: str  # as llama.cpp spells it, such as Q8_0
    shape: tuple[int, ...]  # in torch's order
    offset: int  # of its first byte in the file
    nbytes: int


@dataclass(frozen=True)
class Gguf:
    """One model, which may be split over several files."""

    files: tuple[str, ...]
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def main_type(self) -> str:
        """The most used type other than Q8_0 and floats; or else Q8_0, if any tensor has it; or else a float."""
        sizes = Counter[str]()
        for tensor in self.tensors.values():
            sizes[tensor.type] += tensor.nbytes
        return max(sizes, key=lambda kind: (kind not in ("F32", "F16", "BF16"), kind != "Q8_0", sizes[kind]))


def bits_of(kind: str) -> int:
    """Every type has them in its name, as Q4_K and BF16 do."""
    return int(re.findall(r"\d+", kind)[0])


class _Cursor:
    def __init__(self, read: Read) -> None:
        self.read, self.data, self.position = read, b"", 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            if self.position > MAX_BYTES:
                raise ValueError(f"its header is over {MAX_BYTES:,} bytes")
            self.data += self.read(len(self.data), max(count, _CHUNK_BYTES))
            if self.position > len(self.data):
                raise ValueError("it ends within its header")
        return self.data[start : self.position]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        if (kind := self.integer(4)) != _ARRAY:
            return self.string() if kind == _STRING else self.numbers(_NUMBERS[kind], 1)[0]
        kind, count = self.integer(4), self.integer(8)
        return [self.string() for _ in range(count)] if kind == _STRING else list(self.numbers(_NUMBERS[kind], count))


def local_reader(path: Path) -> Read:
    refuse_lfs_pointer(path)

    def read(offset: int, count: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(count)

    return read


def read_headers(folder: object, files: dict[str, Read]) -> Gguf:
    """`folder` is what an error calls the files' place. The first file has the metadata."""
    parts = []
    for name, read in files.items():
        try:
            parts.append(_parse(name, _Cursor(read)))
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            reason = summary(error) if type(error) is ValueError else "its header is malformed"
            raise damaged(f"{folder}/{name}", reason) from None
    return Gguf(tuple(files), parts[0].metadata, {name: one for part in parts for name, one in part.tensors.items()})


def _parse(file: str, cursor: _Cursor) -> Gguf:
    with needs_extra("gguf", "Reading GGUF"):
        import gguf
    if cursor.take(4) != b"GGUF":
        raise ValueError("it does not start as GGUF does")
    if cursor.integer(4) not in (2, 3):
        raise UnreadableError(f"{file} is not little-endian GGUF of version 2 or 3. Convert the model again.")
    tensor_count, value_count = cursor.numbers("Q", 2)
    metadata = {cursor.string(): cursor.value() for _ in range(value_count)}
    entries = [
        (cursor.string(), cursor.numbers("Q", cursor.integer(4))[::-1], cursor.integer(4), cursor.integer(8))
        for _ in range(tensor_count)
    ]
    start, tensors = cursor.position + -cursor.position % metadata.get("general.alignment", 32), {}
    for name, shape, number, offset in entries:
        if number not in gguf.GGML_QUANT_SIZES:
            raise UnreadableError(f"{name[:200]} in {file} has the unknown type {number}. Upgrade the gguf package.")
        kind = gguf.GGMLQuantizationType(number)
        block, size = gguf.GGML_QUANT_SIZES[kind]
        if not 0 < len(shape) <= 4 or 0 in shape or shape[-1] % block:
            raise ValueError(f"{name[:200]} cannot have the shape {list(shape[:5])}")
        tensors[name] = GgufTensor(file, kind.name, shape, start + offset, math.prod(shape) // block * size)
    return Gguf((file,), metadata, tensors)


def require_whole(model: Gguf, folder: Path) -> None:
    sizes = {name: (folder / name).stat().st_size for name in model.files}
    for name, tensor in sorted(model.tensors.items(), key=lambda item: (item[1].file, item[1].offset)):
        if tensor.offset + tensor.nbytes > sizes[tensor.file]:
            raise damaged((folder / tensor.file).resolve(), f"it ends within {name[:200]}")
