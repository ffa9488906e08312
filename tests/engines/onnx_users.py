"""Runs a card's calls on an ONNX checkpoint and compares them with the original: ORIGINAL CHECKPOINT CALL...

Optimum needs transformers 4, so this has a process of its own.
"""

import sys

import torch
import transformers
from onnxruntime import InferenceSession
from optimum import onnxruntime as optimum
from sentence_transformers import CrossEncoder, SentenceTransformer

TEXTS = ["How do bees make honey?", "Bees turn the nectar of flowers into wonderful honey in the hive.", "Awful."]

original, checkpoint, *calls = sys.argv[1:]
inputs = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXTS, padding=True, return_tensors="pt")
architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(original).architectures[0])
with torch.no_grad():
    in_torch = architecture.from_pretrained(original)(**inputs)[0]
names = {name: getattr(optimum, name) for name in dir(optimum) if name.startswith("ORTModelFor")}
names |= {kind.__name__: kind for kind in (InferenceSession, CrossEncoder, SentenceTransformer)}

for call in calls:
    model, expected = eval(call.replace("DIR", checkpoint), names), in_torch
    if isinstance(model, CrossEncoder):
        pairs = [(TEXTS[0], text) for text in TEXTS]
        actual, expected = model.predict(pairs), CrossEncoder(original).predict(pairs)
    elif isinstance(model, SentenceTransformer):
        actual, expected = model.encode(TEXTS), SentenceTransformer(original).encode(TEXTS)
    elif isinstance(model, InferenceSession):
        actual = model.run(None, {one.name: inputs[one.name].numpy() for one in model.get_inputs()})[0]
    else:
        actual = model(**inputs)[0]
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    if actual.ndim == 3:  # The outputs for padding mean nothing.
        actual, expected = (states[inputs["attention_mask"].bool()] for states in (actual, expected))
    error = float((actual - expected).norm() / expected.norm())
    print(call, error)
    assert 1e-4 < error < 0.15, (call, error)
