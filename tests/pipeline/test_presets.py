import json
import shlex

import pytest
import tiny
from interruption import shards

import octavo
from octavo import OctavoError, Recipe
from octavo.checkpoint.source import locate
from octavo.formats.opening import download
from octavo.pipeline import presets
from octavo.pipeline.prepare import prepare
from octavo.util.devices import CPU

OWN_TEXT = "built-in", "self"


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)


def planned(source, **choices):
    return prepare(locate(source), Recipe(**choices), False, download, CPU)


def assert_chooses(job, **expected):
    assert {key: getattr(job.recipe, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({}, {"method": "rtn", "scales": "minmax", "samples": 128, "rotate": "none"}),
        ({"preset": "fast"}, {"method": "rtn", "smooth": True, "samples": presets.FAST_SAMPLES}),
        ({"scheme": "fp8"}, {"scales": "mse"}),
        ({"scheme": "fp8", "preset": "FAST"}, {"scales": "minmax"}),
        ({"scheme": "fp8", "scales": "minmax"}, {"scales": "minmax"}),
        ({"preset": "best"}, {"method": "gptq", "calib": OWN_TEXT, "rotate": "r1r2", "asymmetric": None}),
        ({"preset": "best", "gpu": "A100"}, {"asymmetric": True, "learn_rotation": True}),
        ({"preset": "best", "rotate": "r1"}, {"rotate": "r1", "learn_rotation": True}),
        ({"preset": "best", "learn_rotation": False}, {"rotate": "r1r2", "learn_rotation": False}),
        ({"preset": "best", "gpu": "A100", "asymmetric": False}, {"asymmetric": False}),
        ({"preset": "best", "gpu": "A100", "static": True}, {"asymmetric": None}),
        ({"preset": "best", "gpu": "H100"}, {"scheme": "fp8", "asymmetric": None, "rotate": "none"}),
        ({"preset": "best", "method": "rtn", "rotate": "none"}, {"method": "rtn", "calib": (), "rotate": "none"}),
        ({"preset": "best", "calib": "built-in"}, {"method": "gptq", "calib": ("built-in",)}),
        ({"preset": "best", "scheme": "w8a16"}, {"group_size": 32, "smooth": True, "learn_rotation": False}),
        ({"preset": "best", "scheme": "w8a16", "group_size": -1}, {"group_size": None}),
    ],
    ids=str,
)
def test_a_preset_chooses_only_what_is_left_open(untied, choices, expected):
    assert_chooses(planned(untied, **choices), **expected)


def test_best_suits_the_model(original):
    tied = planned(original(), preset="best")
    assert tied.recipe.rotate == "none" and any("add --rotate r1r2" in note for note in tied.notes)
    assert not any("fewer samples" in note for note in tied.notes)
    assert planned(original(), preset="best", include=["head", "embeddings"]).recipe.rotate == "r1r2"
    # What the user did not ask for is not reported as skipped.
    for model_type, calib in ("gpt2", OWN_TEXT), ("bert", ()):
        job = planned(original(model_type), preset="best")
        assert_chooses(job, method="gptq", calib=calib, rotate="none")
        assert not any(skip.transform.startswith("R") for skip in job.skipped)


def test_best_does_without_its_own_text_where_it_must(original, tmp_path, monkeypatch):
    job = planned(original(), preset="best", max_memory="100MiB")
    assert job.recipe.calib == () and any("over --max-memory" in note and "best" in note for note in job.notes)
    monkeypatch.chdir(tiny.write(tmp_path, {"self": "Not to be calibrated on."}))
    assert planned(original(), preset="best").recipe.calib == ()


def test_a_source_that_keeps_its_codes_says_that_best_was_not_used(quantized):
    job = planned(quantized(), preset="best", kv_cache="fp8")
    assert job.recipe.method == "rtn" and "--preset best" in [skip.transform for skip in job.skipped]


def test_an_unknown_preset_is_refused():
    with pytest.raises(OctavoError, match=r"--preset is 'bets'.*'best'"):
        Recipe(preset="bets")


@pytest.mark.parametrize("flags", ["--preset best --scheme w8a16 --group-size -1", "--preset fast --scheme fp8"])
def test_the_record_and_the_card_make_it_again(cli, original, tmp_path, out, flags):
    made = cli("quantize", original(), "-o", out, "--samples", 4, "--seq-len", 48, "--no-verify", *flags.split())
    assert made.exit_code == 0 and json.loads((out / "octavo.json").read_text())["recipe"]["preset"] in flags
    octavo.quantize(original(), tmp_path / "again", out / "octavo.json", verify=False)
    command = next(line for line in (out / "README.md").read_text().splitlines() if line.startswith("octavo quantize"))
    cli("quantize", original(), "-o", tmp_path / "card", *shlex.split(command)[5:])
    assert shards(tmp_path / "again") == shards(tmp_path / "card") == shards(out) != {}


def test_check_compares_the_preset(cli, quantized, tmp_path):
    def faults(checkpoint, text):
        (tmp_path / "r.yaml").write_text(f"samples: 6\nseq_len: 48\n{text}")
        report = json.loads(cli("check", checkpoint, "--recipe", tmp_path / "r.yaml", "--json").stdout)
        return " ".join(one["message"] for one in report["findings"] if one["id"] == "provenance")

    best, default = quantized(preset="best", seq_len=48), quantized(seq_len=48)
    assert not faults(best, "preset: best") and not faults(best, "method: gptq\ncalib: [built-in, self]")
    assert "preset: best" in faults(default, "preset: best") and "method: rtn" in faults(best, "")
    assert "rotate: r2" in faults(best, "preset: best\nrotate: r2")
