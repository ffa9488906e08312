"""Runs checkpoints in vLLM. This file runs in vLLM's own environment.

usage: run_vllm.py REQUESTS.json, a list of {"model", "prompt", "plugin", "options", "answer", "log"}.
Each result goes to its "answer" file, and vLLM's output to its "log". With "cache_scales", the answer also has the
scales that each attention layer loaded, and with "draft", the draft head's logits after the prompt. With "layers",
it names the layers that vLLM built in 8 bits. "tokens" is how many to generate.
"""

import fcntl
import json
import multiprocessing
import os
import socket
import struct
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
SMALL = {
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.1,
}
GET_FLAGS, SET_FLAGS, UP = 0x8913, 0x8914, 1


def raise_loopback():
    """A new network namespace starts with its loopback down, and `ip` may not be installed."""
    with socket.socket() as handle:
        _, flags = struct.unpack("16sH22x", fcntl.ioctl(handle, GET_FLAGS, struct.pack("16sH22x", b"lo", 0)))
        if not flags & UP:
            fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", flags | UP))


def prepare_for_commands():
    os.environ.update(LOOPBACK_ONLY, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    raise_loopback()


def with_media(prompt):
    """Its "image" is a picture's path, or its "audio" that of a NumPy file of sound at 16 kHz."""
    import numpy
    from PIL import Image

    if "image" in prompt:
        media = {"image": Image.open(prompt["image"])}
    else:
        media = {"audio": (numpy.load(prompt["audio"]), 16_000)}
    return {"prompt": prompt["text"], "multi_modal_data": media}


def cache_scales(model):
    return [
        [layer._k_scale_float, layer._v_scale_float] for layer in model.modules() if hasattr(layer, "_k_scale_float")
    ]


def quantized_layers(model):
    """By vLLM's names. It builds the towers that it is told not to use, but keeps them out of the model's tree."""
    unused = [vars(part)["module"] for part in model.modules() if type(part).__name__ == "StageMissingLayer"]
    layers = (layer for part in (model, *unused) for layer in part.modules())
    scaled = (layer for layer in layers if any("weight_scale" in name for name in layer._parameters))
    return [vars(layer).get("prefix") or vars(layer).get("layer_name") or type(layer).__name__ for layer in scaled]


def load_cache_scales_always():
    """Outside compressed-tensors, vLLM drops them unless the cache is FP8, which on a CPU needs AVX-512."""
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

    process = BaseKVCacheMethod.process_weights_after_loading

    def as_if_fp8(method, layer):
        with mock.patch.object(layer, "kv_cache_dtype", "fp8"):
            process(method, layer)

    BaseKVCacheMethod.process_weights_after_loading = as_if_fp8


def watch_draft(worker):
    """Returns a list that receives the draft head's logits at each step."""
    model, steps = worker.model_runner.drafter.model, []
    compute = model.compute_logits

    def recorded(*arguments, **options):
        steps.append(compute(*arguments, **options))
        return steps[-1]

    model.compute_logits = recorded
    return steps


def run(vllm, request):
    with Path(request["log"]).open("w") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    os.environ["OCTAVO_VLLM_PLUGIN"] = str(int(request["plugin"]))
    if request.get("cache_scales"):
        load_cache_scales_always()
    options = SMALL | request["options"]
    if options["enforce_eager"]:
        # vLLM would still compile a part of its sampler, which takes longer than the run.
        import_module("torch").compiler.set_stance("force_eager")
    engine = vllm.LLM(request["model"], **options)
    prompt = request["prompt"]
    if isinstance(prompt, dict):
        answer = {"text": engine.generate(with_media(prompt), vllm.SamplingParams(temperature=0))[0].outputs[0].text}
    elif isinstance(prompt[0], str):
        answer = {"score": engine.score(*prompt, chat_template=request.get("chat_template"))[0].outputs.score}
    elif "classify" in engine.supported_tasks:
        answer = {"probabilities": engine.classify({"prompt_token_ids": prompt})[0].outputs.probs}
    elif "token_classify" in engine.supported_tasks:
        (result,) = engine.encode({"prompt_token_ids": prompt}, pooling_task="token_classify")
        answer = {"probabilities": result.outputs.data.tolist()}
    elif request["options"].get("runner") == "pooling":
        answer = {"embedding": engine.embed({"prompt_token_ids": prompt})[0].outputs.embedding}
    else:
        sampling = vllm.SamplingParams(temperature=0, prompt_logprobs=0, max_tokens=request.get("tokens", 16))
        (draft_steps,) = engine.collective_rpc(watch_draft) if request.get("draft") else [None]
        (result,) = engine.generate({"prompt_token_ids": prompt}, sampling)
        logprobs = [step[token].logprob for token, step in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
        answer = {"text": result.outputs[0].text, "logprobs": logprobs}
        if request.get("layers"):
            (answer["layers"],) = engine.apply_model(quantized_layers)
        if draft_steps:
            answer["draft"] = draft_steps[0][0].tolist()
        if request.get("cache_scales"):
            (answer["cache_scales"],) = engine.apply_model(cache_scales)
    Path(request["answer"]).write_text(json.dumps(answer))
    engine.llm_engine.engine_core.shutdown()


def import_vllm():
    """Importing takes longer than a run, so it is done once, before forking."""
    os.environ.update(LOOPBACK_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    raise_loopback()
    import vllm
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models import registry

    vllm.LLM  # noqa: B018
    get_quantization_config("fp8")  # imports every method
    import_module("vllm.v1.worker.cpu_worker")
    # vLLM would import itself again in another Python to inspect each new architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    return vllm


def run_each(run):
    """Calls `run` for each request in a process of its own, so that one crash does not end the others."""
    vllm = import_vllm()
    for request in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.get_context("fork").Process(target=run, args=(vllm, request))
        process.start()
        process.join()


if __name__ == "__main__":
    run_each(run)
