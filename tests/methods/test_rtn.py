import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from octavo.errors import InternalError
from octavo.kernels import dispatch
from octavo.methods import rtn
from octavo.scheme import Scheme


@pytest.mark.parametrize("kernel", dispatch.available())
@given(
    scheme=st.sampled_from([Scheme.named("w8a8"), Scheme.named("w8a16", 8), Scheme.named("fp8")]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    exponent=st.integers(-44, 3),
    stored=st.booleans(),
)
def test_rounding_is_within_half_a_step_and_scales_are_sound(kernel, scheme, dtype, exponent, stored):
    torch.manual_seed(exponent)
    weight = torch.randn(5, 32) * 10.0**exponent
    weight[0] = 0
    weight = weight.to(dtype) if stored else weight
    result = rtn.quantize(weight, scheme, dtype, kernel)
    weight = weight.float()
    assert result.scales.dtype == dtype
    assert (result.scales > 0).all() and result.scales.isfinite().all()
    step = result.scales.float().repeat_interleave(32 // result.scales.shape[1], 1)
    allowed = torch.maximum(weight.abs() / 16, step / 1024) if scheme.name == "fp8" else step / 2
    assert ((result.dequantize() - weight).abs() <= allowed * 1.001).all()
    scaled = weight / step
    expected = scaled.to(torch.float8_e4m3fn) if scheme.name == "fp8" else scaled.round().clamp(-128, 127)
    assert torch.equal(result.codes.float(), expected.float())
    if exponent >= -3 and scheme.name != "fp8":
        assert result.codes[1:].int().abs().amax(1).min() >= 120


@pytest.mark.parametrize(
    "properties", [{"prescaled": True}, {"asymmetric_weights": True}, {"act_order": True}], ids=str
)
def test_a_kind_of_scale_that_it_cannot_make_is_refused(properties):
    with pytest.raises(InternalError, match="cannot round to"):
        rtn.quantize(torch.ones(8, 8), Scheme.named("w8a16", 8, **properties), torch.float32)
