"""What a config alone says about a checkpoint's quantization."""

import pytest

from octavo.checkpoint import declared_schemes
from octavo.checkpoint.source import Source
from octavo.registry import FORMATS, FormatEntry
from octavo.scheme import FP8, W8A8


@pytest.mark.parametrize(("defaults", "scheme"), [({}, W8A8), ({"scheme": "fp8"}, FP8)])
def test_a_newly_registered_format_has_its_default_scheme(tmp_path, monkeypatch, defaults, scheme):
    monkeypatch.setitem(FORMATS, "new", FormatEntry("new:FORMAT", defaults, quant_methods=("new",)))
    source = Source(tmp_path, "model", None, {"quantization_config": {"quant_method": "new"}}, ())
    assert declared_schemes.usual_scheme(source) == scheme
