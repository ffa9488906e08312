"""Whole jobs on a GPU, real or pretend, against the same jobs on the CPU."""

import gc
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch
from interruption import fail_on_call, shards
from kernel_cases import FP8, W8A8, W8A16, random_case
from transformers import AutoModelForSequenceClassification

import octavo
from octavo import OctavoError, Recipe
from octavo.benchmark import timing
from octavo.checkpoint.source import locate
from octavo.formats.opening import download
from octavo.kernels import reference
from octavo.kernels.cuda import gpu_matmul
from octavo.methods import gptq_columns
from octavo.models import streaming
from octavo.pipeline import estimate, loop, schedule
from octavo.pipeline.calibration import BlockSamples
from octavo.pipeline.prepare import prepare
from octavo.runtime.modules import GpuLinear
from octavo.scheme import W8A8_ASYMMETRIC, Scheme
from octavo.util import devices, selftest

pytestmark = pytest.mark.gpu
GPTQ = {"method": "gptq", "samples": 6, "seq_len": 48}
every_scheme = pytest.mark.parametrize(
    "scheme", [W8A8, W8A8_ASYMMETRIC, W8A16, Scheme.named("w8a16", 32), FP8], ids=str
)


@pytest.fixture(autouse=True)
def fresh(request, monkeypatch, caplog):
    """Nothing may fail its self-check unasked. The interpreter is slow, so there only some tests use Triton."""
    if request.config.option.pretend_gpu and "with_triton" not in request.fixturenames:
        monkeypatch.setenv("OCTAVO_TRITON", "0")
    monkeypatch.setattr(selftest, "_results", {})
    selftest.has_triton.cache_clear()
    yield
    assert all(selftest._results.values())


@pytest.fixture
def with_triton():
    pytest.importorskip("triton")


@pytest.fixture
def card(request, monkeypatch):
    if not request.config.option.pretend_gpu:
        pytest.skip("Only the pretend GPU counts its waits and can be made small")
    from pretend import card

    gc.collect()
    for name in "memory", "capturing", "capability":
        monkeypatch.setattr(card, name, getattr(card, name))
    card.peak, card.waits, card.launches = card.used, 0, 0
    return card


def both(source, tmp_path, **choices):
    """The records of the CPU and of the GPU."""
    return [octavo.quantize(source, tmp_path / name, Recipe(**choices), device=name) for name in ("cpu", "cuda")]


def logits(folder, device):
    model = octavo.load(folder, device)
    return tiny.logits(model, tiny.token_ids().to(model.device)).float().cpu()


@pytest.mark.parametrize("model_type", [*tiny.FAMILIES, "gpt2", "gpt_neox"])
def test_every_family_is_quantized_and_runs(original, tmp_path, model_type):
    on_cpu, on_gpu = both(original(model_type), tmp_path, **GPTQ)
    assert on_gpu["device"].startswith("cuda:0 (") and on_cpu["device"].startswith("cpu")
    losses = [found["kl"] or 1 - found["cosine"] for found in (on_cpu["verification"], on_gpu["verification"])]
    assert losses[1] < 1.5 * losses[0] + 1e-6
    # The GPU runs a whole model in bfloat16.
    assert tiny.typical_error(logits(tmp_path / "cuda", "cuda"), logits(tmp_path / "cuda", "cpu")) < 0.1


@pytest.mark.parametrize(
    "choices",
    [
        GPTQ | {"rotate": "r1r2", "kv_cache": "fp8", "static": True},
        {"asymmetric": True, "rotate": "r1r2", "learn_rotation": True, "samples": 4},
        GPTQ | {"scheme": "fp8", "scales": "mse"},
        GPTQ | {"scheme": "fp8", "group_size": 32},
        GPTQ | {"method": "autoround", "steps": 8, "scheme": "w8a16", "group_size": 32},
        {"scheme": "w8a16", "rotate": "r1r2"},
        {"format": "mobilint", "rotate": "r1r2", "samples": 4},
    ],
    ids=str,
)
def test_every_method_is_as_good(original, tmp_path, choices):
    on_cpu, on_gpu = both(original(), tmp_path, **choices)
    assert on_gpu["verification"]["kl"] == pytest.approx(on_cpu["verification"]["kl"], rel=0.3)


