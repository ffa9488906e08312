"""Real vLLM's parser judges `check --command`, and its corrections."""

import shlex

import configs
import pytest
from engine import call

import octavo

pytestmark = [pytest.mark.engines, pytest.mark.full]

LINES = r"""
M --max-model-len 32k --gpu-memory-utilization .9 -tp=2 -pp 1 --port=8001
M --max_model_len auto --tensor_parallel_size 2 --trust_remote_code
M --max-model-len -1 --max-num-batched-tokens 8K --kv-cache-memory 1G
M --tensor-parallel 2 --gpu-memory-util 0.8 --enforce
M --speculative-config.method ngram --speculative-config.num_speculative_tokens=3
M -sc '{"method": "ngram", "num_speculative_tokens": 3}' -O3
M -O 2 -cc.cudagraph_mode=FULL_DECODE_ONLY --compilation-config.cudagraph_capture_sizes+ 1,2
M -O=1 --limit-mm-per-prompt.image 0 --no-enable-prefix-caching
M --served-model-name a b c --api-key one two --hf-token
M --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
M --moe-backend FlashInfer-Cutlass --seed -3 --max-num-seqs 1_000
M --middleware a.b --middleware c.d --allowed-origins '["*"]' -qfp8
M --kv-transfer-config '{"kv_connector":"X","kv_role":"kv_both","kv_buffer_size":1g}'
M --quantization None --disable-log-stats --dtype half
--model M --served-model-name a
--port 1 M
--served-model-name a M
--served-model-name a --port 1 M
M --task embed
M --guided-decoding-backend xgrammar --num-scheduler-steps 8
M --speculative-model '[ngram]' --num-speculative-tokens 5 --ngram-prompt-lookup-max 4
M --rope-scaling '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
M --swap-space 4
M --enable-reasoning --reasoning-parser qwen3
M --max-model-length 4096
M --tp 2
M -tp2
M -tensor-parallel-size 2
M --max-num 4
M --disable-chunked-prefil
M --dtype bf16
M --kv-cache-dtype fp9
M --max-model-len 32,768
M --max-model-len 1.5K
M --max-num-seqs 1k
M --gpu-memory-utilization 90%
M --port
M --port 80 81
M --enforce-eager true
M --enable-prefix-caching=False
M --no-disable-log-stats
M '--max-model-len 4096'
M --speculative-config {method:ngram,num_speculative_tokens:3}
M --speculative-config {"method": "ngram", "num_speculative_tokens": 3}
M --compilation-config "{'mode': 3}"
M --compilation-config '{"cudagraph_mod": "NONE"}'
M --compilation-config 3
M --limit-mm-per-prompt image=4
M --enable-auto-tool-choice
M --enable-log-outputs
""".strip().splitlines()


def test_the_parser_agrees_and_takes_the_corrections(tmp_path):
    model = configs.save(tmp_path / "model", configs.QWEN3_8B | {"max_position_embeddings": 131072})
    results = [octavo.check(model, command=f"vllm serve {line}", vllm="0.32.0") for line in LINES]
    mended = [result["command"] for result in results if not result["ok"] and not result["uncorrected"]]
    commands = [f"vllm serve {line}" for line in LINES] + mended
    answers = call("parse_flags.py", [{"words": shlex.split(command)[1:]} for command in commands], tmp_path)
    expected = [result["ok"] for result in results] + [True] * len(mended)
    assert [
        one for one, ok, (answer, _) in zip(commands, expected, answers, strict=True) if ok != answer["accepted"]
    ] == []
    assert sum(result["ok"] for result in results) >= 15 and len(mended) >= 22
