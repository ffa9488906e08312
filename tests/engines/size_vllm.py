"""Lets vLLM build models without weights and lay out their caches. This file runs in vLLM's own environment.

usage: size_vllm.py REQUESTS.json, a list of {"model", "memory", "options", "answer", "log"}.
The answer has the logged "tokens", the "length", and the bytes of each rank's "weights". Nothing is allocated or
computed, so a model can have its published size, and layers that the CPU backend has no kernel for.
"""

import json
import os
from pathlib import Path

from run_vllm import run_each


class Sized(Exception):
    pass


def stop_before_allocating(request, weights):
    from vllm.distributed import get_world_group
    from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
    from vllm.model_executor.model_loader import base_loader, dummy_loader
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.worker.cpu_worker import CPUWorker

    def record(model, *_):
        size = sum(parameter.nbytes for parameter in model.parameters())
        (weights / str(get_world_group().rank)).write_text(str(size))

    def stop(executor, _):
        executor.shutdown()
        raise Sized

    def any_backend(backend, attn_selector_config, choose=CpuPlatform.get_attn_backend_cls, **options):
        return choose(backend, attn_selector_config._replace(use_sparse=False), **options)

    CpuPlatform.get_attn_backend_cls = staticmethod(any_backend)
    ExpertMapManager.get_compressed_map_string = lambda _: ""  # It would read a tensor that has no values.
    dummy_loader.DummyModelLoader.load_weights = lambda *_: None
    base_loader.process_weights_after_loading = record
    CPUWorker.determine_available_memory = lambda _: request["memory"]
    Executor.initialize_from_config = stop


def run(vllm, request):
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.abstract import Executor

    with Path(request["log"]).open("w") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    (weights := Path(request["answer"]).with_suffix("")).mkdir()
    stop_before_allocating(request, weights)
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16"}
    options |= {"gpu_memory_utilization": 0.05} | request["options"]
    config = vllm.EngineArgs(request["model"], **options).create_engine_config(UsageContext.OPENAI_API_SERVER)
    config.load_config.device = "meta"
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # so that the workers have the changes above
    try:
        EngineCore(config, Executor.get_class(config), log_stats=False)
    except Sized:
        answer = {"tokens": config.cache_config.kv_cache_size_tokens, "length": config.model_config.max_model_len}
        answer["weights"] = [int(path.read_text()) for path in sorted(weights.iterdir())]
        Path(request["answer"]).write_text(json.dumps(answer))


if __name__ == "__main__":
    os.environ["OCTAVO_VLLM_PLUGIN"] = "0"
    run_each(run)
