"""Tiny random models of real architectures, saved as transformers saves them."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import octavo
from octavo.runtime.modules import QuantizedLinear

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
COMMON = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.06,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2}

# Each row switches on what sets its architecture apart.
FAMILIES = {
    "llama": {**GROUPED, "tie_word_embeddings": True, "mlp_bias": True, "attention_bias": True},
    "mistral": {**GROUPED, "sliding_window": 8},
    "qwen2": {**GROUPED, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {**GROUPED, "head_dim": 32},
    "granite": {
        **GROUPED,
        "tie_word_embeddings": True,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.1,
        "logits_scaling": 4.0,
    },
}
UNKNOWN = {
    "gemma2": {**GROUPED, "head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 2.0},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "bloom": {},
}
ARCHITECTURES = FAMILIES | UNKNOWN


def tokenizer():
    alphabet = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save(folder, model_type="llama", dtype=torch.bfloat16, shard="1GB", **changes):
    config = AutoConfig.for_model(model_type, **{**COMMON, **ARCHITECTURES.get(model_type, {}), **changes})
    return save_model(folder, config, dtype, shard)


def save_model(folder, config, dtype=torch.bfloat16, shard="1GB", auto=AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto.from_config(config)
    # Fresh gains are all one and biases zero, which would hide a wrong fold.
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and (name.endswith("bias") or "norm" in name):
            parameter.data += torch.randn_like(parameter) * (0.05 if name.endswith("bias") else 0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer().save_pretrained(folder)
    return folder


def tensors(folder):
    return {name: value for path in sorted(folder.glob("*.safetensors")) for name, value in load_file(path).items()}


def edit_tensors(folder, change):
    found = {name: value.clone() for name, value in tensors(folder).items()}
    change(found)
    save_file(found, folder / "model.safetensors", {"format": "pt"})


def config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config(folder) | changes))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def token_ids(count=40, seed=0):
    return torch.randint(3, 259, (1, count), generator=torch.Generator().manual_seed(seed))


def pretrained(folder, auto=AutoModelForCausalLM):
    """transformers' own load, which only warns about the tensors that it could not place."""
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model, ids=None):
    return model(token_ids() if ids is None else ids).logits[0]


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def typical_error(actual, expected):
    """The median over tokens. One activation that rounds the other way moves its own token, and those after it."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def kl(expected, actual):
    p, q = expected.log_softmax(-1), actual.log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def assert_agrees_with_transformers(checkpoint, source):
    """Layer by layer on the same input, closely; end to end, where rounding one way or the other spreads, loosely."""
    theirs, ours = pretrained(checkpoint), octavo.load(checkpoint)
    layers = {theirs.get_submodule(name): part for name, part in ours.named_modules() if type(part) is QuantizedLinear}
    errors = []
    for layer in layers:
        layer.register_forward_hook(lambda layer, args, result: errors.append(error(layers[layer](args[0]), result)))
    expected = logits(theirs)
    assert errors and max(errors) < 1e-4
    rounding = error(expected, logits(pretrained(source)))
    assert 1e-4 < rounding < 0.12
    assert error(logits(ours), expected) < rounding
