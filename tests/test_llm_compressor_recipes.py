"""The recipe.yaml that llm-compressor saves, as `--recipe`."""

import subprocess
from pathlib import Path

import pytest
import tiny
import yaml

import octavo
from octavo import OctavoError, Recipe, recipe_file
from octavo.recipe import scheme_of

PEER = Path(__file__).parent.parent / ".venv-makers/bin/python"
INT8 = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
TOKENS = INT8 | {"strategy": "token", "dynamic": True}


def write(folder, **modifiers):
    (folder / "recipe.yaml").write_text(yaml.dump({"default_stage": {"default_modifiers": modifiers}}, sort_keys=False))
    return folder / "recipe.yaml"


def groups(*schemes):
    return {"config_groups": {f"group_{n}": {"targets": ["Linear"], **scheme} for n, scheme in enumerate(schemes)}}


def meaning(path):
    return recipe_file.recipe_of(recipe_file.read(path))


def test_it_gives_the_same_bytes_as_the_flags(cli, original, tmp_path, out):
    ignored = ["lm_head", "re:.*layers.0.*"]  # Used twice, it is saved with an alias.
    recipe = write(
        tmp_path,
        SmoothQuantModifier={"smoothing_strength": 0.8, "mappings": [(["re:.*q_proj"], "re:.*input_layernorm")]},
        GPTQModifier={"targets": ["Linear"], "ignore": ignored, "scheme": "W8A8", "sequential_targets": ignored},
    )
    assert "*id001" in recipe.read_text() and "!!python/tuple" in recipe.read_text()
    result = cli("quantize", original(), "-o", out, "--recipe", recipe, "--samples", 2, "--no-verify")
    assert "its own choice of smoothing_strength" in result.stderr
    octavo.quantize(original(), tmp_path / "flags", Recipe(method="gptq", ignore=ignored[1], samples=2), verify=False)
    assert tiny.weights(out) == tiny.weights(tmp_path / "flags")


@pytest.mark.parametrize(
    ("arguments", "choices"),
    [
        ({"scheme": "FP8_DYNAMIC"}, {"scheme": "fp8"}),
        ({"scheme": {"fp8_block": ["Linear"]}}, {"scheme": "fp8-block"}),
        ({"scheme": "FP8", "kv_cache_scheme": {"type": "float"}}, {"scheme": "fp8", "static": True, "kv_cache": "fp8"}),
        (groups({"weights": INT8 | {"observer": "mse"}}), {"scheme": "w8a16", "scales": "mse"}),
        (groups({"weights": INT8, "input_activations": TOKENS | {"symmetric": False}}), {"asymmetric": True}),
    ],
)
def test_what_is_translated(tmp_path, arguments, choices):
    assert meaning(write(tmp_path, QuantizationModifier=arguments)) == Recipe(
        **{"smooth": False, "scales": "minmax"} | choices
    )


@pytest.mark.parametrize(
    ("modifiers", "saying"),
    [
        ({"GPTQModifier": {"scheme": "W4A16"}, "AWQModifier": {}}, "the scheme W4A16, AWQModifier"),
        ({"GPTQModifier": groups({"weights": INT8 | {"num_bits": 4}})}, "int4 weights by channel"),
        ({"GPTQModifier": groups({"weights": INT8}, {"weights": INT8})}, "several schemes"),
        ({"GPTQModifier": {"scheme": "W8A8", "targets": "re:.*mlp.*"}}, r"the targets re:\.\*mlp"),
        ({"GPTQModifier": {"scheme": "W8A8", "novelty": 1}}, "novelty of GPTQModifier"),
        ({"SpinQuantModifier": {"rotations": ["R1", "R4"]}}, "online rotation R4"),
        ({"SmoothQuantModifier": {}}, "quantizes no weights"),
        ({"GPTQModifier": ["W8A8"]}, "not laid out as llm-compressor saves"),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, modifiers, saying):
    with pytest.raises(OctavoError, match=saying):
        meaning(write(tmp_path, **modifiers))


def test_a_python_tag_runs_nothing(tmp_path):
    call = f"!!python/object/apply:os.mkdir ['{tmp_path / 'made'}']"
    (tmp_path / "recipe.yaml").write_text(
        f"a_stage:\n a_modifiers:\n  GPTQModifier:\n   scheme: W8A8\n   actorder: {call}"
    )
    assert meaning(tmp_path / "recipe.yaml").method == "gptq" and not (tmp_path / "made").exists()


SAVE_RECIPES = """
import sys
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.transform import SmoothQuantModifier, SpinQuantModifier
from llmcompressor.recipe import Recipe

recipes = {"all": [SpinQuantModifier(), SmoothQuantModifier(), GPTQModifier(scheme="W8A8", ignore=["lm_head"])]}
recipes["tuned"] = [AutoRoundModifier(scheme="W8A8", iters=7)]
for name in sys.argv[2:]:
    recipes[name] = [QuantizationModifier(scheme=name)]
    recipes[name + "-spelt"] = [QuantizationModifier(config_groups={"a": preset_name_to_scheme(name, ["Linear"])})]
for name, modifiers in recipes.items():
    Recipe.create_instance(modifiers).yaml(file_path=f"{sys.argv[1]}/{name}.yaml")
"""


@pytest.mark.full
def test_the_recipes_that_llm_compressor_itself_saves(tmp_path):
    presets = "W8A8", "W8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8"
    subprocess.run([PEER, "-c", SAVE_RECIPES, tmp_path, *presets], check=True)
    for name in presets:
        by_name, spelt = (scheme_of(meaning(tmp_path / f"{name}{suffix}.yaml")) for suffix in ("", "-spelt"))
        assert by_name == spelt
    assert meaning(tmp_path / "all.yaml") == Recipe(method="gptq", smooth=True, rotate="r1r2")
    assert meaning(tmp_path / "tuned.yaml") == Recipe(method="autoround", steps=7, smooth=False)