def test_a_budget_is_kept(original, quantized, out):
    limit = json.loads((quantized() / "octavo.json").read_text())["verification"]["kl"] / 2
    record = octavo.quantize(original(), out, Recipe(samples=6, max_kl=limit, rotate="r2"), device="cuda")
    assert record["budget"]["moved"] and record["verification"]["kl"] < limit


@pytest.mark.parametrize(
    "choices", [{"scheme": "fp8", "preset": "fast"}, {"scheme": "w8a16", "format": "gptq", "group_size": 32}], ids=str
)
def test_plain_rounding_gives_the_same_bytes(original, tmp_path, choices):
    both(original(), tmp_path, **choices)
    assert shards(tmp_path / "cpu") == shards(tmp_path / "cuda") != {}


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_embedders_and_rerankers(tmp_path, kind):
    extra = {"auto": AutoModelForSequenceClassification, "num_labels": 1} if kind == "reranker" else {}
    source = tiny.save(tmp_path / "source", "bert", **extra)
    key = "cosine" if kind == "embedder" else "rank_agreement"
    on_cpu, on_gpu = both(source, tmp_path, kind=kind, samples=4)
    # A random reranker's scores are nearly tied, so three of its 60 pairs may change places.
    tolerance = 0.03 if kind == "embedder" else 3.5 / 60
    assert on_gpu["verification"][key] == pytest.approx(on_cpu["verification"][key], abs=tolerance)
    found = octavo.evaluate(tmp_path / "cuda", device="cuda")["results"][0]
    assert found[key] == pytest.approx(on_gpu["verification"][key], abs=0.03)


def test_eval_gives_the_cpus_figures(quantized, tmp_path):
    folder = shutil.copytree(quantized(rotate="r1r2", kv_cache="fp8"), tmp_path / "copy")
    on_cpu, on_gpu = (octavo.evaluate(folder, device=name)["results"][0] for name in ("cpu", "cuda"))
    assert on_gpu["engine"] != on_cpu["engine"]
    for figure in (lambda one: one["kl"]), (lambda one: one["perplexity"]), (lambda one: one["blocks"][1]["error"]):
        assert figure(on_gpu) == pytest.approx(figure(on_cpu), rel=0.05)


def test_the_commands_name_the_device(cli, source, out, with_triton):
    forecast = cli("quantize", source, "-o", out, "--samples", 2, "--no-verify", "--dry-run")
    assert "free on cuda:0 (" in forecast.stdout
    made = cli("quantize", source, "-o", out, "--samples", 2, "--method", "gptq", "--no-verify")
    assert "Device: cuda:0 (" in made.stderr and "Device   cuda:0 (" in made.stdout
    answer = json.loads(cli("run", out, "Hi", "--max-tokens", 2, "--json", "--device", "cuda:0").stdout)
    assert answer["kernel"] == "triton" and answer["device"].startswith("cuda:0")
    assert {name for name, *_ in selftest._results} == {"The Triton GPTQ kernel", selftest.MATMUL}
    refused = cli("run", out, "Hi", "--device", "cuda:99")
    assert refused.exit_code == 2 and "There is no cuda:99" in refused.stderr


def test_timing_is_on_the_device(quantized, original, capsys):
    work = {"input_len": 8, "output_len": 3, "batch_size": 1}
    for folder, dtype in (quantized(), None), (original(), "bfloat16"):
        request = {"folder": str(folder), "kind": "generator", "workload": work, "threads": torch.get_num_threads()}
        with torch.no_grad():
            timing.main(
                request | {"dtypes": [dtype], "probe": [2], "runs": {"latency": [2, 3, 1]}}, devices.choose("cuda")
            )
        last = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert last["peak"] == devices.peak_memory(devices.choose("cuda")) > 0


@pytest.mark.real_gpu
def test_bench(quantized):
    result = octavo.bench(quantized(), input_len=8, output_len=4, num_prompts=2, repeats=1, device="cuda")
    assert result["ok"] and "triton" in result["engine"] and result["hardware"].startswith("cuda:0")


