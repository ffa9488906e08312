"""What replaced the flags that vLLM has removed. The generated table shows only that a flag is gone."""

import re

_SPECULATIVE = "--speculative-config"
_STRUCTURED = "--structured-outputs-config"

# The words that do the same now. {} stands for the old flag's value.
REPLACEMENTS = {
    "--guided-decoding-backend": f"{_STRUCTURED}.backend {{}}",
    "--guided-decoding-disable-any-whitespace": f"{_STRUCTURED}.disable_any_whitespace true",
    "--guided-decoding-disable-additional-properties": f"{_STRUCTURED}.disable_additional_properties true",
    "--speculative-model": f"{_SPECULATIVE}.model {{}}",
    "--num-speculative-tokens": f"{_SPECULATIVE}.num_speculative_tokens {{}}",
    "--speculative-draft-tensor-parallel-size": f"{_SPECULATIVE}.draft_tensor_parallel_size {{}}",
    "--speculative-max-model-len": f"{_SPECULATIVE}.max_model_len {{}}",
    "--speculative-model-quantization": f"{_SPECULATIVE}.quantization {{}}",
    "--ngram-prompt-lookup-max": f"{_SPECULATIVE}.prompt_lookup_max {{}}",
    "--ngram-prompt-lookup-min": f"{_SPECULATIVE}.prompt_lookup_min {{}}",
    "--rope-scaling": "--hf-overrides.rope_parameters {}",
    "--rope-theta": "--hf-overrides.rope_theta {}",
    "--override-pooler-config": "--pooler-config {}",
    "--worker-use-ray": "--distributed-executor-backend ray",
    "--disable-mm-preprocessor-cache": "--mm-processor-cache-gb 0",
    "--enable-multimodal-encoder-data-parallel": "--mm-encoder-tp-mode data",
    "--num-redundant-experts": "--eplb-config.num_redundant_experts {}",
    "--eplb-window-size": "--eplb-config.window_size {}",
    "--eplb-step-interval": "--eplb-config.step_interval {}",
    "--eplb-log-balancedness": "--eplb-config.log_balancedness true",
}
# Those whose replacement depends on the value.
_BY_VALUE = {
    ("--speculative-model", "[ngram]"): f"{_SPECULATIVE}.method ngram",
    **dict.fromkeys([("--task", "auto"), ("--task", "transcription")], ""),
    ("--task", "generate"): "--runner generate",
    **dict.fromkeys([("--task", "embed"), ("--task", "embedding")], "--runner pooling --convert embed"),
    ("--task", "classify"): "--runner pooling --convert classify",
    **dict.fromkeys([("--task", "score"), ("--task", "reward")], "--runner pooling"),
}
# For a flag that is only dropped, why nothing is lost, or where its job went.
REMARKS = {
    "--task": "--runner and --convert replaced it.",
    "--disable-log-requests": "Requests are logged only with --enable-log-requests.",
    "--enable-reasoning": "--reasoning-parser is enough.",
    "--device": "vLLM finds the device itself.",
    "--swap-space": "vLLM no longer swaps requests out.",
    "--preemption-mode": "vLLM always recomputes a preempted request.",
    "--quantization-param-path": "KV scales are read from the checkpoint.",
    "--calculate-kv-scales": "KV scales are read from the checkpoint.",
    **dict.fromkeys(("--num-scheduler-steps", "--multi-step-stream-outputs"), "--async-scheduling does that job."),
    **dict.fromkeys(
        ("--max-seq-len-to-capture", "--max-context-len-to-capture", "--cuda-graph-sizes"),
        "--max-cudagraph-capture-size and --cudagraph-capture-sizes choose the graphs.",
    ),
    **dict.fromkeys(
        (
            "--disable-async-output-proc",
            "--enable-prompt-adapter",
            "--engine-use-ray",
            "--guided-decoding-disable-fallback",
            "--long-lora-scaling-factors",
            "--lora-extra-vocab-size",
            "--max-prompt-adapter-token",
            "--max-prompt-adapters",
            "--num-lookahead-slots",
            "--override-neuron-config",
            "--prompt-adapters",
            "--qlora-adapter-name-or-path",
            "--scheduler-delay-factor",
            "--spec-decoding-acceptance-method",
            "--speculative-disable-by-batch-size",
            "--speculative-disable-mqa-scorer",
            "--tokenizer-pool-extra-config",
            "--tokenizer-pool-size",
            "--tokenizer-pool-type",
            "--use-v2-block-manager",
        ),
        "",
    ),
}
# SGLang's names, which people carry over.
FROM_SGLANG = {
    "--tp-size": "--tensor-parallel-size",
    "--dp-size": "--data-parallel-size",
    "--context-length": "--max-model-len",
    "--mem-fraction-static": "--gpu-memory-utilization",
    "--max-running-requests": "--max-num-seqs",
    "--model-path": "--model",
}


def is_listed(name: str) -> bool:
    return name in REPLACEMENTS or name in REMARKS


def was_switch(name: str) -> bool:
    return bool(re.search(r"-(enable|disable|use|calculate)-|-log-bal", name)) and not name.endswith("-size")


def replacement(name: str, value: str) -> str:
    return _BY_VALUE.get((name, value), REPLACEMENTS.get(name, ""))
