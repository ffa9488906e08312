import pytest
import tiny
import torch

import octavo
from octavo.methods import scale_fit
from octavo.methods.scale_fit import Noise


def move_into_gains(source, factor):
    """The float model stays the same."""

    def move(tensors):
        for name, value in tensors.items():
            if "layernorm" in name:
                value[:2] *= factor
            elif name.endswith(tuple(f"{leaf}_proj.weight" for leaf in ("q", "k", "v", "gate", "up"))):
                value[:, :2] /= factor

    tiny.edit_tensors(source, move)


def error(source, out, **choices):
    octavo.quantize(source, out, octavo.Recipe(samples=4, **choices), verify=False)
    return tiny.error(tiny.logits(octavo.load(out)), tiny.logits(tiny.pretrained(source)))


def test_smoothing_tames_outlier_channels(source, tmp_path):
    move_into_gains(source, 64)
    assert error(source, tmp_path / "smoothed") < error(source, tmp_path / "plain", smooth=False) / 4


@pytest.mark.parametrize(
    ("factor", "choices"),
    [
        (3000, {}),
        (1 / 3000, {}),
        (3000, {"method": "gptq"}),
        (50_000, {"scheme": "w8a16", "smooth": True}),
    ],
    ids=str,
)
def test_it_does_not_matter_how_a_gain_and_the_weights_split_a_scale(source, tmp_path, factor, choices):
    before = error(source, tmp_path / "before", **choices)
    move_into_gains(source, factor)
    assert error(source, tmp_path / "after", **choices) == pytest.approx(before, rel=0.15)


def uneven_layer():
    torch.manual_seed(0)
    x = torch.randn(500, 96) * torch.randn(96).exp() * torch.randn(500, 96).mul(torch.rand(96)).exp()
    weight = torch.randn(80, 96) * torch.randn(96).div(2).exp() * torch.randn(80, 96).mul(torch.rand(96)).exp()
    return x / x.norm(dim=1, keepdim=True), weight


def fitted(x, weight, noise):
    activations = torch.stack([x.square().mean(0), x.pow(4).mean(0)])
    weights = scale_fit.weight_moments([weight], activations[1])
    return scale_fit.fit(activations, weights, noise), activations, weights


@pytest.mark.parametrize("noise", [Noise(1, 2), Noise(0, 1)])
def test_an_optimiser_finds_no_better_scales(monkeypatch, noise):
    monkeypatch.setattr(scale_fit, "MAX_QUIETNESS", 1e6)
    scales, (x2, x4), (w2, w4) = fitted(*uneven_layer(), noise)

    def loss(s):
        from_x, from_w = (x4 / s**4).sum().sqrt() * (w2 * s**2).sum(), (w4 * s**4).sum().sqrt() * (x2 / s**2).sum()
        return (noise.activations * from_x + noise.weights * from_w).log()

    logs = torch.zeros(96, requires_grad=True)
    optimiser = torch.optim.LBFGS([logs], max_iter=200, line_search_fn="strong_wolfe")
    optimiser.step(lambda: (optimiser.zero_grad(), (value := loss(logs.exp())).backward(), value)[-1])
    assert loss(scales) == pytest.approx(loss(logs.detach().exp()).item(), abs=0.002)


@pytest.mark.parametrize("dead", [slice(0, 3), slice(0, 60), slice(None)], ids=str)
@pytest.mark.parametrize("side", [0, 1])
def test_channels_of_zeros_get_usable_scales(side, dead):
    layer = uneven_layer()
    layer[side][:, dead] = 0
    scales = fitted(*layer, Noise(1, 2))[0]
    assert (scales > 0).all() and scales.isfinite().all()
    # A channel that calibration never reached must not become a huge activation when other text reaches it.
    assert side == 1 or scales.max() / scales.min() < 1000


def test_a_wrong_fold_is_caught_at_run_time(source, out, monkeypatch):
    tiny.forget_reader(monkeypatch, "mlp.up_proj")
    with pytest.raises(octavo.OctavoError, match=r"Smoothing changed .* model\.layers\.0.*--no-smooth"):
        octavo.quantize(source, out, verify=False)
    assert not out.exists()
