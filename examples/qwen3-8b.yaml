# int8 weights and activations, for throughput in vLLM on GPUs from Turing to Hopper.
model: Qwen/Qwen3-8B
scheme: w8a8
method: gptq
calib:
  - HuggingFaceH4/ultrachat_200k#train_sft:96
  - built-in:32
