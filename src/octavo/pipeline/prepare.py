"""Turning a source and a recipe into a job. Whatever cannot work is refused here, as early as it can be known."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath

import torch

from octavo.checkpoint import kinds
from octavo.checkpoint.side_checks import require_sound_files
from octavo.checkpoint.source import Source, fetch, weights_note
from octavo.checkpoint.store import Store
from octavo.data import documents, drawings, sources, tokens
from octavo.data.prompting import Prompter
from octavo.data.tokens import Samples
from octavo.errors import OctavoError, abbreviate
from octavo.evaluation import scoring
from octavo.formats import catalogue
from octavo.formats.format import Table
from octavo.formats.layout import Layer, Layout
from octavo.formats.opening import open_model
from octavo.manifest import Skipped
from octavo.methods import quarot
from octavo.models import architecture
from octavo.models.model import Model, in_dtype, is_tied, refuse_unexpected_tensors, unused, with_vision, without_vision
from octavo.models.sites import Site
from octavo.models.structure import Structure
from octavo.pipeline import data_free, gpu_target, outer_layers, presets, quantized_source, selection, self_calibration
from octavo.pipeline.job import BUDGET_FALLBACK, BudgetTexts, Job, budget_has_fallback
from octavo.pipeline.resolve import ENOUGH_TOKENS, needs_data, resolve
from octavo.pipeline.skipped import skipped_layers
from octavo.recipe import Recipe, scheme_of
from octavo.results import BUILT_IN_TITLES
from octavo.runtime.load import require_memory
from octavo.scheme import Scheme

# Ranking for an error budget keeps every block's input and runs a backward pass, so it takes few samples.
RANKING_SAMPLES, RANKING_LENGTH = 12, 192

# Downloads what is needed of a source, and lists its tensors.
Download = Callable[[Source], tuple[Source, Store]]


def prepare(source: Source, recipe: Recipe, verify: bool, download: Download, device: torch.device) -> Job:
    recipe, notes = gpu_target.choose(quantized_source.inherit(recipe, source), source)
    source_scheme, skipped = quantized_source.declared(source), list[Skipped]()
    if keeps_codes := quantized_source.keeps_codes(recipe, source_scheme):
        recipe, skipped = quantized_source.for_kept_codes(recipe)
    if architecture.why_unbuildable(source):
        recipe, impossible = data_free.restrict(source, recipe, verify)
        skipped += impossible
        notes += data_free.notes(source, recipe)
    format, cache = catalogue.FORMATS[recipe.format], recipe.kv_cache != "none"
    kept_scheme = quantized_source.kept_scheme(source_scheme, recipe) if source_scheme and keeps_codes else None
    schemes = _schemes(recipe, kept_scheme or scheme_of(recipe))
    # These two are checked on the config before the download, and again on the real layers below.
    if not recipe.ignore:
        gpu_target.require_start(source, recipe)
    catalogue.require_fit(format, schemes, cache)
    catalogue.require_architecture(format, source, recipe.kind)

    model = replace(in_dtype(_open(source, recipe, download, keeps_codes), recipe.dtype), device=device)
    if model.format:
        model, cache_notes = quantized_source.without_cache_scales(model, recipe)
        notes += cache_notes
    if "vision" in recipe.include:
        model = _with_vision(model)
    if format.holds_unused:
        refuse_unexpected_tensors(model)
    original, tables, float_tables = outer_layers.tables(model, format, recipe.include)
    if is_tied(model) and not is_tied(original):
        notes.append(outer_layers.untying_note(model, tables))
    model = original
    if not keeps_codes:
        recipe, preset_notes = presets.apply(recipe, model)
        schemes, notes = _schemes(recipe, scheme_of(recipe)), notes + preset_notes
    recipe, structure, recipe_notes, left_out = resolve(model, recipe)
    r1 = quarot.rotation(model.hidden_size, recipe.seed, device) if "r1" in recipe.rotate else None
    if recipe.rotate != "none":
        model = quarot.rotated(model, structure, r1, "r2" in recipe.rotate, recipe.seed)

    in_blocks, layer_notes = selection.choose(model, structure, recipe, keeps_codes)
    outside, kept_outside, float_draft = _outer_layers(model, recipe, tables, in_blocks, keeps_codes)
    layers = {layer.key: layer for layer in in_blocks + outside + kept_outside}
    layout = Layout(model, layers, cache)
    catalogue.require_fit(format, {layer.scheme for layer in in_blocks} if keeps_codes else schemes, cache, layout)
    if budget_has_fallback(recipe):
        fallback = replace(layout, layers={layer.key: replace(layer, scheme=BUDGET_FALLBACK) for layer in in_blocks})
        catalogue.require_fit(format, schemes, cache, fallback)
        gpu_target.require_start(source, recipe, fallback)
    notes += recipe_notes + layer_notes + _model_notes(original, layout) + format.notes(layout)
    notes += quantized_source.notes(original, layout, keeps_codes) if original.format else []
    notes += gpu_target.require_start(source, recipe, layout)

    job = Job(
        original=original,
        model=model,
        r1=r1,
        recipe=recipe,
        layers=layers,
        kept=frozenset(layer.key for layer in in_blocks + kept_outside) if keeps_codes else frozenset(),
        structure=structure,
        sites=_useful_sites(layout, structure),
        block_keys=layout.block_keys,
        shards=format.writer.shards(layout),
        notes=notes,
    )
    job = replace(job, skipped=skipped + float_tables + float_draft + left_out + skipped_layers(job))
    if needs_data(recipe) or recipe.max_kl or verify:
        job = _with_texts(job, verify)
    format.rehearse(layout)
    return job


def _schemes(recipe: Recipe, usual: Scheme) -> set[Scheme]:
    """Those that the blocks' layers may end in."""
    return {usual, replace(BUDGET_FALLBACK, group_size=recipe.group_size)} if budget_has_fallback(recipe) else {usual}


