"""The fused forwards, compared with transformers' own on the same quantized layers."""

import copy
import gc
import pickle
import weakref

import pytest
import tiny
import torch
from transformers import AutoModel, DynamicCache

import octavo
from octavo.checkpoint.source import locate
from octavo.families.family import Family
from octavo.families.known import FAMILIES
from octavo.models import walker
from octavo.runtime.fused import decoder_block
from octavo.runtime.fused.overrides import Override
from octavo.runtime.load import open_checkpoint

IDS = torch.cat([tiny.token_ids(21, seed) for seed in range(3)])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def pair(quantized):
    """A model, and the same with transformers' own forwards. In W8A16 no rounding turns a small difference large."""

    def load(model_type="qwen3", **choices):
        ours, stock = (octavo.load(quantized(model_type, scheme="w8a16", **choices)) for _ in range(2))
        for module in stock.modules():
            for name in [name for name, value in vars(module).items() if isinstance(value, Override)]:
                delattr(module, name)
        return ours, stock

    return load


def generated(model, padded=True, **options):
    mask = torch.ones_like(IDS)
    if padded:
        mask[1, :5] = 0
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "output_logits": True} | options
    return torch.stack(model.generate(IDS, attention_mask=mask, return_dict_in_generate=True, **options).logits)


def assert_same(ours, theirs):
    assert tiny.error(ours, theirs) < 3e-4


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("model_type", [*tiny.DECODERS, *tiny.WRAPPERS])
def test_every_family_generates_the_same(pair, model_type, padded):
    assert_same(*(generated(model, padded) for model in pair(model_type)))


@pytest.mark.parametrize("model_type", tiny.DECODERS)
def test_generation_is_fused_throughout(pair, model_type, monkeypatch):
    ours, _ = pair(model_type)
    fused_classes = ["MLP", "Attention", "Experts", "MoE", "SparseMoeBlock", "GatedDeltaNet"]
    if not model_type.startswith("gemma3"):
        fused_classes.append("DecoderLayer")
    for kind in {type(module) for module in ours.model.layers.modules()}:
        if kind.__name__.endswith(tuple(fused_classes)):
            monkeypatch.setattr(kind, "forward", None)
    monkeypatch.setattr(DynamicCache, "update", None)
    assert generated(ours, padded=not model_type.startswith("qwen3_5")).shape[0] == 12


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"min_new_tokens": 90, "max_new_tokens": 90},  # outgrows the cache's buffer
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_generation_options(pair, model_type, options):
    assert_same(*(generated(model, **options) for model in pair(model_type)))


def test_prompt_lookup_crops_the_cache(pair):
    ids = IDS[:1, :6].repeat(1, 4)
    ours, stock = (model.generate(ids, max_new_tokens=20, prompt_lookup_num_tokens=3) for model in pair())
    assert torch.equal(ours, stock)


def test_float_layers_and_cache_scales(pair):
    assert_same(*(generated(model) for model in pair("qwen3_moe", ignore=("layers.0.*_proj", "layers.1.*.experts"))))
    ours, stock = (generated(model, min_new_tokens=2, max_new_tokens=2) for model in pair(kv_cache="fp8"))
    plain = generated(pair()[0], min_new_tokens=2, max_new_tokens=2)
    assert tiny.error(ours, stock) < 0.3 * tiny.error(ours, plain)


@pytest.mark.parametrize("how", ["deep", "shallow"])
def test_two_copies_of_a_cache_do_not_write_over_each_other(pair, how):
    ours, stock = pair()
    first = ours(IDS[:1, :9], use_cache=True).past_key_values
    second = copy.deepcopy(first)
    if how == "shallow":
        second.layers = [copy.copy(layer) for layer in first.layers]
    endings = IDS[1:2, :2], IDS[2:, :2]
    for step in range(2):
        for cache, ending in zip((first, second), endings, strict=True):
            logits = ours(ending[:, step : step + 1], past_key_values=cache).logits[:, -1]
            assert_same(logits, stock(torch.cat([IDS[:1, :9], ending[:, : step + 1]], 1)).logits[:, -1])


