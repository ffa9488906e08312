"""`octavo serve` with stand-ins for vLLM and nvidia-smi. `test_vllm_plugin.py` has it start the real one."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import damage
import pytest
import tiny

import octavo
from octavo import vllm_plugin
from octavo.checks.serve import prepare
from octavo.deploy import hardware


def test_without_vllm(install, cli, quantized):
    result = cli("serve", quantized())
    assert result.exit_code == 2 and "pip install vllm" in result.stderr


def test_it_becomes_vllm_on_loopback(install, quantized):
    install("vllm-0.35.0", card="NVIDIA A10G, 8.6, 23028 MiB")
    command = [sys.executable, "-m", "octavo", "serve", quantized(), "--port", "9", "--json", "--", "--seed", "a b"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        out, log = process.communicate()
    assert process.returncode == 7 and json.loads(out)["target"] == "NVIDIA A10G with vLLM 0.35.0"
    assert log.endswith(f"{process.pid} serve {quantized()} --host 127.0.0.1 --port 9 --seed a b\n")


def test_passed_flags_are_heeded_and_not_repeated(install, quantized):
    install("vllm-0.32.0+cpu")
    folder = str(quantized("qwen3"))
    assert "--kv-cache-memory-bytes" in prepare(folder, "::1", None, [], True).arguments
    own = ["--kv_cache_memory_bytes=64M", "-tp", "2"]
    assert prepare(folder, "::1", None, own, True).arguments == ["vllm", "serve", folder, "--host", "::1", *own]
    opened = prepare(folder, "0.0.0.0", None, [], True)
    assert not opened.defaults and "no-key" in [entry["id"] for entry in opened.findings]
    with pytest.raises(octavo.OctavoError, match="does not divide"):
        prepare(folder, "::1", None, ["-tp", "3"], True)


@pytest.mark.parametrize(("packages", "switch", "starts"), [([], "", 0), (["octavo-1"], "", 1), (["octavo-1"], "0", 0)])
def test_w8a16_on_a_cpu_needs_the_plugin(install, quantized, monkeypatch, packages, switch, starts):
    install("vllm-0.32.0+cpu", *packages)
    monkeypatch.setenv("OCTAVO_VLLM_PLUGIN", switch)
    assert octavo.check(quantized("qwen3", scheme="w8a16"), gpu="cpu")["starts"] == starts


def test_stock_int8_is_a_risk_only_without_vnni(quantized, monkeypatch):
    monkeypatch.setenv("OCTAVO_VLLM_PLUGIN", "0")
    for features, warnings in ({"avx2"}, ["cpu-saturation"]), ({"avx2", "avx512_vnni"}, []):
        cpu = hardware.Hardware("this CPU", "cpu", 16 << 30, features=frozenset(features))
        monkeypatch.setattr(hardware, "this_cpu", lambda cpu=cpu: cpu)
        assert damage.ids(octavo.check(quantized("qwen3"), gpu="cpu", vllm="0.32.0"), "warning") == warnings


def test_damage_is_refused_but_an_edited_template_is_not(install, cli, quantized, tmp_path, out):
    install("vllm-0.35.0", card="NVIDIA L4, 8.9, 23034 MiB")
    result = cli("serve", damage.damaged(quantized(), out, "nan-scale"))
    assert result.exit_code == 1 and "not finite" in result.stderr
    assert prepare(str(out), "::1", None, [], False).arguments
    edited = shutil.copytree(quantized(), tmp_path / "edited")
    (edited / "chat_template.jinja").write_text(f"{tiny.TEMPLATE} ")
    assert damage.ids(vars(prepare(str(edited), "::1", None, [], True)), "warning") == ["file-changed"]


@pytest.mark.parametrize(
    ("version", "on_cpu", "switch", "lines"),
    [("0.99.0", True, "", 1), ("0.32.0", True, "", 1), ("0.99.0", False, "", 0), ("0.99.0", True, "off", 0)],
)
def test_the_plugin_stands_down(monkeypatch, caplog, version, on_cpu, switch, lines):
    """This vLLM has none of the classes that the plugin extends."""
    platforms = SimpleNamespace(current_platform=SimpleNamespace(is_cpu=lambda: on_cpu))
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
    monkeypatch.setitem(os.environ, "OCTAVO_VLLM_PLUGIN", switch)
    vllm_plugin.register()
    assert [message.startswith("Octavo's kernels are off") for message in caplog.messages] == [True] * lines


def test_every_kind_of_parallelism_is_planned(install, quantized, tmp_path):
    install("vllm-0.35.0", card="NVIDIA L4, 8.9, 23034 MiB")
    folder = str(quantized("qwen3"))
    (tmp_path / "flags.yaml").write_text("data-parallel-size: 3\n")
    own = ["--pipeline-parallel=2", "--config", str(tmp_path / "flags.yaml")]
    launch = prepare(folder, "::1", None, own, True)
    assert launch.target.startswith("6 x ") and launch.arguments == ["vllm", "serve", folder, "--host", "::1", *own]
    with pytest.raises(octavo.OctavoError, match="needs routed experts"):
        prepare(folder, "::1", None, ["-ep"], True)
