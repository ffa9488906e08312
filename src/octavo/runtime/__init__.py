"""Quantized checkpoints as transformers models that run on our kernels."""
