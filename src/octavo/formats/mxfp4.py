"""The MXFP4 experts of gpt-oss. They have 4 bits, so Octavo reads them only as a source to quantize."""

from functools import partial

import torch
from torch import Tensor

from octavo.checkpoint.encoded_stacks import EncodedStack
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.formats import decoding
from octavo.formats.format import Format

# A group of 32 weights shares a scale, and takes this many bytes.
_GROUP_BYTES = 16
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1 = torch.cat([_MAGNITUDES, -_MAGNITUDES])
# The two values of each byte. The first is in the lower four bits.
_PAIRS = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], 1)


def _read(source: Source, store: Store) -> Store:
    store = dict(store)
    for name in [name for name in store if name.endswith("_proj_blocks")]:
        key, shape = name.removesuffix("_blocks"), store[name].shape
        if len(shape) != 4:
            raise decoding.contradiction(f"{name} has the shape {list(shape)}, which is not that of MXFP4 experts")
        count, n, groups, _ = shape
        blocks = decoding.require(store, name, [(count, n, groups, _GROUP_BYTES)], torch.uint8)
        scales = decoding.require(store, f"{key}_scales", [(count, n, groups)], torch.uint8)
        del store[name], store[scales.name]
        k, dtype = 2 * groups * _GROUP_BYTES, decoding.float_dtype(source)
        decode = partial(_decode, blocks, scales)
        store[key] = EncodedStack(blocks.file, key, (count, k, n), dtype, None, decode=decode, expert_size=n * k)
    return store


def _decode(blocks: Stored, scales: Stored, number: int) -> Tensor:
    """As [K, N], which is how the float model holds an expert."""
    values = _PAIRS[blocks.rows(number, number + 1)[0].int()].flatten(2)
    return values.mul_(decoding.from_exponents(scales.rows(number, number + 1)[0])[:, :, None]).flatten(1).T


FORMAT = Format(name="mxfp4", bits=4, loaders=("vllm", "transformers"), read=_read)
