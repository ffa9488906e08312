"""Several ranks do what one does, and a run outlives any of them."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import engine
import pytest
import ranks
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo import OctavoError, Recipe
from octavo.distributed.launch import Launch, launched
from octavo.distributed.world import World
from octavo.formats import sharding
from octavo.util import devices

GPTQ = "--method", "gptq", "--samples", 8, "--seq-len", 96


@pytest.fixture
def alone(cli, tmp_path, monkeypatch):
    """Runs one process, with the ranks' shards and one thread."""
    monkeypatch.setattr(sharding, "SHARD_BYTES", 40_000)

    def run(source, *flags, out=tmp_path / "alone"):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        result = cli("quantize", source, "-o", out, "--json", *flags)
        torch.set_num_threads(threads)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout) | {"stderr": result.stderr}

    return run


def together(size, source, out, *flags):
    lead, *others = ended = ranks.run(size, source, "-o", out, "--json", *flags)
    assert [one.status for one in ended] == [0] * size, ended
    assert not any(one.stdout or one.stderr for one in others)
    assert not Path(f"{out}.partial").exists()
    return json.loads(lead.stdout) | {"stderr": lead.stderr}


def test_ranks_name_their_devices_and_give_a_sound_checkpoint(source, out):
    record = together(2, source, out, *GPTQ)
    assert record["device"] == "2 x cpu (1 thread)" and f"Device: {record['device']}" in record["stderr"]
    assert octavo.check(out)["ok"]


def test_the_lead_settles_a_budget_on_everyones_parts(original, alone, out):
    limit = alone(original(), "--samples", 4)["verification"]["kl"] / 3
    record = together(2, original(), out, "--samples", 4, "--max-kl", limit)
    assert record["budget"]["moved"] and record["verification"]["kl"] < limit


@pytest.mark.parametrize(
    ("size", "model_type", "flags"),
    [
        (2, "llama", ("--scheme", "fp8")),
        (2, "llama", ("--scheme", "w8a16", "--format", "torchao")),
        (2, "llama", ("--scheme", "w8a16", "--rotate", "r1r2")),
        (2, "llama", ("--method", "autoround", "--steps", 4, "--samples", 4, "--max-memory", "1MB")),
        (2, "llama", (*GPTQ, "--rotate", "r1r2", "--learn-rotation")),
        (3, "qwen3_moe", GPTQ),
        (4, "llama", ("--samples", 2, "--static", "--kv-cache", "fp8")),  # one rank has no block
    ],
    ids=str,
)
def test_ranks_give_the_same_bytes(original, alone, out, size, model_type, flags):
    record, expected = together(size, original(model_type), out, *flags), alone(original(model_type), *flags)
    assert record["files"] == expected["files"] and len(record["files"]) > 6
    assert record["rounding"] == expected["rounding"]
    assert all(tiny.snapshot(out)[name] == tiny.snapshot(Path(expected["out"]))[name] for name in record["files"])


@pytest.mark.parametrize(("size", "victim", "then"), [(2, 0, 3), (2, 0, 1), (3, 2, 2)])
def test_a_killed_rank_ends_the_run_and_any_number_continue(source, alone, out, size, victim, then):
    ended = ranks.run(size, source, "-o", out, *GPTQ, before=partial(ranks.die, victim, 2))
    assert ended.pop(victim).status == -9 and not out.exists()
    assert all(one.status == 2 and "Another rank has died" in " ".join(one.stderr.split()) for one in ended)
    assert not any("Traceback" in one.stderr for one in ended)
    record = together(then, source, out, *GPTQ) if then > 1 else alone(source, *GPTQ, out=out)
    assert "of 3 blocks are done" in record["stderr"]
    assert record["files"] == alone(source, *GPTQ)["files"]


def test_blocks_that_were_done_out_of_turn_are_kept(source, alone, out):
    flags = "--method", "autoround", "--steps", 4, "--samples", 4
    ranks.run(2, source, "-o", out, *flags, before=partial(ranks.die, 0, 0))
    done = len(list(Path(f"{out}.partial").glob("block-*.json")))
    record = alone(source, *flags, out=out)
    assert (f"{done} of 3 blocks are done" in record["stderr"]) == bool(done)
    assert record["files"] == alone(source, *flags)["files"]


def test_a_rank_that_is_deep_in_its_work_ends_too(source, out):
    lead, _ = ranks.run(2, source, "-o", out, *GPTQ, "--json", before=ranks.die_beside_a_busy_rank, timeout=60)
    assert lead.status == 2 and "Another rank has died" in json.loads(lead.stdout)["error"]


