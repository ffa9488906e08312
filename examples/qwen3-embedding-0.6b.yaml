# An embedder has no head to undo R1 in, so it takes R2 alone.
model: Qwen/Qwen3-Embedding-0.6B
kind: embedder
method: gptq
rotate: r2
seq-len: 2048
# For Mobilint's compiler, add the line `format: mobilint`.
# Each pair gives a query, in the model's own prompt, and a document.
calib:
  - sentence-transformers/natural-questions:184
  - built-in:32
