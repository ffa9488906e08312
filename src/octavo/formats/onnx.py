"""ONNX for ONNX Runtime on a CPU: one file, where sentence-transformers and Optimum look for it.

Its initializers have the names of the source's tensors, so Octavo reads its own ONNX back. It does not read others'.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.errors import OctavoError, abbreviate, needs_extra, summary
from octavo.formats import decoding, sharding
from octavo.formats.format import Engine, Format, Item, ItemReader, Json, Writer
from octavo.formats.layout import Layout
from octavo.formats.sharding import Part, Shard
from octavo.models.experts import Experts
from octavo.models.model import owners, stored_scheme
from octavo.recipe import Kind
from octavo.registry import ONNX_FILE
from octavo.scheme import W8A8, W8A16, Scheme
from octavo.util.files import format_size
from octavo.weight import QuantizedWeight

# Activations are at most 255, so two products whose codes add up to no more than this fit in 16 bits.
PAIR_LIMIT = 128
# Protocol Buffers' limit is 2 GiB. The rest is room for the graph.
MAX_BYTES = 2 * 10**9


def _holds(scheme: Scheme) -> bool:
    return scheme in (W8A8, replace(W8A16, group_size=scheme.group_size))


def _model_obstacle(skeleton: PreTrainedModel, kind: Kind) -> str | None:
    if kind == "generator":
        return "it generates, and Octavo writes ONNX only for embedders, rerankers and classifiers (see --kind)"
    if kind == "reranker" and skeleton.can_generate() and not skeleton.config.is_encoder_decoder:
        return "it ranks with a language model's head, which Octavo does not write in ONNX"
    with needs_extra("onnx", "Writing ONNX"):
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    return _too_large(sum(parameter.numel() for parameter in skeleton.parameters()))


def _obstacle(layout: Layout) -> str | None:
    model = layout.model
    if reason := _model_obstacle(model.skeleton, model.kind):
        return reason
    if any(isinstance(module, Experts) for module in model.skeleton.modules()) or model.towers:
        return "Octavo writes no experts and no vision tower in ONNX"
    if model.converted:
        return f"transformers rearranges {abbreviate(list(model.converted), 1)} as it loads"
    return _too_large(sum(_tensor_bytes(layout, key) for key in owners(model)))


def _too_large(size: int) -> str | None:
    if size <= MAX_BYTES:
        return None
    return f"it would take {format_size(size)} or more, and Octavo writes one file of at most {format_size(MAX_BYTES)}"


def _tensor_bytes(layout: Layout, key: str) -> int:
    if layer := layout.layers.get(key):
        return layer.shape[0] * (layer.shape[1] + 4 * layer.scheme.groups(layer.shape[1]))
    stored = layout.model.store[key]
    return stored.nbytes // stored.dtype.itemsize * 4


def _notes(layout: Layout) -> list[str]:
    if layout.usual_scheme.weight_only:
        return [f"ONNX Runtime runs {W8A16} in float32, so only the file is smaller. {W8A8} is also faster."]
    if layout.model.format != "onnx" and stored_scheme(layout.model) == W8A8:
        return [
            "Codes that were rounded for another format take a slower kernel on x86 without VNNI. For the fastest "
            "and smallest file, run `octavo quantize --format onnx` on the original."
        ]
    return []


def _rehearse(layout: Layout) -> None:
    from octavo.formats import onnx_export  # late, because it needs the extra

    onnx_export.export(layout)


def _shards(layout: Layout) -> list[Shard]:
    sizes = sharding.unit_sizes(layout, _tensor_bytes, whole_blocks=True)
    # Memory holds the weights as tensors, as initializers, in the graph and in the model, and the embedding as floats.
    return [sharding.shard_of(ONNX_FILE, sizes, peak_bytes=4 * sum(sizes.values()) + 4 * max(sizes.values()))]


def _write(layout: Layout, reader: ItemReader, path: Path) -> None:
    from octavo.formats import onnx_graph

    in_blocks: dict[str, Item] = {}
    for index, keys in enumerate(layout.block_keys):
        in_blocks |= reader.block(Part(index, tuple(keys)))
    items = {key: in_blocks[key] if key in in_blocks else reader.other(key) for key in owners(layout.model)}
    path.write_bytes(onnx_graph.build(layout, items, PAIR_LIMIT).SerializeToString())


def _metadata(layout: Layout, paths: list[Path]) -> dict[str, Json]:
    scheme = layout.usual_scheme
    settings = {"quant_method": "onnx", "scheme": scheme.name, "group_size": scheme.group_size}
    return {"config.json": {"quantization_config": settings, "dtype": "float32"}}


def _read(source: Source, store: Store) -> Store:
    store = dict(store)
    for key in [key for key, stored in store.items() if stored.dtype in (torch.int8, torch.uint8)]:
        codes = store[key]
        if len(codes.shape) == 3:
            n, groups, size = codes.shape
            shape, scheme = (n, groups * size), replace(W8A16, group_size=size if groups > 1 else None)
            scales = decoding.require(store, f"{key}_scale", [(n, groups, 1)], torch.float32)
        else:
            k, n = decoding.require(store, key).shape
            shape, scheme = (n, k), W8A8
            scales = decoding.require(store, f"{key}_scale", [(n,)], torch.float32)
        weight = partial(_read_weight, codes, scales, scheme)
        decoding.merge_layer(
            source, store, key.removesuffix(".weight"), ("weight", "weight_scale"), scheme, shape, weight
        )
    return store


def _read_weight(codes: Stored, scales: Stored, scheme: Scheme) -> QuantizedWeight:
    values = codes.read()
    if values.dtype == torch.uint8:
        values = (values ^ 128).view(torch.int8)
    rows = values.flatten(1) if scheme.weight_only else values.T.contiguous()
    return QuantizedWeight(rows, decoding.finite(scales).view(len(rows), -1), scheme)


def _session(source: Source) -> Callable[[Mapping[str, Tensor]], Tensor]:
    with needs_extra("onnx", "Running ONNX"):
        import onnxruntime
    path, options = source.folder / ONNX_FILE, onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Errors are raised, and need not be logged too.

    def failure(error: Exception) -> OctavoError:
        return OctavoError(f"ONNX Runtime cannot run {path} ({summary(error)}). Upgrade it, or use another --format.")

    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no common class.
        raise failure(error) from None

    def run(inputs: Mapping[str, Tensor]) -> Tensor:
        inputs = {"token_type_ids": torch.zeros_like(inputs["input_ids"]), **inputs}
        try:
            outputs = session.run(None, {entry.name: inputs[entry.name].numpy() for entry in session.get_inputs()})
        except Exception as error:
            raise failure(error) from None
        return torch.from_numpy(outputs[0])

    return run


FORMAT = Format(
    name="onnx",
    holds=_holds,
    holds_mixes=True,
    holds_unused=False,
    table_obstacle=lambda model, table: None,
    needs_architecture=True,
    model_obstacle=_model_obstacle,
    obstacle=_obstacle,
    rehearse=_rehearse,
    notes=_notes,
    embedding_scheme=W8A16,
    scale_dtype=torch.float32,
    pair_limit=PAIR_LIMIT,
    writer=Writer(_shards, lambda layout, shard, reader: partial(_write, layout, reader), _metadata),
    read=_read,
    engine=Engine("ONNX Runtime", lambda: import_module("onnxruntime").__version__, _session),
    loaders=("octavo", "onnxruntime", "optimum"),
)
