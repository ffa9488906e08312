import gc
import os
import re
import shutil
import sys
from functools import cache

# Before torch and Triton read them. Only `-m gpu` sees a GPU, so that the other tests mean the same on every machine.
# xdist's workers have no such arguments, and inherit the environment instead.
wants_gpu = re.search(r" -m (real_)?gpu", " ".join(sys.argv)) and "--pretend-gpu" not in sys.argv
if not wants_gpu and "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

# As in the `octavo` command: at the default, the collector keeps scanning the objects of torch and transformers.
gc.set_threshold(50_000)

import pytest
import tiny
import torch
from huggingface_hub import constants, hf_api
from hypothesis import settings
from typer.testing import CliRunner

import octavo
from octavo.cli.main import app

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", action="store_true", help="run the GPU's tests on the one in support/pretend.py")


def pytest_configure(config):
    if config.option.pretend_gpu:
        import pretend

        pretend.install()


def pytest_runtest_setup(item):
    pretending = item.config.option.pretend_gpu and not item.get_closest_marker("real_gpu")
    if item.get_closest_marker("gpu") and not pretending and not torch.cuda.is_available():
        pytest.skip("Needs an NVIDIA GPU: make test-gpu")


@pytest.fixture(scope="session", autouse=True)
def own_locations(tmp_path_factory):
    """The paths of the tests' models are not remembered in the user's cache."""
    constants.HF_ASSETS_CACHE = os.environ["HF_ASSETS_CACHE"] = str(tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """Gives the folder of a tiny model, which tests share and must not change."""
    return cache(lambda model_type="llama": tiny.save(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def quantized(original, tmp_path_factory):
    @cache
    def make(model_type="llama", **choices):
        out = tmp_path_factory.mktemp("quantized") / "out"
        octavo.quantize(original(model_type), out, octavo.Recipe(samples=6, **choices), device="cpu")
        return out

    return make


@pytest.fixture
def source(original, tmp_path):
    """A tiny Llama that the test may damage."""
    return shutil.copytree(original(), tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """`eval` draws its comparison in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    return lambda *arguments: CliRunner().invoke(app, [str(item) for item in arguments], catch_exceptions=False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def make(*packages, card=None):
        (tmp_path / "bin").mkdir()
        for name in packages:
            (tmp_path / f"lib/python3.11/site-packages/{name}.dist-info").mkdir(parents=True)
        programs = {"vllm": 'echo "$$" "$@"; exit 7'} | ({"nvidia-smi": f"echo '{card}'"} if card else {})
        for name, text in programs.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / "bin" / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return make


@pytest.fixture
def timing_in_process(monkeypatch):
    """`bench` starts several Pythons, which takes half a minute. With this, its timing runs in the test's process."""
    from octavo.benchmark import builtin_engine, timing

    def run(request):
        events = []
        monkeypatch.setattr(timing, "_emit", lambda **event: events.append(event))
        with torch.inference_mode():
            timing.main(request, torch.device(request["device"]))
        return iter(events)

    monkeypatch.setattr(builtin_engine, "_run_timing", run)


@pytest.fixture
def use_hub(tmp_path, monkeypatch):
    """Points the Hub's client at a server on loopback, with an empty cache."""

    def use(server):
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", address)

    return use
