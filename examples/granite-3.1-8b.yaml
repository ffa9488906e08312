# FP8 with searched weight scales, and calibrated scales for an FP8 KV cache, which would otherwise use 1.0.
model: ibm-granite/granite-3.1-8b-instruct
scheme: fp8
scales: mse
kv-cache: fp8
