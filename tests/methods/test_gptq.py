import json
from functools import partial

import judges
import pytest
import tiny
import torch
from gptq_cases import SCHEMES, factor, problem, textbook
from hypothesis import given
from hypothesis import strategies as st
from interruption import shards
from torch.utils._python_dispatch import TorchDispatchMode
from walking import opened

import octavo
from octavo import Recipe
from octavo.kernels import dispatch
from octavo.methods import gptq, gptq_columns, observers, rtn, smoothquant
from octavo.methods.scale_fit import Noise
from octavo.models.structure import discover
from octavo.models.walker import Walker, load_block
from octavo.pipeline import fast_matmul
from octavo.weight import to_codes


@pytest.mark.parametrize("kernel", dispatch.available())
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_native_loop_gives_the_textbook_codes(kernel, scheme):
    weight, hessian, tokens = problem()
    nearest = rtn.quantize(weight, scheme, torch.bfloat16)
    codes = to_codes(
        gptq.solve(weight, nearest.scales, scheme, factor(hessian, tokens), partial(gptq_columns.native, kernel)),
        scheme,
    ).float()
    # One near tie that falls the other way changes the rest of its row.
    assert (codes == textbook(weight, nearest.scales, scheme, hessian, tokens)).all(1).float().mean() > 0.8

    def loss(found):
        miss = type(nearest)(found, nearest.scales, scheme).dequantize() - weight
        return (miss @ hessian * miss).sum()

    assert loss(codes) < loss(nearest.codes) / 3


def test_one_subject_does_little_harm_to_another(monkeypatch):
    torch.manual_seed(0)
    weight, scheme = torch.randn(200, 128), SCHEMES[0]
    subjects = [torch.randn(128, 128) / torch.arange(1, 129)[:, None] ** 0.7 for _ in range(2)]
    own, other = (mix.T @ mix for mix in subjects)
    nearest = rtn.quantize(weight, scheme, torch.float32)

    def against_nearest():
        solved = gptq.round_layers({"a": weight}, {"a": nearest}, [(factor(own, 10**6), ["a"])])["a"]
        errors = [rounded.dequantize() - weight for rounded in (solved, nearest)]
        return [float((errors[0] @ h * errors[0]).sum() / (errors[1] @ h * errors[1]).sum()) for h in (own, other)]

    on_own, on_other = against_nearest()
    monkeypatch.setattr("octavo.methods.hessian.SHRINKAGE", 0)
    assert on_own < 0.5 and on_other < 1.4 < 2 < against_nearest()[1]


def test_stacking_and_splitting_change_nothing(monkeypatch):
    weight, hessian, tokens = problem()
    weights = dict(zip("abc", weight.split([10, 20, 40]), strict=True))
    nearest = {name: rtn.quantize(value, SCHEMES[1], torch.float32) for name, value in weights.items()}
    factors = [(factor(hessian, tokens), list(weights))]
    stacked = torch.cat([values for _, values in gptq.solve_all(factors, weights, nearest)])
    monkeypatch.setattr(gptq, "SOLVE_ELEMENTS", 1)
    monkeypatch.setattr(gptq, "MIN_ROWS", 16)
    split = torch.cat([values for _, values in gptq.solve_all(factors, weights, nearest)])
    assert (stacked.round() == split.round()).all(1).float().mean() > 0.9


@pytest.mark.parametrize("kernel", dispatch.available())
def test_hessians_follow_smoothing(original, monkeypatch, kernel):
    """One pass before smoothing gives what a pass after it would, with the tokens weighted as they were."""
    monkeypatch.setenv("OCTAVO_KERNEL", kernel)
    monkeypatch.setattr(fast_matmul, "PANEL", 64)
    model = opened(original())
    block, (hidden, calls) = load_block(model, 0), Walker(model).calls(tiny.token_ids(120)[0].tolist())
    sites, inputs = discover(model).sites[0], []
    block.mlp.down_proj.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    sizes = observers.column_sizes(block.mlp.down_proj.weight)
    with observers.observe(block, sites, fast_matmul.add_gram) as seen:
        calls[0].with_hidden(hidden)(block)
    stats, dtypes = observers.BlockStats(seen), {name: torch.bfloat16 for name, _ in block.named_parameters()}
    smoothquant.fold(block, sites, stats, smoothquant.choose_scales(block, stats, Noise(1, 1)), dtypes)
    calls[0].with_hidden(hidden)(block)
    rows = inputs[1] / (inputs[0] * sizes).norm(dim=1, keepdim=True)
    rows[0] *= observers.FIRST_TOKEN_LENGTH
    assert tiny.error(seen[sites[-1]].hessian, rows.T @ rows) < 0.02 < tiny.error(inputs[1], inputs[0])


def test_factoring_indexes_no_matrix_by_two_tensors():
    """A GPU expands such indices to the matrix's size, in int64, which the forecast does not count."""
    index_counts = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.index.Tensor:
                index_counts.append(sum(index is not None for index in args[1]))
            return function(*args, **kwargs or {})

    with Watch():
        assert factor(torch.eye(8) + 0.1, 100)
    assert max(index_counts, default=0) < 2


