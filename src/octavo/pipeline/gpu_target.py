"""`quantize --gpu`: choosing what suits the hardware, and refusing what would not start on it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from octavo.checkpoint.source import Source
from octavo.deploy import advice, compatibility, fit, model_info
from octavo.deploy.model_info import ORIGINAL, Layers, ModelInfo
from octavo.deploy.rules import CT, PACKED
from octavo.deploy.shape import Linear
from octavo.deploy.target import Target, resolve
from octavo.deploy.vllm.capacity import Options
from octavo.errors import VerdictError
from octavo.families.known import EMBEDDING_IN_VLLM, HEAD_IN_VLLM
from octavo.families.layer_names import ROW_PARALLEL, fused_group, fused_name, is_routed
from octavo.formats.catalogue import FORMATS
from octavo.formats.layout import Layout
from octavo.models.model import Model, linear_shape
from octavo.recipe import Recipe, scheme_of
from octavo.scheme import FP8_BLOCK, W8A8, W8A8_ASYMMETRIC, W8A16, Scheme


def target_of(recipe: Recipe) -> Target:
    assert recipe.gpu
    return resolve(recipe.gpu, recipe.tp or 1, recipe.vllm, engine=recipe.engine)


def choose(recipe: Recipe, source: Source) -> tuple[Recipe, list[str]]:
    """Fill in the scheme, format and dtype that the recipe leaves open."""
    if not recipe.gpu:
        return recipe, []
    model, hardware = model_info.from_config(source, ORIGINAL), target_of(recipe).hardware
    recommended = {
        "scheme": W8A8.name if recipe.asymmetric else _advised_scheme(recipe, model),
        "format": advice.format(hardware),
        "dtype": advice.dtype(hardware, model.shape),
    }
    chosen = {key: value for key, value in recommended.items() if value and key not in recipe.model_fields_set}
    return recipe.model_copy(update=chosen), [f"Chosen for {hardware.name}: {_flags(**chosen)}."] if chosen else []


def _advised_scheme(recipe: Recipe, model: ModelInfo) -> str:
    # Blocks have no static scales, and the config does not give the widths of a vision tower's layers.
    blocks = FORMATS[recipe.format].holds(FP8_BLOCK) and not recipe.static and "vision" not in recipe.include
    return advice.scheme(target_of(recipe), replace(model, dtype=recipe.dtype or model.dtype), blocks)


def runs_asymmetric(recipe: Recipe, source: Source) -> bool:
    """Whether --asymmetric can be added to the recipe, and its target is known to run the result at full speed."""
    recipe = choose(recipe, source)[0]
    # The config does not give the widths of a vision tower's layers, which the kernel may not take.
    if not recipe.gpu or scheme_of(recipe).base != W8A8 or recipe.static or "vision" in recipe.include:
        return False
    original = model_info.from_config(source, ORIGINAL)
    planned = model_info.planned(original, "CHECKPOINT", W8A8_ASYMMETRIC, recipe.format, recipe.dtype)
    return FORMATS[recipe.format].holds(W8A8_ASYMMETRIC) and advice.runs_at_full_speed(target_of(recipe), planned)


def runs_as_well(recipe: Recipe, changed: Recipe, source: Source) -> bool:
    """Whether the change brings no new error or warning on the target, if there is one."""
    try:
        return set(require_start(source, changed)) <= set(require_start(source, recipe))
    except VerdictError:
        return False


def keeping_format(recipe: Recipe, source: Source, scheme: Scheme) -> str | None:
    """A format in which a quantized source runs well on the hardware as it is, if there is one. Its own comes first."""
    target, model = target_of(recipe), model_info.from_config(source, ORIGINAL)
    # Only the format fp8 keeps one scale for a whole layer, without which vLLM refuses static experts.
    needs_fp8 = scheme.per_tensor and scheme.static and any(layer.routed for layer in model.shape.linears)
    names = ["fp8"] if needs_fp8 else [model.format, advice.format(target.hardware)]
    for format in map(FORMATS.__getitem__, [recipe.format] if "format" in recipe.model_fields_set else names):
        holds = format.holds(scheme) and (format.holds_kv_scales or recipe.kv_cache == "none")
        if holds and _is_for_vllm(format.name) and advice.runs_well(target, model, scheme, format.name):
            return format.name
    return None


def _is_for_vllm(format: str) -> bool:
    return any(loader.startswith("vllm") for loader in FORMATS[format].loaders)


def require_start(source: Source, recipe: Recipe, layout: Layout | None = None) -> list[str]:
    """Returns the warnings. Without a layout, the layers are inferred from the config."""
    if not recipe.gpu:
        return []
    target, cache = target_of(recipe), recipe.kv_cache != "none"
    if not _is_for_vllm(recipe.format):
        raise VerdictError(
            f"--gpu is about {target.title}, which is not what loads {recipe.format}. Drop --gpu or --format."
        )
    original = model_info.from_config(source, ORIGINAL)
    planned = model_info.planned(original, "CHECKPOINT", scheme_of(recipe), recipe.format, recipe.dtype)
    planned = replace(planned, cache_scales=cache)
    if layout:
        schemes = {layer.module: layer.scheme for layer in layout.layers.values()}
        if recipe.format != "fp8":  # The others repeat a layer's one scale for each channel.
            schemes = {name: replace(scheme, per_tensor=False) for name, scheme in schemes.items()}
        planned = replace(planned, layers=engine_layers(layout.model, schemes))
        tables = [table.scheme if table else None for table in (layout.head, layout.embedding)]
    else:
        tables = _expected_tables(recipe, planned)
    planned = replace(planned, layers=planned.layers + table_layers(planned, tables))
    findings = compatibility.judge(planned, target, cache).findings
    findings += fit.findings(fit.fit(planned, target, Options(cache), None, None), planned, target)

    # A finding's command is for a checkpoint that exists, so it is left out. Here the remedy is another flag.
    if errors := [f"{finding.message} {finding.remedy}" for finding in findings if finding.level == "error"]:
        recommended = _flags(scheme=_advised_scheme(recipe, original), format=advice.format(target.hardware))
        if recommended != _flags(scheme=recipe.scheme, format=recipe.format):
            errors.append(f"What suits it is {recommended}.")
        raise VerdictError(
            f"The result would not start on {target}. {' '.join(errors)} To quantize it anyway, drop --gpu, --tp, "
            f"--vllm and --engine, and give {_flags(scheme=recipe.scheme, format=recipe.format, dtype=recipe.dtype)}."
        )
    return [f"{finding.message} {finding.remedy}" for finding in findings if finding.level != "note"]


def _expected_tables(recipe: Recipe, model: ModelInfo) -> list[Scheme | None]:
    """The head and the embedding, as far as the config shows that --include will quantize them."""
    known = {"head": HEAD_IN_VLLM, "embeddings": EMBEDDING_IN_VLLM if recipe.format in CT else ()}
    holds = recipe.format in PACKED and model.kind == "generator" and not model.shape.hidden % 64
    included = (table in recipe.include and model.shape.model_type in types for table, types in known.items())
    return [replace(W8A16, group_size=64) if holds and wanted else None for wanted in included]


def table_layers(model: ModelInfo, schemes: Iterable[Scheme | None]) -> Layers:
    """`schemes` are those of the head and of the embedding."""
    return Counter((table, scheme) for table, scheme in zip(model.shape.tables, schemes, strict=True) if scheme)


def engine_layers(model: Model, schemes: Mapping[str, Scheme | None]) -> Layers:
    """The blocks' layers as an engine fuses them. Each routed expert counts on its own."""
    fused: dict[str, tuple[Linear, Scheme | None]] = {}
    block_prefixes = tuple(f"{block}." for block in model.blocks)
    for name, scheme in schemes.items():
        if not name.startswith(block_prefixes) or not (shape := linear_shape(model.skeleton.get_submodule(name))):
            continue
        routed, (parent, _, leaf) = is_routed(name), name.rpartition(".")
        # In an MLP without a w3, w2 may be the gate.
        row_parallel = name.endswith(ROW_PARALLEL) or (leaf == "w2" and f"{parent}.w3" in schemes)
        if routed:
            key, label = f"{parent}.{row_parallel}", fused_name(f"experts.{leaf}")
        else:
            key, label = fused_group(name), fused_name(name).rpartition(".")[2]
        earlier_outputs = fused[key][0].n if key in fused else 0
        fused[key] = Linear(label, earlier_outputs + shape[0], shape[1], row_parallel, routed), scheme
    return Counter(fused.values())


def _flags(**values: str | None) -> str:
    return " ".join(f"--{key} {value}" for key, value in values.items() if value)
