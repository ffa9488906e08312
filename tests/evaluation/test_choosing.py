"""Choosing among checkpoints: comparisons, limits for a build pipeline, local questions and `quantize --report`."""

import json
import shutil

import pytest
import tiny
import torch
from PIL import Image
from retrievers import classifier

import octavo
from octavo import OctavoError, Recipe
from octavo.benchmark import bench
from octavo.data import questions

CHOICES = ["red", "a {{ pale }} green", "blue"]


@pytest.fixture
def copies(quantized, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, scheme in {"coarse": "fp8", "fine": "w8a16", "twin": "w8a16"}.items():
        shutil.copytree(quantized(scheme=scheme), name)


@pytest.mark.usefixtures("copies")
def test_a_comparison_says_which_differences_are_significant(cli, tmp_path):
    before = tiny.snapshot(tmp_path / "fine")
    result = json.loads(cli("eval", "coarse", "fine", "twin", "--no-card", "--json").stdout)
    compared = result["comparison"]
    kls = {one["label"]: one["kl"] for one in result["results"]}
    assert {row["label"]: row["error"] for row in compared["checkpoints"]} == pytest.approx(kls)
    verdicts = {(pair["better"], pair["worse"]): pair["significant"] for pair in compared["differences"]}
    assert verdicts == {("fine", "twin"): False, ("fine", "coarse"): True, ("twin", "coarse"): True}
    assert Image.open(compared["plot"]).format == "PNG" and tiny.snapshot(tmp_path / "fine") == before
    printed = cli("eval", "coarse", "fine", "--samples", 4, "--report", "report").stdout
    assert "Significantly better than" in printed and "Wrote report/octavo-comparison.png" in printed
    # One sample says nothing about the noise.
    assert not octavo.evaluate(["coarse", "fine"], samples=1)["comparison"]["differences"][0]["significant"]


@pytest.mark.usefixtures("copies")
def test_a_limit_fails_only_the_checkpoint_that_misses_it(cli):
    coarse, fine = octavo.evaluate(["coarse", "fine"], samples=2)["results"]
    result = cli("eval", "coarse", "fine", "--samples", 2, "--max-kl", (coarse["kl"] + fine["kl"]) / 2)
    assert result.exit_code == 1
    assert [line.split()[0] for line in result.stdout.splitlines() if "--max-kl" in line] == ["FAILED", "Passed"]
    assert cli("eval", "fine", "--samples", 2, "--max-kl", 2 * fine["kl"], "--min-agreement", "50%").exit_code == 0
    for limit in 0.9, 90, "90%":
        [gate] = octavo.evaluate("fine", samples=2, min_recovery=limit)["results"][0]["gates"]
        assert (gate["limit"], gate["value"]) == (0.9, fine["base_perplexity"] / fine["perplexity"])


def test_limits_for_embedders_and_classifiers(quantized, tmp_path, out):
    embedders = [quantized("bert"), quantized("bert", scheme="w8a16")]
    assert octavo.evaluate(embedders, min_cosine=0.9, card=False)["comparison"]["measure"] == "1 - cosine similarity"
    assert not octavo.evaluate(embedders[0], min_cosine=1, card=False)["ok"]
    octavo.quantize(classifier(tmp_path / "source", num_labels=3), out, Recipe(scheme="w8a16"), verify=False)
    (text := tmp_path / "labelled.csv").write_text("text,label\n" + "".join(f"Text {n},{n % 3}\n" for n in range(9)))
    result = octavo.evaluate(out, text=text, min_recovery=0.5, min_agreement=0.5, max_kl=1e-20)
    assert [gate["passed"] for gate in result["results"][0]["gates"]] == [False, True, True]
    for checkpoint, limit, saying in [
        (embedders[0], {"max_kl": 0.1}, "no KL divergence. Use --min-cosine"),
        (embedders[0], {"min_recovery": 0.9}, "Add --retrieval"),
        (out, {"min_recovery": 0.9}, "expected answers or labels"),
        (out, {"min_cosine": 0.9}, "is for embedders"),
        (out, {"max_kl": float("nan")}, "a positive number"),
        (out, {"min_recovery": "most"}, "a share"),
        (out, {"plot": "plot.pdf"}, "Give a .png file"),
    ]:
        with pytest.raises(OctavoError, match=saying):
            octavo.evaluate(checkpoint, **limit)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"question": "Q", "choices": CHOICES, "answer": 2})),
        ("a.jsonl", json.dumps({"Question": "Q", "options": CHOICES, "answer": "blue"})),
        ("a.json", json.dumps([{"question": "Q", "options": dict(zip("ABC", CHOICES, strict=True)), "answer": "c"}])),
        ("a.jsonl", json.dumps({"question": "Q", "choices": {"text": CHOICES, "label": [*"123"]}, "answerKey": "3"})),
        ("a.csv", f"question,A,B,C,D,answer\r\nQ,{','.join(CHOICES)},,C\r\n,,,,,\r\n\r\n"),
    ],
)
def test_the_usual_forms_of_a_question(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8-sig")
    assert questions.read(tmp_path / name) == [{"question": "Q", "choices": CHOICES, "gold": 2}]


@pytest.mark.parametrize(
    ("records", "saying"),
    [
        ([], "holds no questions"),
        ([{"text": "Q"}], "Line 1 .* lacks a question"),
        ([{"question": "Q", "choices": CHOICES, "answer": 3}], "none of its choices"),
        ([{"question": "Q", "choices": "red", "answer": 0}], "no list of choices"),
        ([{"question": "Q", "answer": "A"}, {"question": "Q", "choices": CHOICES, "answer": 0}], "Line 2 .* differ"),
    ],
)
def test_bad_questions(tmp_path, records, saying):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(OctavoError, match=saying):
        questions.read(tmp_path / "a.jsonl")


@pytest.mark.usefixtures("timing_in_process")
def test_one_command_finishes_the_card(cli, original, tmp_path, out, monkeypatch):
    def likelihood(question, choice):
        ids = torch.tensor([tokenizer.encode(f"Question: {question}\nAnswer: {choice}")])
        by_token = tiny.logits(model, ids)[:-1].log_softmax(1).gather(1, ids[0, 1:, None])
        return by_token[-len(choice) - 1 :].sum()

    model, tokenizer, options = tiny.pretrained(original()), tiny.tokenizer(), ["ab", "cd", "ef"]
    asked = [{"question": f"{{{{ {n} }}}}?", "choices": options, "answer": options[n % 3]} for n in range(7)]
    right = [max(options, key=lambda choice: likelihood(one["question"], choice)) == one["answer"] for one in asked]
    (tmp_path / "quiz.json").write_text(json.dumps(asked))
    (tmp_path / "open.csv").write_text("question,answer\nWhy?,Because\n")
    monkeypatch.setattr(bench, "DEFAULT_LENGTH", 2)
    command = "quantize", original(), "-o", out, "--scheme", "w8a16", "--report"
    assert cli(*command, "--tasks", tmp_path / "absent.yaml", "--limit", 0).exit_code == 2 and not out.exists()

    tiny.write(tmp_path, {"theirs.yaml": "report: true\ntasks: [theirs]"})
    assert "can run code" in cli(*command[:-1], "--recipe", tmp_path / "theirs.yaml").stderr

    result = json.loads(
        cli(*command, "--tasks", tmp_path / "quiz.json", "--tasks", tmp_path / "open.csv", "--json").stdout
    )
    scores = {
        (score["name"], score["metric"]): score["base_score"]
        for score in result["eval"]["results"][0]["tasks"]["scores"]
    }
    assert scores["quiz.json", "acc"] == pytest.approx(sum(right) / 7) and scores["open.csv", "exact_match"] == 0
    assert result["ok"] and "Not measured" not in (out / "README.md").read_text()
