# Half the memory on an Ascend 310P, with no data: weight-only int8, rounded to nearest. The vision tower stays in float.
model: Qwen/Qwen3.6-27B
scheme: w8a16
method: rtn
format: ascend
dtype: float16
