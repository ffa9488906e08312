import shutil
from functools import cache

import pytest
import tiny
from hypothesis import settings
from typer.testing import CliRunner

import octavo
from octavo.cli.main import app

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """Gives the folder of a tiny model, which tests share and must not change."""
    return cache(lambda model_type="llama": tiny.save(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def quantized(original, tmp_path_factory):
    @cache
    def make(model_type="llama", **choices):
        out = tmp_path_factory.mktemp("quantized") / "out"
        octavo.quantize(original(model_type), out, octavo.Recipe(samples=6, **choices))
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
def cli():
    return lambda *arguments: CliRunner().invoke(app, [str(item) for item in arguments], catch_exceptions=False)