@pytest.mark.real_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="Needs two GPUs")
def test_two_gpus(original, tmp_path):
    alone = octavo.quantize(original("qwen3_moe"), tmp_path / "alone", Recipe(**GPTQ))
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command += ["-m", "octavo", "quantize", original("qwen3_moe"), "-o", tmp_path / "out", "--json"]
    flags = ["--recipe", tmp_path / "alone/octavo.json"]
    record = json.loads(subprocess.run(command + flags, stdout=subprocess.PIPE, check=True).stdout)
    assert "cuda:1" in record["device"]
    assert record["verification"]["kl"] == pytest.approx(alone["verification"]["kl"], rel=0.2)


def layer(scheme, rows=16, dtype=torch.float32):
    (x, weight), device = random_case(rows, 96, 48, scheme), devices.choose("cuda")
    return GpuLinear(weight.to(device), None), x.to(device, dtype), reference.linear(x.to(dtype), weight)


@every_scheme
def test_compiling_keeps_one_graph_for_any_number_of_rows(request, scheme, with_triton):
    module, x, expected = layer(scheme, 40)
    if request.config.option.pretend_gpu:  # Dynamo cannot trace its tensors, and on the CPU the operator is the same.
        module, x = GpuLinear(random_case(40, 96, 48, scheme)[1], None), x.cpu()
    torch.compiler.reset()
    mode = {"backend": "aot_eager"} if x.is_cpu else {"mode": "reduce-overhead"}
    compiled = torch.compile(module, fullgraph=True, dynamic=True, **mode)
    for rows in 16, 1, 17, 40, 16, 16:
        assert tiny.error(compiled(x[:rows]).cpu(), expected[:rows]) < 1e-3


@pytest.mark.real_gpu
@every_scheme
@pytest.mark.parametrize("rows", [1, 16, 17, 200])
@pytest.mark.parametrize("triton", ["0", "1"])
def test_a_cuda_graph_replays(monkeypatch, scheme, rows, triton):
    monkeypatch.setenv("OCTAVO_TRITON", triton)
    module, x, expected = layer(scheme, rows, torch.float16)
    given, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    module(given)
    with torch.cuda.graph(graph):
        out = module(given)
    given.copy_(x)
    graph.replay()
    assert tiny.error(out.cpu(), expected) < 2e-3


@every_scheme
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize(("triton", "warm"), [("1", True), ("1", False), ("0", True)])
def test_nothing_waits_during_a_capture(card, monkeypatch, with_triton, scheme, capability, triton, warm):
    monkeypatch.setenv("OCTAVO_TRITON", triton)
    card.capability = capability
    module, x, expected = layer(scheme)
    if warm:
        module(x)
    card.capturing, card.launches = True, 0
    out = module(x)
    card.capturing = False
    assert tiny.error(out.cpu(), expected) < 1e-5
    assert bool(card.launches) == (warm and triton == "1" and (not scheme.is_fp8 or capability == (9, 0)))


def test_autocast_does_not_reach_the_sums():
    x, weight = random_case(3, 4096, 16, FP8)
    with torch.autocast("cpu", torch.float16):
        assert tiny.error(GpuLinear(weight, None)(x), reference.linear(x, weight)) < 1e-5