def test_hooks_adapters_and_eager_attention_are_honoured(pair):
    results = []
    for model in pair():
        first, second, third = model.model.layers
        model(IDS)
        third.mlp.gate_proj.forward = third.mlp.up_proj.forward
        first.self_attn.q_norm.register_forward_hook(lambda module, args, output: 3 * output)
        first.mlp.up_proj.register_forward_pre_hook(lambda module, args: (-args[0],))
        second.self_attn.v_proj = torch.nn.Sequential(second.self_attn.v_proj, torch.nn.Tanh())
        logits = model(IDS).logits
        model.set_attn_implementation("eager")
        results.append((logits, torch.stack(model(IDS, output_attentions=True).attentions)))
    for ours, stock in zip(*results, strict=True):
        assert_same(ours, stock)


@pytest.mark.parametrize("model_type", tiny.DECODERS)
@pytest.mark.parametrize("max_rows", [64, 1024])
def test_a_long_prompt_in_whole_blocks_and_in_parts(pair, model_type, max_rows, monkeypatch):
    monkeypatch.setattr(decoder_block, "_MAX_ROWS", max_rows)
    assert_same(*(model(IDS.repeat(1, 4)).logits for model in pair(model_type)))


def test_a_float_mask_and_a_cast_model(pair):
    mask = torch.randn(3, 1, 21, 21)
    assert_same(*(model(IDS, attention_mask=mask).logits for model in pair()))
    ours, stock = (model.bfloat16()(IDS).logits.float() for model in pair())
    assert tiny.error(ours, stock) < 0.05


@pytest.mark.full
def test_torch_compile_gives_the_same(pair):
    for model in pair():
        assert torch.equal(torch.compile(model, backend="eager")(IDS).logits, model(IDS).logits)


def test_a_model_can_be_copied_and_pickled(pair):
    ours, _ = pair("qwen3_moe")
    expected, copies = ours(IDS).logits, [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    del ours
    gc.collect()
    assert all(torch.equal(model(IDS).logits, expected) for model in copies)


def test_a_walked_block_is_freed_without_the_garbage_collector(quantized):
    model = open_checkpoint(locate(quantized("qwen3_moe")))
    gc.disable()
    try:
        block = walker.load_block(model, 1)
        weights = [weakref.ref(codes) for codes in block.buffers()]
        del block
        assert weights and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_family_that_has_not_opted_in_keeps_its_own_modules(original, out, monkeypatch):
    """OLMoE has Qwen3-MoE's layers, but its norms of queries and keys span all heads, which our kernel's do not."""
    monkeypatch.setitem(FAMILIES, "olmoe", Family("OLMoE"))
    octavo.quantize(original("olmoe"), out, octavo.Recipe(samples=2), verify=False)
    expected = tiny.logits(tiny.pretrained(original("olmoe")))
    assert tiny.typical_error(tiny.logits(octavo.load(out)), expected) < 0.1


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_hybrid_continues_its_cache_with_several_tokens(pair, model_type):
    ours, stock = pair(model_type)
    cache, pieces = DynamicCache(config=ours.config), IDS.split([2, 1, 11, 7], 1)
    assert_same(torch.cat([ours(ids, past_key_values=cache).logits for ids in pieces], 1), stock(IDS).logits)


@pytest.mark.parametrize("length", [1, 21, 63 * 2])
@pytest.mark.parametrize("model_type", [*tiny.ENCODERS, "roberta", "camembert", "electra"])
def test_an_encoder_is_fused_throughout(tmp_path, model_type, length, monkeypatch):
    original = tiny.save_model(tmp_path / "original", tiny.config_of("bert"), auto=AutoModel)
    tiny.edit_config(original, model_type=model_type, architectures=None, embedding_size=tiny.COMMON["hidden_size"])
    octavo.quantize(original, tmp_path / "out", octavo.Recipe(scheme="w8a16", kind="embedder"), verify=False)
    ours, ids = octavo.load(tmp_path / "out"), IDS.repeat(3, 6)[:, :length]
    mask = torch.arange(length) <= torch.arange(9)[:, None] * 17
    stock = copy.deepcopy(ours)
    for block in stock.encoder.layer:
        del block.forward
    expected = [stock(ids, given).last_hidden_state for given in (mask, None)]
    monkeypatch.setattr(type(ours.encoder.layer[0]), "forward", None)
    for given, states in zip((mask, None), expected, strict=True):
        assert_same(ours(ids, given).last_hidden_state, states)
