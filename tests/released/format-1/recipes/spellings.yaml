Method: OPTQ
no_smooth: yes
--seq_len: 512
dtype: bf16
group size: -1
format: ascendV1
ignore: lm_head
gpu: 3090
calib:
  - owner/set: 8
  - {source: built-in, count: 4}
