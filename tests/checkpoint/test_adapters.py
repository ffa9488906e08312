"""PEFT adapters and trainers' checkpoints as sources. PEFT's `merge_and_unload` is the judge."""

import json
import shutil

import adapters
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import octavo
from octavo import OctavoError, Recipe
from octavo.checkpoint.composite import locate_original
from octavo.formats.opening import open_model

PLAIN = Recipe(scheme="w8a16")
LINEAR = {"target_modules": "all-linear"}
TABLES = ["embed_tokens", "lm_head"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}


def parameters(folder):
    model = open_model(locate_original(folder))
    return {name: model.stored(name).read() for name in model.stored_as}


def assert_merges_as_peft(adapter, merged):
    actual, expected = parameters(adapter), parameters(merged)
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def edit_settings(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def lora(original, tmp_path_factory):
    return adapters.save(original(), tmp_path_factory.mktemp("lora"), **LINEAR)


@pytest.fixture
def adapter(lora, tmp_path):
    return shutil.copytree(lora[0], tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "changes", "settings"),
    [
        ("llama", {}, LINEAR | {"use_rslora": True}),
        ("llama", {}, LINEAR | {"use_dora": True}),
        ("llama", {"dtype": torch.float16}, LINEAR | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        ("llama", UNTIED, {"target_modules": TABLES}),
        ("llama", UNTIED, {"target_modules": TABLES, "use_dora": True}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"target_modules": TABLES}),
        ("llama", TIED, {"target_modules": TABLES, "ensure_weight_tying": True}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", TIED, {"modules_to_save": TABLES}),
        ("llama", TIED, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
        ("llama", TIED, {"trainable_token_indices": [7, 3]}),
        ("llama", UNTIED, {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [5]}}),
        ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "lora_bias": True, "bias": "all"}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
        ("gpt_neox", {}, {"target_modules": ["query_key_value"]}),
        ("gemma3", {}, {"target_modules": ["q_proj", "down_proj"]}),
        ("bert", {}, LINEAR),
        ("qwen3_moe", {}, EXPERTS),
        ("qwen3_moe", {}, LINEAR),
        ("granitemoe", {}, EXPERTS),
        ("gpt_oss", {}, EXPERTS),
    ],
)
def test_every_tensor_is_the_one_that_peft_merges(tmp_path, model_type, changes, settings):
    base = tiny.save(tmp_path / "base", model_type, **changes)
    assert_merges_as_peft(*adapters.save(base, tmp_path, **settings))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tying", [TIED, UNTIED])
@pytest.mark.parametrize("how", ["saved", "lora", "tokens", "untrained"])
def test_added_tokens(tmp_path, out, tying, how):
    base, tokenizer = tiny.save(tmp_path / "base", **tying), tiny.tokenizer()
    model = tiny.pretrained(base, dtype="auto")
    size = model.config.vocab_size
    model.resize_token_embeddings(size + 2, mean_resizing=False)
    settings = {
        "saved": {"modules_to_save": TABLES},
        "lora": {"target_modules": TABLES},
        "tokens": {"trainable_token_indices": [size, size + 1]},
        "untrained": {},
    }
    adapter, merged = adapters.save(base, tmp_path, model, **settings[how])
    tokenizer.add_tokens(["<tool>", "</tool>"])
    tokenizer.save_pretrained(adapter)
    assert_merges_as_peft(adapter, merged)
    octavo.quantize(adapter, out, PLAIN, verify=False)
    assert tiny.error(tiny.logits(tiny.pretrained(out)), tiny.logits(tiny.pretrained(merged))) < 0.05
    assert len(transformers.AutoTokenizer.from_pretrained(out).encode("<tool>")) == 1


