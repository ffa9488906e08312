"""The work on one block: read, observe, smooth, prove, round."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from octavo.errors import SourceError
from octavo.formats.base import Layer
from octavo.methods import autoround, gptq, rtn, smooth
from octavo.methods.observe import MIN_TOKENS, Seen, observe, observe_cache
from octavo.models.families import Site, is_routed
from octavo.models.model import Model
from octavo.models.walk import Call, load_block
from octavo.pipeline import products
from octavo.pipeline.activations import Activations, Feed
from octavo.pipeline.finite import is_finite, require_finite
from octavo.pipeline.job import Job, transformed
from octavo.pipeline.parts import CACHE, Part, Report
from octavo.pipeline.proof import Witness
from octavo.progress import Clock
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, to_codes


@dataclass(frozen=True)
class Stream:
    """The calibration samples as they enter one block and, once it has run, as they leave it."""

    feed: Feed
    index: int
    inputs: Activations
    outputs: Activations

    def call(self, number: int) -> Call:
        return self.feed.call(self.index, self.inputs[number])


def quantize_block(job: Job, index: int, stream: Stream | None, witness: Witness, clock: Clock) -> Part:
    recipe, layers, changed, part = job.recipe, job.layers_of(index), transformed(job, index), Part()
    with clock("read"):
        block = _load(job.original, index)
    with clock("transform"):
        prove = witness.watch(block, index) if changed else None
        if job.model is not job.original:
            del block
            block = load_block(job.model, index)

    with clock("calibrate"):
        seen, cached = _observe(job, block, stream, clock) if stream else ({}, {})
    part.report.expert_tokens = [total.tokens for site, total in seen.items() if is_routed(site.source)]

    with clock("transform"):
        dtypes = {name: job.model.store[key].dtype for name, key in changed.items()}
        # Rounding a float layer again turns a router's near ties, which would put a floor under any budget.
        exact = bool(recipe.max_kl and part.report.expert_tokens)
        folded = smooth.fold(block, seen, dtypes, exact) if recipe.smooth else {}
        for site, scales in folded.items():
            if site.by_head and cached:
                cached["v"] /= scales
        if prove:
            prove(block)
        # An error budget may yet leave any layer in float.
        kept = [name for name in changed if recipe.max_kl or name.removesuffix(".weight") not in layers]
        part.tensors |= {changed[name]: block.get_parameter(name).data.to(dtypes[name], copy=True) for name in kept}

    with clock("round"):
        if cached:
            dtype = job.model.dtype
            part.tensors[CACHE] = torch.cat([rtn.scale_for(cached[name], Scheme("fp8"), dtype) for name in "kv"])
        peaks = {name: total.peaks for site, total in seen.items() for name in site.readers}
        for name, weight in _round(job, block, layers, _factors(seen, layers, part.report), stream, part.report, clock):
            if weight.scheme.static and (inputs := peaks[name]) is not None:
                weight = replace(weight, input_scale=rtn.scale_for(inputs, weight.scheme, layers[name].dtype))
            part.add(layers[name], weight)
    return part


def _load(model: Model, index: int) -> nn.Module:
    block = load_block(model, index)
    for name, value in block.named_parameters(model.blocks[index]):
        if name in model.stored_as:
            require_finite(model.stored(name), value)
    return block


def _observe(job: Job, block: nn.Module, stream: Stream, clock: Clock) -> tuple[dict[Site, Seen], dict[str, Tensor]]:
    """The one pass that serves every method, and gives the next block its inputs."""
    recipe = job.recipe

    def gram(hessian: Tensor, rows: Tensor) -> None:
        with clock("hessians"):
            products.add_gram(hessian, rows)

    with ExitStack() as stack:
        sites = job.sites[stream.index]
        seen = stack.enter_context(observe(block, sites, gram if recipe.method != "rtn" else None, recipe.static))
        cached = stack.enter_context(observe_cache(block)) if recipe.kv_cache != "none" else {}
        # AutoRound learns from the outputs, so it needs them exact.
        if recipe.method == "gptq" and products.integers_are_quicker():
            stack.enter_context(products.integer_layers(block, job.layers_of(stream.index)))
        for number in range(len(stream.inputs)):
            output = stream.outputs[number] = stream.call(number)(block)
            if not is_finite(output):
                raise SourceError(
                    f"The original model overflows in {job.model.blocks[stream.index]}. Check that it gives sound "
                    "answers unquantized."
                )
    return seen, cached


def _factors(seen: Mapping[Site, Seen], layers: Mapping[str, Layer], report: Report) -> list[gptq.Shared]:
    """One factorisation for all the layers that share an input. Each takes the place of its Hessian in memory."""
    factors = []
    for site, total in seen.items():
        hessian, total.hessian = total.hessian, None
        names = [name for name in site.readers if name in layers]
        if hessian is None or (total.tokens < MIN_TOKENS and is_routed(site.source)):
            continue
        found = gptq.factor(hessian, total.tokens)
        if found:
            factors.append((found, names))
        if not found or found.raised:
            (report.damped if found else report.nearest).extend(layers[name].stored for name in names)
    return factors


def _round(
    job: Job,
    block: nn.Module,
    layers: Mapping[str, Layer],
    factors: list[gptq.Shared],
    stream: Stream | None,
    report: Report,
    clock: Clock,
) -> Iterator[tuple[str, QuantizedWeight]]:
    recipe = job.recipe
    weights = {name: block.get_parameter(f"{name}.weight").data for name in layers}

    def rounded(schemes: Mapping[str, Scheme]) -> dict[str, QuantizedWeight]:
        found = {name: job.nearest(weights[name], schemes[name], layers[name].dtype) for name in layers}
        for name, values in gptq.solve_all(factors, weights, found):
            found[name] = replace(found[name], codes=to_codes(values, schemes[name]))
        return found

    # int8 codes serve W8A16 as they are, but FP8's do not.
    if recipe.max_kl and recipe.scheme == "fp8":
        yield from rounded(dict.fromkeys(layers, Scheme("w8a16"))).items()
    found = rounded({name: layer.scheme for name, layer in layers.items()})
    if recipe.steps and stream and found:
        lessons = autoround.lessons(stream.feed.lengths, lambda at: (stream.call(at), stream.outputs[at]), recipe.seed)
        found, report.losses = autoround.tune(block, found, factors, lessons, recipe.steps, clock)
    yield from found.items()
