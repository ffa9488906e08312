# Weight-only int8 for two 24 GB cards. Groups of 128 divide an expert's 512 channels at tensor parallel 2 and 4.
# The vision tower and the draft head stay in float.
model: Qwen/Qwen3.6-35B-A3B
scheme: w8a16
group-size: 128
method: autoround
steps: 200
format: auto-round
# Each of the 256 experts sees about one token in 32, so it takes many to reach them all.
calib:
  - HuggingFaceH4/ultrachat_200k#train_sft:224
  - built-in:32
