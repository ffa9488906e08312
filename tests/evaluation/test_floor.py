"""What a mean KL divergence is read against: the bfloat16 floor, its interval, and the figure without the template."""

import json

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from walking import opened

import octavo
from octavo.checkpoint.source import locate
from octavo.data import tokens
from octavo.data.chats import Chat, turn
from octavo.data.encoding import Encoder
from octavo.display import checkpoints
from octavo.evaluation import intervals, quality
from octavo.evaluation.scoring import EvalSet
from octavo.models import bfloat16
from octavo.models.walker import load_block
from octavo.runtime.load import open_checkpoint

CHATS = [[turn("user", f"What is {n} and {n * n}?"), turn("assistant", f"It is {n + n * n}. " * 4)] for n in range(6)]


def chat_samples():
    encoder = Encoder(tiny.tokenizer(), 128)
    return tokens.to_samples([encoder(Chat(messages))[0] for messages in CHATS], [])


def figures_of(source, checkpoint):
    models = opened(source), [open_checkpoint(locate(checkpoint))]
    with torch.no_grad():
        return quality.measure(*models, EvalSet(chat_samples()), lambda *_: None)[0]


def kl_by_token(expected, actual):
    p, q = (
        torch.cat([tiny.logits(model, torch.tensor([ids])) for ids in chat_samples().tokens]).float().log_softmax(1)
        for model in (expected, actual)
    )
    return (p.exp() * (p - q)).sum(1)


@pytest.mark.parametrize(
    ("model_type", "native"),
    [("llama", True), ("llama", False)]
    + [pytest.param(name, False, marks=pytest.mark.full) for name in ("qwen3_5", "gemma2", "gpt2", "gemma3", "bloom")],
)
def test_the_floor_is_what_transformers_has_in_bfloat16(original, quantized, monkeypatch, model_type, native):
    source, checkpoint = original(model_type), quantized(model_type, scheme="w8a16")
    monkeypatch.setattr(bfloat16, "is_native", lambda device: native)
    expected = kl_by_token(tiny.pretrained(source), tiny.pretrained(source, dtype=torch.bfloat16)).mean()
    figures = figures_of(source, checkpoint)
    assert figures["kl_floor"] == pytest.approx(float(expected), rel=0.2)


def test_no_product_is_in_bfloat16_where_the_hardware_lacks_it(original, monkeypatch):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs=None):
            if any(getattr(arg, "dtype", None) is torch.bfloat16 for arg in args):
                seen.add(func.__name__)
            return func(*args, **kwargs or {})

    monkeypatch.setattr(bfloat16, "is_native", lambda device: False)
    walker = bfloat16.BFloat16Walker(opened(original("qwen3_5_moe_text")))
    with Watch():
        walker.logits(walker.features([[5, 6, 7]], lambda index, call: call(load_block(walker.model, index))))
    assert "mul.Tensor" in seen and not [name for name in seen if "mm" in name or "conv" in name or "attention" in name]


def test_a_model_that_does_not_run_in_bfloat16_has_no_floor(original, quantized, monkeypatch, caplog):
    def fail(*arguments):
        raise RuntimeError("mixed dtypes")

    checkpoint = quantized()  # Other tests share it, so it is made before the fault.
    monkeypatch.setattr(bfloat16.BFloat16Walker, "features", fail)
    figures = figures_of(original(), checkpoint)
    assert figures["kl"] > 0 and figures["kl_floor"] is figures["content_kl_floor"] is None
    assert "mixed dtypes" in caplog.text


def test_the_content_leaves_out_what_the_template_gives(original, quantized):
    samples, tokenizer = chat_samples(), tiny.tokenizer()
    keep = [samples.predicts_content(number) for number in range(len(CHATS))]
    predicted = [token for token, counts in zip(samples.tokens[2][1:], keep[2], strict=False) if counts]
    assert tokenizer.decode(predicted) == "".join(message["content"].strip() for message in CHATS[2])
    checkpoint = quantized(scheme="w8a16")
    kl = kl_by_token(tiny.pretrained(original()), octavo.load(checkpoint))
    figures = figures_of(original(), checkpoint)
    assert figures["content_kl"] == pytest.approx(float(kl[torch.cat(list(map(torch.tensor, keep)))].mean()), rel=0.01)
    assert figures["kl"] == pytest.approx(float(kl.mean()), rel=0.01) != figures["content_kl"]


def test_the_interval_covers_the_mean_of_correlated_and_skewed_tokens():
    generator = torch.Generator().manual_seed(0)
    levels, noise = (torch.randn(400, 8, size, generator=generator) for size in (1, 200))
    texts, mean = (0.4 * levels + noise).exp(), float(torch.tensor((0.4**2 + 1) / 2).exp())
    bounds = [intervals.interval(list(text)) for text in texts]
    assert 0.91 < sum(low < mean < high for low, high in bounds) / len(bounds) < 0.98
    assert intervals.interval([texts[0, 0], torch.empty(0)]) is None
    assert [round(intervals.t_quantile(degrees), 2) for degrees in (2, 5, 7, 1000)] == [4.3, 2.57, 2.36, 1.96]


def test_verification_records_and_shows_them(quantized):
    record = json.loads((quantized() / "octavo.json").read_text())
    figures = record["verification"]
    low, high = figures["kl_interval"]
    assert 0 < figures["kl_floor"] < low < figures["kl"] < high
    shown = f"95% interval {low:.4f} to {high:.4f}, bfloat16 floor {figures['kl_floor']:.4f}"
    assert shown in record["card"] and shown in checkpoints.kl_rows(figures).values()
