import json
from functools import partial

import judges
import pytest
import tiny
import torch
from walking import opened

import octavo
from octavo import Recipe
from octavo.data import documents, tokens
from octavo.evaluation import divergence, sensitivity
from octavo.manifest import Budget
from octavo.models.materialize import materialize
from octavo.pipeline import loop, verify


def kl_of(folder):
    return json.loads((folder / "octavo.json").read_text())["verification"]["kl"]


def test_estimated_kl_is_the_measured_kl(original):
    model, samples = opened(original("qwen3")), [tiny.token_ids(100, seed)[0].tolist() for seed in range(12)]
    names = [
        f"model.layers.{n}.{leaf}" for n in (0, 2) for leaf in ("self_attn.q_proj", "self_attn.v_proj", "mlp.down_proj")
    ]

    def noisy(layer):
        return lambda x: (
            torch.nn.functional.linear(x, layer.weight) + 0.02 * torch.randn(*x.shape[:-1], len(layer.weight))
        )

    torch.manual_seed(0)
    found = sensitivity.kl_by_variant(model, {name: {name: noisy} for name in names}, samples, {}, lambda *_: None)
    ids = torch.tensor(samples)
    expected = materialize(model, "")(ids).logits
    for name in names:
        whole = materialize(model, "")
        whole.get_submodule(name).forward = noisy(whole.get_submodule(name))
        assert found[name] == pytest.approx(tiny.kl(expected, whole(ids).logits), rel=0.35)


def test_the_one_harmful_group_is_the_one_that_moves(source, quantized, out):
    def add_outlier(found):
        found["model.layers.1.mlp.up_proj.weight"][7] *= 512
        found["model.layers.1.mlp.up_proj.bias"][7] *= 512
        found["model.layers.1.mlp.down_proj.weight"][:, 7] = 0

    tiny.edit_tensors(source, add_outlier)
    record = octavo.quantize(source, out, Recipe(smooth=False, max_kl=2 * kl_of(quantized(smooth=False))))
    budget = record["budget"]
    assert budget["moved"] == {"model.layers.1.mlp.down_proj": "w8a16"}
    assert budget["kl_before"] > budget["limit"] == record["verification"]["limit"] > record["verification"]["kl"]
    texts = budget["ranked_on"], budget["stopped_on"], record["verification"]["text"]
    assert len({text["sha256"] for text in texts}) == 3