@pytest.mark.filterwarnings("ignore")
def test_added_tokens_whose_rows_peft_did_not_save(tmp_path, out):
    model = tiny.pretrained(tiny.save(tmp_path / "base", **UNTIED))
    model.resize_token_embeddings(model.config.vocab_size + 2)
    adapter, _ = adapters.save(tmp_path / "base", tmp_path, model, target_modules=["embed_tokens"])
    with pytest.raises(OctavoError, match="does not hold their rows of lm_head"):
        octavo.quantize(adapter, out)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_a_classification_head_on_a_model_that_had_none(original, tmp_path, out, model_type):
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(original(model_type), num_labels=3, id2label=dict(enumerate("abc")))
    adapter, merged = adapters.save(original(model_type), tmp_path, model, task_type="SEQ_CLS")
    assert_merges_as_peft(adapter, merged)
    shutil.copy(merged / "config.json", adapter)
    assert octavo.quantize(adapter, out, PLAIN, verify=False)["kind"] == "classifier"
    assert tiny.pretrained(out).config.id2label == dict(enumerate("abc"))


def test_a_classifier_takes_neither_its_bases_pooling_nor_its_task(original, tmp_path, out):
    base = shutil.copytree(original("bert"), tmp_path / "base")
    tiny.add_pooling(base, word_embedding_dimension=64, pooling_mode_mean_tokens=True)
    tiny.write(base, {"README.md": "---\nlicense: mit\npipeline_tag: sentence-similarity\n---\n", "LICENSE": "Base's"})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    adapter = tiny.write(adapters.save(base, tmp_path, model, task_type="SEQ_CLS")[0], {"LICENSE": "Adapter's"})
    record = octavo.quantize(adapter, out, PLAIN, verify=False)
    assert record["kind"] == "classifier" and "modules.json" not in record["files"]
    assert "license: mit\npipeline_tag: text-classification\n" in record["card"]
    assert [(out / name).read_text() for name in ("LICENSE", "BASE-LICENSE")] == ["Adapter's", "Base's"]


def test_a_quantized_source_takes_another_tokenizer(original, quantized, tmp_path, out):
    source = shutil.copytree(quantized(scheme="fp8"), tmp_path / "fp8", ignore=shutil.ignore_patterns("tok*"))
    octavo.quantize(source, out, PLAIN, tokenizer=original())
    assert octavo.evaluate(out, samples=1)["ok"] and octavo.check(out)["ok"]


@pytest.mark.parametrize(
    "recipe", [Recipe(samples=4), Recipe(samples=4, method="gptq", rotate="r1r2", dtype="float16")]
)
def test_it_quantizes_to_the_same_bytes_as_its_merged_copy(lora, tmp_path, recipe):
    ours, theirs = (octavo.quantize(model, tmp_path / model.name, recipe) for model in lora)
    assert tiny.weights(tmp_path / "adapter") == tiny.weights(tmp_path / "merged")
    assert ours["verification"]["kl"] == theirs["verification"]["kl"]
    assert not [name for name in ours["files"] if "adapter" in name]


@pytest.mark.usefixtures("timing_in_process")
def test_the_other_commands_find_both_sources(cli, adapter, lora, original, out):
    edit_settings(adapter, base_model_name_or_path="/moved/away")
    result = cli("quantize", adapter, "-o", out, "--scheme", "w8a16")
    assert result.exit_code == 2 and "/moved/away" in result.stderr and "--base" in result.stderr
    assert cli("quantize", adapter, "-o", out, "--base", original(), "--dry-run").exit_code == 0
    assert cli("quantize", adapter, "-o", out, "--base", original(), "--scheme", "w8a16").exit_code == 0
    card = (out / "README.md").read_text()
    assert f"PEFT adapter adapter, merged into its base model, {original().name}" in card
    assert f"--base {original().name}" in card
    by_record, by_copy = (octavo.evaluate(out, base, samples=2)["results"][0]["kl"] for base in (None, lora[1]))
    assert by_record == by_copy
    assert octavo.bench(out, input_len=4, output_len=2, num_prompts=1, repeats=1)["ok"]


def test_an_adapter_that_was_trained_further_is_noticed(cli, adapter, out):
    octavo.quantize(adapter, out, PLAIN, verify=False)
    path = adapter / "adapter_model.safetensors"
    save_file({name: 2 * value for name, value in load_file(path).items()}, path)
    assert "has changed since" in cli("eval", out, "--samples", 1).stderr