def _outer_layers(
    model: Model, recipe: Recipe, tables: list[Table], in_blocks: list[Layer], keeps_codes: bool
) -> tuple[list[Layer], list[Layer], list[Skipped]]:
    """Those to round, those that keep the source's codes, and the MTP layers if they are included in vain."""
    format, ignored = catalogue.FORMATS[recipe.format], selection.ignored_modules(model, recipe)
    # Under an error budget, only tables that were asked for are quantized, because it cannot move them back to float.
    tables = [table for table in tables if table in recipe.include or not recipe.max_kl]
    wanted, skipped = outer_layers.table_layers(model, format, tables, ignored), []
    if "mtp" in recipe.include:
        if obstacle := outer_layers.draft_obstacle(model, format, in_blocks):
            skipped.append(Skipped("--include mtp", [], obstacle))
        else:
            wanted += outer_layers.draft_layers(model, in_blocks)
    if not keeps_codes:
        return wanted, [], skipped
    kept = {layer.key: layer for layer in outer_layers.kept(model, format, tables, in_blocks)}
    return [layer for layer in wanted if layer.key not in kept], list(kept.values()), skipped


def _open(source: Source, recipe: Recipe, download: Download, keeps_codes: bool) -> Model:
    kind = recipe.kind or kinds.detect(source)
    if sources.has_self(recipe):
        has_encoder = bool(source.config.get("is_encoder_decoder"))
        self_calibration.refuse(self_calibration.kind_obstacle(source, kind or "generator", has_encoder))
    if source.revision or source.parts:
        # A config that does not build or a damaged side file is refused before the weights are downloaded.
        if not architecture.why_unbuildable(source):
            architecture.build(source, kind or "generator")
        source = fetch(source, weights=False)
    require_sound_files(source)
    source, store = download(source)
    if kind is None and "embed_tokens.weight" in store and "lm_head.weight" not in store:
        raise OctavoError(
            f"{source.name} is saved without a head, as embedders are, but its config says that it generates. Add "
            "--kind embedder or --kind generator."
        )
    model = open_model(source, kind or "generator", store, to_run=False, keep_stacks=None if keeps_codes else False)
    quantized_source.require_declared(model)
    if selection.ignores_experts(model, recipe) and not model.tensors_only:
        # More programs load float experts as they are stored than one by one.
        model = open_model(source, model.kind, store, keep_stacks=True)
    if model.includes_vision and not (keeps_codes or "vision" in recipe.include):
        return without_vision(model)
    return model