def test_damping_rises_and_then_gives_up():
    hessian = torch.tensor([[1.0, 1.55], [1.55, 1.0]])
    assert not factor(torch.eye(2), 1000).extra_damping
    assert factor(hessian, 1000).extra_damping
    assert all(factor(bad, 1000) is None for bad in (hessian * torch.nan, torch.zeros(2, 2), -hessian))


def test_a_layer_that_cannot_be_solved_is_rounded_to_nearest_and_named(cli, source, out):
    tiny.edit_tensors(
        source, lambda found: [found[f"model.layers.1.mlp.up_proj.{p}"].zero_() for p in ("weight", "bias")]
    )
    result = cli("quantize", source, "-o", out, "--method", "OPTQ", "--scheme", "w8a16", "--samples", 4, "--json")
    record = json.loads(result.stdout)
    assert record["recipe"]["method"] == "gptq" and record["rounding"]["nearest"] == ["model.layers.1.mlp.down_proj"]
    (skipped,) = (skip for skip in record["skipped"] if skip["transform"] == "GPTQ")
    assert skipped["layers"] == ["model.layers.1.mlp.down_proj"] and "too little" in result.stderr
    assert (out / "README.md").read_text().count("could not be factored") == 1


@pytest.mark.parametrize("model_type", tiny.FAMILIES)
def test_every_layer_of_every_family_gains(original, tmp_path, model_type):
    outs = {method: tmp_path / method for method in ("rtn", "gptq")}
    for method, out in outs.items():
        octavo.quantize(original(model_type), out, Recipe(scheme="w8a16", method=method, samples=24), verify=False)
    before, after = map(tiny.tensors, outs.values())
    same = [name for name in before if name.endswith("packed") and torch.equal(before[name], after[name])]
    assert before.keys() == after.keys() and all(".experts." in name and "down" in name for name in same)
    judges.assert_agrees_with_the_library(outs["gptq"], original(model_type))
    ids = torch.tensor(
        [tiny.tokenizer().encode("Text of the kind that it was calibrated on, but that it has not seen.")]
    )
    expected = tiny.logits(tiny.pretrained(original(model_type)), ids)
    errors = [tiny.typical_error(tiny.logits(octavo.load(out), ids), expected) for out in outs.values()]
    assert errors[1] < errors[0]


@pytest.mark.parametrize("kernel", dispatch.available())
@given(scheme=st.sampled_from(SCHEMES), dtype=st.sampled_from([torch.bfloat16, torch.float16]), seed=st.integers(0, 99))
def test_the_search_for_scales_never_loses(kernel, scheme, dtype, seed):
    weight = torch.randn(8, 1000, generator=torch.Generator().manual_seed(seed)).to(dtype)
    plain, searched = (rtn.quantize(weight, scheme, dtype, kernel, search) for search in (False, True))
    before, after = ((found.dequantize() - weight).square().sum(1) for found in (plain, searched))
    assert (after <= before * 1.0001).all() and after.sum() < before.sum()


def test_the_search_reaches_the_checkpoint(quantized):
    plain, searched = (tiny.tensors(quantized(scheme="fp8", scales=scales)) for scales in ("minmax", "mse"))
    assert not any(torch.equal(plain[name], searched[name]) for name in plain if name.endswith("weight_scale"))


def test_a_model_without_a_family_gets_what_holds_and_is_told_the_rest(original, out):
    recipe = Recipe(method="gptq", rotate="r1r2", samples=4)
    record = octavo.quantize(original("gpt_neox"), out, recipe, verify=False)
    assert (record["recipe"]["method"], record["recipe"]["rotate"]) == ("gptq", "r2")
    assert "LayerNorm" in next(skip["reason"] for skip in record["skipped"] if skip["transform"] == "R1")


def test_fp8_in_groups_is_for_transformers_and_says_so(original, quantized, out):
    choices = {"scheme": "fp8", "group_size": 32}
    record = octavo.quantize(original(), out, Recipe(method="gptq", samples=6, **choices))
    assert record["loaders"] == ["octavo", "transformers"] and "no kernel for fp8-g32" in record["notes"][-1]
    expected, theirs = (tiny.logits(tiny.pretrained(folder)) for folder in (original(), out))
    assert tiny.typical_error(tiny.logits(octavo.load(out)), theirs) < tiny.typical_error(theirs, expected) / 2
    nearest = json.loads((quantized(**choices) / "octavo.json").read_text())
    assert record["verification"]["kl"] < nearest["verification"]["kl"]


@pytest.mark.parametrize(
    ("choices", "shrinks"), [({"scheme": "w8a16"}, False), ({"scheme": "w8a16", "smooth": True}, True), ({}, True)]
)
def test_unsmoothed_weights_alone_get_no_shrinkage(original, quantized, out, monkeypatch, choices, shrinks):
    usual = quantized(method="gptq", **choices)
    monkeypatch.setattr("octavo.methods.hessian.SHRINKAGE", 0)
    octavo.quantize(original(), out, Recipe(method="gptq", samples=6, **choices), verify=False)
    assert (shards(out) != shards(usual)) == shrinks