def test_an_adapter_beside_its_base(source, lora, tmp_path, out):
    for path in lora[0].glob("adapter_*"):
        shutil.copy(path, source)
    edit_settings(source, base_model_name_or_path="/moved/away")
    assert octavo.quantize(source, out, PLAIN, verify=False)["notes"] == []
    octavo.quantize(lora[1], tmp_path / "expected", PLAIN, verify=False)
    assert tiny.weights(out) == tiny.weights(tmp_path / "expected")


def test_an_adapter_on_each_expert_as_transformers_4_had_them(original, adapter):
    base, layer = original("qwen3_moe"), "model.layers.1.mlp.experts.2.up_proj"
    weight = tiny.tensors(base)[f"{layer}.weight"]
    a, b = torch.randn(4, weight.shape[1]), torch.randn(len(weight), 4)
    factors = {f"base_model.model.{layer}.lora_{name}.weight": value for name, value in (("A", a), ("B", b))}
    (adapter / "adapter_model.safetensors").unlink()
    torch.save(factors, adapter / "adapter_model.bin")
    edit_settings(adapter, base_model_name_or_path=str(base))
    assert torch.equal(parameters(adapter)[f"{layer}.weight"], (weight + b @ a * 3).to(weight.dtype))


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"peft_type": "IA3"}, "IA3 adapter.*merge_and_unload"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}, "PROMPT_TUNING adapter.*changes no weight"),
        ({"init_lora_weights": "pissa"}, "initialized with pissa"),
        ({"alora_invocation_tokens": [1]}, "Activated LoRA"),
        ({"layer_replication": [[0, 1]]}, "layer replication"),
        ({"lora_alpha": "much"}, "lora_alpha in .* is not valid"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern in .* is not valid"),
        ({"use_dora": True}, "only a part of the update"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(adapter, out, changes, saying):
    edit_settings(adapter, **changes)
    with pytest.raises(OctavoError, match=saying):
        octavo.quantize(adapter, out)
    assert not out.exists()


def test_the_wrong_base_is_refused(adapter, original, quantized, tmp_path, out):
    for base, saying in [
        (tiny.save(tmp_path / "wide", intermediate_size=160), "does not fit its base model: model.layers.0.mlp"),
        (tiny.save(tmp_path / "short", num_hidden_layers=1), "has no layer model.layers.1"),
        (quantized(), "which is quantized. Give --base its 16-bit original"),
    ]:
        with pytest.raises(OctavoError, match=saying):
            octavo.quantize(adapter, out, base=base)
    with pytest.raises(OctavoError, match="is no adapter"):
        octavo.quantize(original(), out, base=original())
    with pytest.raises(OctavoError, match="in the source model's folder"):
        octavo.quantize(adapter, original() / "out")


@pytest.mark.parametrize("with_adapter", [False, True])
def test_a_trainers_run(cli, original, tmp_path, out, with_adapter):
    model, run = tiny.pretrained(original()), tmp_path / "run"
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if with_adapter else model
    arguments = transformers.TrainingArguments(run, max_steps=10, save_steps=5, use_cpu=True, report_to=[])
    records = [dict.fromkeys(("input_ids", "labels"), tiny.token_ids(8)[0])] * 4
    transformers.Trainer(model, arguments, train_dataset=records).train()

    refusal = cli("quantize", run, "-o", out).stderr
    assert f"checkpoint-10, checkpoint-5. Give one, such as {run}/checkpoint-10, which is the latest" in refusal
    command = "quantize", run / "checkpoint-10", "-o", out, "--scheme", "w8a16"
    if not with_adapter:
        assert "--tokenizer takes a folder" in cli(*command).stderr
    result = cli(*command, *([] if with_adapter else ["--tokenizer", original()]))
    assert result.exit_code == 0 and "optimizer.pt" in result.stdout
    assert not [path for path in out.iterdir() if path.suffix in (".pt", ".pth", ".bin") or "trainer" in path.name]
    assert octavo.check(out)["ok"] and octavo.evaluate(out, samples=1)["results"][0]["kl"] < 1e-3
