"""The manual's commands run, its flags exist and its links lead somewhere. Tiny models stand in for the Hub's."""

import json
import re
import shlex
import shutil
from itertools import cycle
from pathlib import Path

import adapters
import multimodal
import pytest
import retrieval_set
import surface
import tiny
from retrievers import SENTIMENT, classifier

from octavo.benchmark import bench
from octavo.cli import conversation

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CARD = ROOT / "docs/smollm2/README.md"
# These need vLLM, a GPU or the Hub's data, or take minutes. Other tests run them where they can run.
ELSEWHERE = re.compile(r"octavo serve|--engine vllm|--device cuda|--tasks (?!questions)|--recipe examples/")
SLOW = "encoder-decoders.md", "vision-language-models.md"
BRIEF = {"bench": "--input-len 8 --output-len 2 --num-prompts 2 --repeats 1", "run": "--max-tokens 4"}


def page_name(page):
    return str(page.relative_to(ROOT))


pages = pytest.mark.parametrize("page", PAGES, ids=page_name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """Those in blocks of shell, and those that stand alone in a line of prose or a table."""
    lines = [line for block in blocks(page, "(?:sh|console)") for line in block.replace("\\\n", "").splitlines()]
    lines = [line.removeprefix("$ ") for line in lines] + re.findall(r"`(octavo \w+ [^`]+)`", page.read_text())
    return [line[line.index("octavo ") :] for line in lines if re.match(r"(torchrun .* -m )?octavo \w", line)]


@pages
def test_every_flag_exists(page):
    known = surface.describe()
    for command in commands(page):
        own = re.sub(r'"[^"]*"', "", command).partition(" -- ")[0].partition(" #")[0]
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", own)) <= known[" ".join(own.split()[:2])].keys(), command


def test_every_flag_is_in_the_manual():
    text = " ".join(page.read_text() for page in PAGES if page != CARD)
    flags = {flag for options in surface.describe().values() for flag in options if flag.startswith("--")}
    # A switch is described once, in one of its two forms.
    assert not {flag for flag in flags if not re.search(f"--(no-)?{flag[2:].removeprefix('no-')}\\b", text)} - {"--out"}


@pages
def test_every_link_leads_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page for page in PAGES[1:] if f"]({page_name(page)})" not in readme]


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, original, quantized):
    """A working folder with the files that the manual's commands name."""
    folder = tmp_path_factory.mktemp("workdir")
    tiny.add_merges(shutil.copytree(original(), folder / "MODEL"))
    for name in tiny.SMOLLM, "Qwen/Qwen3-8B":
        shutil.copytree(original(), folder / name)
    shutil.copytree(original("bert"), folder / "sentence-transformers/all-MiniLM-L6-v2")
    classifier(folder / "cross-encoder/ms-marco-MiniLM-L6-v2")
    classifier(folder / SENTIMENT, "distilbert", num_labels=2, initializer_range=0.15)
    multimodal.save_vision(folder / multimodal.SMOLVLM, "llava")
    multimodal.save_seq2seq(folder / multimodal.FLAN_T5, "t5")
    multimodal.save_seq2seq(folder / multimodal.WHISPER, "whisper")
    for number, name in enumerate(("photos", "held-out")):
        multimodal.picture(number).save(folder / f"{name}.png")
        multimodal.save_records(folder / f"{name}.jsonl", [{"image": f"{name}.png", "caption": "Noise."}])
    multimodal.save_records(folder / "summaries.jsonl", [{"source": "summarize: A long text.", "target": "Short."}])
    multimodal.save_records(folder / "calls.jsonl", [{"audio": "call.wav", "text": "Hello."}])
    multimodal.save_sound(folder / "call.wav")
    shutil.copy(original() / "config.json", folder / "Qwen3-8B.json")
    for name, checkpoint in {
        "smollm": quantized(),
        "CHECKPOINT": quantized(),
        "minilm-8bit": quantized("bert"),
    }.items():
        shutil.copytree(checkpoint, folder / name)
    shutil.copytree(quantized(scheme="fp8"), folder / "smollm-fp8")
    (folder / "notes").mkdir()
    for name in "chats.jsonl", "my-text.jsonl", "articles.jsonl", "notes/a.jsonl":
        (folder / name).write_text("".join(json.dumps({"text": f"Record {n} of {name}"}) + "\n" for n in range(8)))
    retrieval_set.write(folder / "scifact")
    (folder / "vllm.log").write_text(
        "INFO 12-25 10:00:00 [api_server.py:1] vLLM API server version 0.12.0\nINFO: Application startup complete.\n"
    )
    adapters.save(folder / tiny.SMOLLM, folder)[0].rename(folder / "my-adapter")
    shutil.copytree(original(), folder / "runs/checkpoint-500", ignore=shutil.ignore_patterns("tok*", "*.jinja"))
    theirs = "quant_stage:\n  quant_modifiers:\n    QuantizationModifier: {scheme: W8A8}\n"
    tiny.write(folder, {"their-checkpoint/recipe.yaml": theirs})
    (folder / "questions.jsonl").write_text(blocks(ROOT / "docs/how-to/measure.md", "json")[0])
    (folder / "recipe.yaml").write_text(blocks(ROOT / "docs/reference/recipes.md", "yaml")[0])
    return folder


# The example card's commands name a revision on the Hub. tests/card runs those of the cards that Octavo writes.
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.full] * (page.name in SLOW)) for page in PAGES if page != CARD],
    ids=page_name,
)
@pytest.mark.usefixtures("timing_in_process")
def test_the_commands_and_programs_run(page, workdir, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workdir, tmp_path / "workdir"))
    monkeypatch.setattr(bench, "DEFAULT_LENGTH", 2)
    typed = cycle(["Hello", ""])  # Each chat gets one line.
    monkeypatch.setattr(conversation, "_read", lambda _: next(typed))
    lines = [line.removeprefix("$ ") for block in blocks(page, "(?:sh|console)") for line in block.splitlines()]
    # A line with brackets is a summary of options, and what `plan` prints is for a real model.
    for line in lines:
        if not re.match(r"octavo [^[]+$", line) or ELSEWHERE.search(line):
            continue
        words = shlex.split(line, comments=True)[1:]
        if "Qwen3-8B" in words or (words[0] == "bench" and page.name != "tutorial.md"):
            continue
        if "-o" in words:
            shutil.rmtree(words[words.index("-o") + 1], ignore_errors=True)
        result = cli(*words, *BRIEF.get(words[0], "").split())
        assert result.exit_code == 0, (line, result.output)
    shutil.rmtree("smollm-fp8")
    for program in (block for block in blocks(page, "python") if "import octavo" in block):
        exec(program, {})