def _with_vision(model: Model) -> Model:
    if not model.vision_blocks or model.kind != "generator":
        raise OctavoError(f"{model.source.name} is no generator with a vision tower that Octavo finds. Drop --include.")
    return with_vision(model)


def _useful_sites(layout: Layout, structure: Structure) -> list[list[Site]]:
    """The sites with a layer to quantize, and those that have to be rescaled with one because they share its source."""
    quantized, by_block = {layer.module for layer in layout.layers.values()}, []
    for index, block in enumerate(layout.model.blocks):
        sites = structure.sites.get(index, [])
        useful = {site for site in sites if any(f"{block}.{reader}" in quantized for reader in site.readers)}
        sources = {site.source.name for site in useful if site.source}
        by_block.append([site for site in sites if site in useful or (site.source and site.source.name in sources)])
    return by_block


def _with_texts(job: Job, verify: bool) -> Job:
    model, recipe = job.original, job.recipe
    tokenizer, context = architecture.tokenizer(model.source), architecture.context_length(model.skeleton)
    if model.is_seq2seq:
        require_memory(model, "Generating an encoder-decoder's outputs")
    if needs_data(recipe):
        encoder = scoring.encoder(model, tokenizer, recipe.seq_len)
        if sources.has_self(recipe):
            self_calibration.refuse(self_calibration.obstacle(model, recipe))
            job = replace(job, prompter=Prompter(encoder, recipe.seed))
        samples = tokens.calibration(recipe, encoder)
        if model.includes_vision and not samples.media:
            samples += tokens.built_in_images(encoder, drawings.CALIBRATION_SEED)
        scoring.require_tokens(model, samples)
        notes = _calibration_notes(job, samples, min(recipe.seq_len, context)) if recipe.calib else []
        job = replace(job, calibration=samples, notes=[*job.notes, *samples.notes, *notes])
    if recipe.max_kl:
        ranking = tokens.scoring(tokenizer, min(context, RANKING_LENGTH), documents.CALIBRATION, RANKING_SAMPLES)
        stopping = tokens.scoring(tokenizer, context, documents.BUDGET)
        scoring.require_tokens(model, ranking)
        scoring.require_tokens(model, stopping)
        job = replace(job, budget=BudgetTexts(ranking, stopping))
    if verify:
        images = bool(model.vision_blocks and job.calibration and job.calibration.media)
        eval_set = scoring.built_in_eval_set(model, tokenizer, images)
        scoring.require_tokens(model, eval_set.samples)
        job = replace(job, eval_set=eval_set)
    return job


def _calibration_notes(job: Job, samples: Samples, length: int) -> list[str]:
    notes, texts = [], samples.sources
    # The user cannot add to the built-in data.
    if short := [text for text in texts if text.samples < text.asked and text.source not in BUILT_IN_TITLES]:
        # Folders are left out, because notes go on the card.
        counts = [f"{PurePath(text.source).name} has {text.samples} of {text.asked}" for text in short]
        notes.append(f"Calibration has fewer samples than were asked for: {abbreviate(counts, 8)}.")
    if cut := sum(text.cut for text in texts):
        notes.append(f"{cut} of {len(samples.tokens)} calibration samples were cut to {length:,} tokens.")
    if job.method.needs_data and samples.count < ENOUGH_TOKENS:
        method = job.recipe.method
        notes.append(f"{samples.count:,} tokens are too little for --method {method}. Give {ENOUGH_TOKENS:,}.")
    return notes


def _model_notes(model: Model, layout: Layout) -> list[str]:
    source, notes = model.source, weights_note(model.source)
    if model.kind == "embedder" and source.revision and not source.remote and "modules.json" not in source.listed:
        notes.append(
            "This was made without the Hub, from a cache that has no modules.json. If the original has pooling "
            "settings, they are missing here, and vLLM may pool differently. Quantize it again with a connection."
        )
    if model.includes_vision:
        notes.append("vLLM builds the towers of some architectures only in float, and then does not load this one.")
    if copied := [key for key in unused(model) if key not in layout.layers]:
        notes.append(f"Copied as they are, because transformers does not load them: {abbreviate(copied)}.")
    return notes