@pytest.mark.parametrize(
    ("model_type", "choices", "share", "fates"),
    [
        ("llama", {}, 2, {"w8a8"}),
        ("llama", {"method": "gptq", "rotate": "r1r2"}, 0.9, {"w8a8", "w8a16"}),
        ("llama", {}, 0.25, {"w8a16", "float"}),
        ("qwen3", {"scheme": "fp8", "method": "gptq"}, 0.4, {"fp8", "w8a16"}),
        ("qwen3", {"scheme": "fp8", "kv_cache": "fp8"}, 0.7, {"fp8", "w8a16"}),
        ("phi3", {"static": True}, 0.7, {"w8a8-static", "w8a16"}),
        ("qwen3_5", {}, 0.7, {"w8a8", "w8a16"}),
        ("gemma3", {"scheme": "w8a16", "group_size": 32}, 0.4, {"w8a16-g32", "float"}),
        ("mixtral", {"scheme": "fp8"}, 0.4, {"fp8", "w8a16"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_the_budget_holds_and_the_mix_loads(original, quantized, out, model_type, choices, share, fates):
    limit = share * kl_of(quantized(model_type, **choices))
    record = octavo.quantize(original(model_type), out, Recipe(samples=6, max_kl=limit, **choices))
    assert limit / 3 < record["verification"]["kl"] <= limit
    inside = {name: fate for name, fate in record["layers"].items() if "_proj" in name and "vis" not in name}
    assert {fate for name, fate in inside.items() if "in_proj_" not in name} == fates
    for name, fate in inside.items():
        assert fate == inside[name.replace(".k_proj", ".q_proj").replace(".v_proj", ".q_proj")]
    if "transformers" in record["loaders"]:
        judges.assert_agrees_with_transformers(out, original(model_type))
    else:
        assert model_type == "mixtral"


def test_an_unreachable_budget_gives_the_best_figure_and_keeps_the_work(cli, original, out, monkeypatch):
    run = partial(cli, "quantize", original(), "-o", out, "--samples", 4, "--max-kl")
    result = run(1e-9)
    assert result.exit_code == 1 and not out.exists()
    best = float(result.stderr.partition("The best has a KL of ")[2].partition(",")[0])
    monkeypatch.setattr(loop, "quantize_block", None)
    assert run(best * 0.9).exit_code == 1
    result = run(best * 3)
    assert result.exit_code == 0, result.output
    assert "to float" in result.stdout and "stay in float" in (out / "README.md").read_text()


def test_the_budget_replaces_the_usual_gate(original, out, monkeypatch):
    monkeypatch.setattr("octavo.pipeline.verify.MAX_KL", 1e-9)
    assert octavo.quantize(original(), out, Recipe(samples=4, max_kl=5))["verification"]["limit"] == 5


def test_a_limit_below_the_floor_is_not_chased(original, tmp_path, caplog):
    """The same weights in float32 have no floor, because engines do not compute them in bfloat16."""
    floor = octavo.quantize(original(), tmp_path / "free", Recipe(smooth=False, max_kl=5), verify=False)["budget"][
        "floor"
    ]
    record, exact = (
        octavo.quantize(original(), tmp_path / dtype, Recipe(smooth=False, max_kl=floor / 2, dtype=dtype))
        for dtype in ("bfloat16", "float32")
    )
    assert floor <= record["budget"]["raised_limit"] == record["verification"]["limit"] < 1.1 * floor
    assert "below the bfloat16 floor" in caplog.text and "below the bfloat16 floor" in record["card"]
    assert exact["budget"]["floor"] is exact["budget"]["raised_limit"] is None
    in_float = [list(one["layers"].values()).count("float") for one in (record, exact)]
    assert in_float[0] < in_float[1]


def with_noise(monkeypatch, noise):
    """Adds `noise(walker, number of tokens)` to each token's KL."""
    real = divergence.compare

    def compare(walkers, features, *rest):
        found = real(walkers, features, *rest)
        for walker, figures in zip(walkers[1:], found[1:], strict=True):
            figures["kl"] = figures["kl"] + noise(walker, len(figures["kl"]))
        return found

    monkeypatch.setattr(divergence, "compare", compare)


def test_a_template_on_which_bfloat16_is_far_off_moves_nothing(original, quantized, out, monkeypatch):
    limit, text = 2 * kl_of(quantized()), tokens.scoring(tiny.tokenizer(), 128, documents.BUDGET)
    template = ~torch.tensor([keep for number in range(len(text.tokens)) for keep in text.predicts_content(number)])
    with monkeypatch.context() as patch:
        with_noise(patch, lambda walker, count: template * 0.5)
        record = octavo.quantize(original(), out, Recipe(samples=6, max_kl=limit), verify=False)
    budget = record["budget"]
    assert budget["content_only"] and not budget["moved"] and budget["kl_after"] > limit > budget["floor"]
    assert "applies to the other tokens" in record["card"]
    assert verify._limits(Budget(**budget)).items() >= {"kl": verify.MAX_KL, "content_kl": limit}.items()


def test_no_layer_stays_in_float_for_one_unlucky_token(original, quantized, out, monkeypatch):
    def spike(walker, count):
        """A router that flips on one token, as long as every layer is quantized."""
        noise = torch.zeros(count)
        noise[3] = 0.5 * (len(walker.model.substitutes) == 21)
        return noise + torch.randn(count, generator=torch.Generator().manual_seed(len(walker.model.substitutes))) * 1e-4

    limit = 2 * kl_of(quantized(scheme="w8a16"))
    with_noise(monkeypatch, spike)
    record = octavo.quantize(original(), out, Recipe(scheme="w8a16", max_kl=limit), verify=False)
    assert not record["budget"]["moved"] and record["budget"]["raised_limit"] > limit
    assert "would not lower the KL measurably" in record["card"]