def test_the_lead_tells_of_another_ranks_error(source, out):
    lead, other = ranks.run(2, source, "-o", out, *GPTQ, "--json", before=ranks.fill_the_disk)
    assert (lead.status, other.status, other.stdout) == (2, 2, "")
    assert re.match("Rank 1 stopped: .*No space left.*Free some disk space", json.loads(lead.stdout)["error"])


@pytest.mark.parametrize(
    ("flags", "saying"),
    [(("-o", "{folder}/out", "--seed", "{rank}"), "Rank 1 has another"), (("-o", "{folder}/{rank}"), "does not see")],
)
def test_ranks_must_have_one_job_and_one_folder(source, tmp_path, flags, saying):
    words = [flag.replace("{folder}", str(tmp_path)) for flag in flags]
    assert all(one.status == 2 and saying in one.stderr for one in ranks.run(2, source, *words, "--samples", 4))
    assert list(tmp_path.iterdir()) == [source]


def test_under_torchrun(source, out):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    command += ["-m", "octavo", "quantize", source, "-o", out, *GPTQ, "--json"]
    if prefix := engine.without_network():
        command = (
            [*prefix, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command] if shutil.which("ip") else command
        )
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["device"] == "2 x cpu (1 thread)"


@pytest.mark.full
def test_across_two_network_namespaces(source, alone, out, tmp_path):
    """One machine is cut off without a word, and then both run again."""
    if not (prefix := engine.without_network()) or not shutil.which("ip"):
        pytest.skip("Needs network namespaces and iproute2")
    flags = "--method", "gptq", "--samples", 128

    def run(cut):
        script, arguments = Path(__file__).with_name("two_machines.sh"), [source, "-o", out, *flags, "--json"]
        command = [*prefix, "sh", script, sys.executable, cut, *arguments]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400)

    cut_off = run(f"{out}.partial/block-0.json")
    assert cut_off.returncode and cut_off.stderr.count("Another rank has died or cannot be reached") == 2
    again = run("")
    assert again.returncode == 0 and "of 3 blocks are done" in again.stderr, again.stderr
    ours, expected = tiny.tensors(out), tiny.tensors(Path(alone(source, *flags)["out"]))
    assert ours.keys() == expected.keys() and all(torch.equal(ours[name], expected[name]) for name in ours)


@given(costs=st.lists(st.integers(0, 100), max_size=30), size=st.integers(1, 9))
def test_work_is_shared_whole_and_evenly(costs, size):
    shares = [World(rank, size).share(range(len(costs)), costs.__getitem__) for rank in range(size)]
    assert sorted(at for share in shares for at in share) == list(range(len(costs)))
    loads = [sum(costs[at] for at in share) for share in shares]
    assert max(loads) - min(loads) <= max(costs, default=0)


def test_a_program_under_torchrun_works_alone_unless_it_asks(source, out, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert launched() is None
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert launched() == Launch(1, 2, 1, 1)
    assert octavo.quantize(source, out, Recipe(scheme="fp8"), verify=False)["device"].startswith("cpu")
    with pytest.raises(OctavoError, match=r"could not meet.*MASTER_ADDR"):
        octavo.quantize(source, out, distributed=True)


@pytest.mark.parametrize("command", ["quantize", "eval", "bench", "run"])
@pytest.mark.parametrize(
    ("device", "saying"), [("cuda", "cannot be used"), ("3090", "is --gpu"), ("cuda:-1", "Use auto")]
)
def test_an_unusable_device_is_an_error(cli, source, out, command, device, saying):
    result = cli(command, source, *{"quantize": ["-o", out], "run": ["Hi"]}.get(command, []), "--device", device)
    assert result.exit_code == 2 and saying in result.stderr and not out.exists()


def test_an_idle_gpu_is_remarked_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(devices, "_why_no_gpu", lambda: "torch has no CUDA")
    (tmp_path / "nvidia0").touch()
    assert devices.choose("auto") == devices.choose(" CPU ") == devices.CPU and not caplog.text
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert devices.choose("auto") == devices.CPU and "GPU stays idle: torch has no CUDA" in caplog.text


def test_each_rank_of_a_machine_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(devices, "_why_no_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(OctavoError, match="cuda:1 does not compute"):
        devices.choose("auto", 1, 4)
    with pytest.raises(OctavoError, match="Lower --nproc-per-node to 2"):
        devices.choose("cuda", 2, 4)
    with pytest.raises(OctavoError, match="cannot share cuda:0"):
        devices.choose("cuda:0", 1, 4)
