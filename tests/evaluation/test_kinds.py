"""Embedders and rerankers: detected, verified by their own measures, and usable once loaded."""

import itertools
import json
import re
from pathlib import Path

import pytest
import snippets
import tiny
import torch
from retrievers import EMBEDDER, RERANKER, SETTINGS, WEIGHT_ONLY, classifier, qwen_embedder
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

import octavo
from octavo import OctavoError, Recipe
from octavo.checkpoint import kinds
from octavo.checkpoint.source import locate
from octavo.data import ranking
from octavo.data.encoding import QWEN_QUERY, Encoder

TOKENIZER = tiny.tokenizer()


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_lasttoken": True}, lambda hidden: hidden[-1]),
        ({"pooling_mode_mean_tokens": True}, lambda hidden: hidden.mean(0)),
        ({"pooling_mode": "cls"}, lambda hidden: hidden[0]),
        ({"pooling_mode_max_tokens": True}, lambda hidden: hidden.amax(0)),
    ],
)
def test_an_embedder_is_verified_by_cosine(tmp_path, out, settings, pool):
    source = qwen_embedder(tmp_path / "source")
    tiny.add_pooling(source, **settings)
    steps = json.loads((source / "modules.json").read_text())
    (source / "modules.json").write_text(json.dumps([*steps, {"path": "2_Dense", "type": "models.Dense"}]))
    (source / "2_Dense").mkdir()
    (source / "2_Dense/model.safetensors").write_bytes(b"kept")
    record = octavo.quantize(source, out, Recipe(scheme="w8a16", ignore="layers.1.mlp"))
    assert record["recipe"]["kind"] == "embedder" and record["verification"]["kl"] is None
    for name in "modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors":
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert "layers.0.mlp.up_proj.weight_packed" in tiny.tensors(out)

    encoder = Encoder(TOKENIZER, 512, "apart", {"query": QWEN_QUERY})
    samples = [torch.tensor([ids]) for ids in ranking.sentences(encoder).tokens]
    models = tiny.pretrained(source, AutoModel), tiny.pretrained(out, AutoModel), octavo.load(out)
    before, after, ours = (torch.stack([pool(tiny.logits(model, ids)) for ids in samples]) for model in models)
    expected = 1 - float(torch.cosine_similarity(before, after).mean())
    assert 1 - record["verification"]["cosine"] == pytest.approx(expected, rel=0.02)
    assert tiny.error(ours, after) < 1e-3
    assert tiny.logits(tiny.pretrained(out, AutoModelForCausalLM)).isfinite().all()


def agreement(expected, actual):
    rows = zip(expected.view(6, 5), actual.view(6, 5), strict=True)
    same = [(a[i] > a[j]) == (b[i] > b[j]) for a, b in rows for i, j in itertools.combinations(range(5), 2)]
    return sum(map(int, same)) / len(same)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "qwen3", "yes-no"])
def test_a_reranker_is_verified_by_rank_agreement(tmp_path, out, model_type):
    prompted = model_type == "yes-no"
    if prompted:
        source = tiny.save(tmp_path / "Qwen3-Reranker-tiny", "qwen3", max_position_embeddings=1024)
    else:
        source = classifier(tmp_path / "source", model_type, pad_token_id=2)
    record = octavo.quantize(source, out, WEIGHT_ONLY)
    assert record["recipe"]["kind"] == "reranker" and record["verification"]["kl"] is None

    yes, no = TOKENIZER.convert_tokens_to_ids(["y", "n"])
    scores, pairs = [], ranking.pairs(Encoder(TOKENIZER, 512, "verdict" if prompted else "segments")).tokens
    for model in tiny.pretrained(source), tiny.pretrained(out), octavo.load(out):
        outputs = [tiny.logits(model, torch.tensor([ids])) for ids in pairs]
        scores.append(torch.stack([logits[-1, yes] - logits[-1, no] if prompted else logits[0] for logits in outputs]))
    assert record["verification"]["rank_agreement"] == pytest.approx(agreement(*scores[:2]), abs=0.02)
    torch.testing.assert_close(scores[2], scores[1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("model", "message"), [(EMBEDDER, "mean cosine is"), (RERANKER, "rank agreement is")])
def test_a_broken_result_fails(cli, out, monkeypatch, model, message):
    tiny.spoil_scales(monkeypatch, "layer.2.output.dense", -30)
    result = cli("quantize", model, "-o", out, "--no-smooth")
    assert result.exit_code == 1 and not out.exists()
    assert message in result.stderr and "encoder.layer.2," in result.stderr


def test_where_the_kind_is_ambiguous_a_flag_decides(cli, tmp_path, out):
    for source in qwen_embedder(tmp_path / "a"), tiny.save(tmp_path / "b", "xlm-roberta", auto=AutoModelForMaskedLM):
        with pytest.raises(OctavoError, match="--kind embedder"):
            octavo.quantize(source, out, WEIGHT_ONLY, overwrite=True)
        result = cli("quantize", source, "-o", out, "--kind", "embedder", "--samples", 2, "--overwrite")
        assert result.exit_code == 0 and "Cosine" in result.stdout
        assert tiny.logits(octavo.load(out)).shape == (40, 64)
    assert "its kind is embedder" in cli("run", out, "Hello").stderr


def test_the_card_can_name_the_kind(source, out):
    (source / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
    assert octavo.quantize(source, out, WEIGHT_ONLY, verify=False)["recipe"]["kind"] == "reranker"


@pytest.mark.parametrize("model_type", SETTINGS)
def test_sentence_transformers_opens_each_encoder(tmp_path, out, model_type):
    source = classifier(tmp_path / "source", model_type, auto=AutoModel, max_position_embeddings=66)
    tiny.add_pooling(source, word_embedding_dimension=64, pooling_mode_mean_tokens=True)
    record = octavo.quantize(source, out, Recipe(samples=2, ignore="re:.*\\.1\\."))
    assert record["kind"] == "embedder" and "sentence-transformers" in record["loaders"]
    before, after = (snippets.output("SentenceTransformer(source)", folder) for folder in (source, out))
    assert 0 < tiny.error(after, before) < 0.05


@pytest.mark.full
def test_the_documented_examples_on_real_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert octavo.quantize(EMBEDDER, "minilm-8bit")["verification"]["worst_cosine"] > 0.99
    assert octavo.quantize(RERANKER, "reranker-8bit")["verification"]["rank_agreement"] > 0.95
    page = (Path(__file__).parents[2] / "docs/how-to/embedders-and-rerankers.md").read_text()
    examples = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "-8bit" in code]
    assert len(examples) == 2
    for code in examples:
        names = {}
        exec(code, names)
        assert names["scores"][0] > names["scores"][1] + 0.3


@pytest.mark.parametrize(
    ("own", "limit", "expected"), [({"max_seq_length": 256}, 512, 256), ({"x": 1}, 128, 128), ({"x": 1}, 10**30, None)]
)
def test_the_length_at_which_sentence_transformers_truncates(tmp_path, own, limit, expected):
    source = tiny.save(tmp_path, "bert", auto=AutoModel)
    (source / "sentence_bert_config.json").write_text(json.dumps(own))
    (source / "tokenizer_config.json").write_text(json.dumps({"model_max_length": limit}))
    assert kinds.max_seq_length(locate(source)) == expected
