"""Finding the weights in an ONNX file, so that they can be read one at a time like any others."""

import math
from pathlib import Path

import torch

from octavo.errors import damaged, needs_extra, summary

# By their numbers in TensorProto.DataType.
_DTYPES = {1: torch.float32, 2: torch.uint8, 3: torch.int8, 6: torch.int32, 7: torch.int64, 9: torch.bool}


def initializers(path: Path) -> list[tuple[str, tuple[int, ...], torch.dtype, int]]:
    """The name, shape and dtype of each, and the offset of its bytes. No file that this one refers to is opened."""
    with needs_extra("onnx", "Reading ONNX"):
        import onnx
        from google.protobuf.message import DecodeError
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise damaged(path, "it is over ONNX's limit of 2 GiB")
    data, listed, end = path.read_bytes(), [], 0
    try:
        graph = onnx.load_model_from_string(data).graph
    except DecodeError as error:
        raise damaged(path, summary(error)) from None
    for tensor in graph.initializer:
        values, shape, dtype = tensor.raw_data, tuple(tensor.dims), _DTYPES.get(tensor.data_type)
        if not dtype or min(shape, default=1) < 1 or len(values) != math.prod(shape) * dtype.itemsize:
            raise damaged(path, f"{tensor.name[:200]} does not have the values that its shape and type call for")
        # The library gives no offsets, but any place that has the same bytes will do.
        start = data.index(values, end)
        listed.append((str(tensor.name), shape, dtype, start))
        end = start + len(values)
    if not listed:
        raise damaged(path, "it holds no weights")
    return listed