def test_float32_attention_repeats_its_keys(source, out, monkeypatch):
    """Even in a job on a GPU, the model's structure is discovered on the CPU."""
    real, calls = torch.nn.functional.scaled_dot_product_attention, set()

    def attend(query, key, *args, **kwargs):
        calls.add(("cpu" if query.is_cpu else "gpu", "grouped" if query.shape[1] != key.shape[1] else "repeated"))
        return real(query, key, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    octavo.quantize(source, out, Recipe(samples=2), verify=False, device="cuda")
    assert calls >= {("gpu", "repeated"), ("cpu", "grouped")} and ("gpu", "grouped") not in calls


def test_casting_a_layer_keeps_its_scales():
    x, weight = random_case(3, 96, 48, W8A8)
    weight, device = replace(weight, scales=weight.scales.float() * 1.001), devices.choose("cuda")
    module = GpuLinear(weight.to(device), None).to(torch.bfloat16)
    assert torch.equal(module.weight.cpu(), weight.dequantize())
    assert module(x[:0].to(device)).shape == (0, 48)
    with pytest.raises(RuntimeError, match="takes 96 channels"):
        module(x[:, :90].to(device))


@pytest.mark.parametrize("fault", ["wrong", "crash"])
def test_a_kernel_that_fails_its_self_check_is_replaced(monkeypatch, caplog, with_triton, fault):
    real, calls = gpu_matmul.triton, []

    def faulty(*args):
        calls.append(args)
        if fault == "crash":
            raise RuntimeError("Failed to find C compiler")
        return real(*args).roll(1, 1)

    monkeypatch.setattr(gpu_matmul, "triton", faulty)
    monkeypatch.setattr(gptq_columns, "triton", lambda *args: faulty(*args) if fault == "crash" else None)
    module, x, expected = layer(W8A8)
    assert all(tiny.error(module(x).cpu(), expected) < 1e-5 for _ in range(2)) and len(calls) == 1
    assert gptq_columns.solver(x.device, False) is gptq_columns.plain
    assert caplog.text.count("failed its self-check") == 2 and ("C compiler" in caplog.text) == (fault == "crash")
    selftest._results.clear()


@pytest.mark.parametrize(
    "choices", [{"method": "gptq", "static": True, "kv_cache": "fp8"}, {"method": "autoround"}], ids=str
)
def test_more_work_is_no_more_waiting(card, tmp_path, monkeypatch, choices):
    """Within a block: for more samples, more steps and wider layers."""
    real, waits = loop.quantize_block, []

    def counted(*args):
        before, part = card.waits, real(*args)
        waits.append(card.waits - before)
        return part

    monkeypatch.setattr(loop, "quantize_block", counted)
    monkeypatch.setattr("octavo.pipeline.calibration.GPU_BATCH_TOKENS", 1)
    for size in 1, 3:
        source = tiny.save(tmp_path / f"source-{size}", intermediate_size=96 * size)
        steps = {"steps": 4 * size} if choices["method"] == "autoround" else {}
        octavo.quantize(source, tmp_path / str(size), Recipe(samples=3 * size, **choices, **steps), verify=False)
    # The first block also makes the masks and positions for each length.
    assert waits[1:3] == waits[4:6] and 0 < waits[1] < 40


@pytest.mark.full
def test_streamed_experts_give_the_same_weights(original, tmp_path, monkeypatch):
    recipe = Recipe(**GPTQ, rotate="r1r2")
    octavo.quantize(original("qwen3_moe"), tmp_path / "whole", recipe, verify=False)
    monkeypatch.setattr("octavo.models.streaming.GPU_GROUP_WEIGHTS", 1)
    octavo.quantize(original("qwen3_moe"), tmp_path / "streamed", recipe)
    assert tiny.error(*(tiny.logits(octavo.load(tmp_path / name, "cpu")) for name in ("whole", "streamed"))) < 0.02


def test_a_pipeline_holds_whole_blocks_where_they_fit(original, monkeypatch):
    monkeypatch.setattr(streaming, "GPU_GROUP_WEIGHTS", 1)
    job = prepare(locate(original("qwen3_moe")), Recipe(**GPTQ), False, download, devices.choose("cuda"))
    monkeypatch.setattr(devices, "free_memory", lambda device: 1 << 40)
    assert job.expert_groups(1) and not schedule.for_pipeline(job, 1).expert_groups(1)
    assert schedule.for_pipeline(job, 1 << 20).expert_groups(1)
    monkeypatch.setattr(devices, "free_memory", lambda device: 1 << 20)
    assert schedule.for_pipeline(job, 1).expert_groups(1)


def test_one_block_is_on_the_device_at_a_time(card, tmp_path):
    peaks = []
    for depth in 2, 8:
        source = tiny.save(tmp_path / f"source-{depth}", num_hidden_layers=depth)
        gc.collect()
        card.peak = card.used
        octavo.quantize(source, tmp_path / str(depth), Recipe(**GPTQ), verify=False)
        peaks.append(card.peak)
    assert peaks[1] < 1.05 * peaks[0]


def test_a_full_device_shrinks_the_batch_then_spills_then_stops_resumably(card, source, tmp_path, monkeypatch, caplog):
    def run(name, memory):
        gc.collect()
        caplog.clear()
        card.memory, card.peak = card.used + memory, card.used
        octavo.quantize(source, tmp_path / name, Recipe(samples=48, seq_len=64), verify=False)
        return card.peak - (card.memory - memory)

    monkeypatch.setattr(estimate, "activation_room", lambda job: 1 << 30)
    roomy, samples = run("roomy", 1 << 30), 48 * 64 * 4 * tiny.config(source)["hidden_size"]
    run("halved", roomy * 2 // 3)
    assert "batches now have at most" in caplog.text and "on disk" not in caplog.text
    run("spilled", 2 * samples)
    assert "now wait on disk" in caplog.text
    for name in "halved", "spilled":
        assert tiny.typical_error(logits(tmp_path / name, "cpu"), logits(tmp_path / "roomy", "cpu")) < 0.02

    real = BlockSamples.run

    def squeezed(stream, *args):
        card.memory = 0 if stream.index == 2 else card.memory
        real(stream, *args)

    with monkeypatch.context() as patch, pytest.raises(OctavoError, match=r"ran out of memory.*--device cpu"):
        patch.setattr(BlockSamples, "run", squeezed)
        run("stopped", 1 << 30)
    with caplog.at_level("INFO", "octavo"):
        run("stopped", 1 << 30)
    assert "2 of 3 blocks are done" in caplog.text and shards(tmp_path / "stopped") == shards(tmp_path / "roomy")


def test_eval_shrinks_its_batch(card, quantized, tmp_path, caplog):
    folder = shutil.copytree(quantized(), tmp_path / "copy")
    card.peak = card.used
    roomy = octavo.evaluate(folder)["results"][0]
    gc.collect()
    card.memory = card.used + (card.peak - card.used) * 2 // 3
    assert octavo.evaluate(folder)["results"][0]["kl"] == pytest.approx(roomy["kl"], rel=0.02)
    assert "batches now have at most" in caplog.text


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_another_device_continues(source, out, tmp_path, caplog, first, second):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_on_call(patch, loop, "quantize_block", 3, KeyboardInterrupt)
        octavo.quantize(source, out, Recipe(**GPTQ), device=first)
    with caplog.at_level("INFO", "octavo"):
        resumed = octavo.quantize(source, out, Recipe(**GPTQ), device=second)
    unbroken = octavo.quantize(source, tmp_path / "unbroken", Recipe(**GPTQ), device="cpu")
    assert "2 of 3 blocks are done" in caplog.text
    assert resumed["verification"]["kl"] == pytest.approx(unbroken["verification"]["kl"], rel=0.2)


def test_the_pretend_gpu_catches_a_tensor_left_behind(card, source, out, monkeypatch):
    monkeypatch.setattr("octavo.weight.QuantizedWeight.dequantize", lambda self: torch.zeros(self.codes.shape))
    with pytest.raises(RuntimeError, match="same device"):
        octavo.quantize(source, out, Recipe(scheme="w8a16"))


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_the_floor_is_that_of_the_cpu(original, tmp_path, model_type):
    on_cpu, on_gpu = (record["verification"] for record in both(original(model_type), tmp_path, scheme="w8a16"))
    assert on_gpu["kl_floor"] == pytest.approx(on_cpu["kl_floor"], rel=0.5)


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_the_model_writes_its_calibration_text(original, tmp_path, model_type):
    on_cpu, on_gpu = both(original(model_type), tmp_path, calib="self:3", seq_len=32)
    assert on_gpu["calibration"][0]["tokens"] == 96
    assert on_gpu["verification"]["kl"] == pytest.approx(on_cpu["verification"]["kl"], rel=0.5)
