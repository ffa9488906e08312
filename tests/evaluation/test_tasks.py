"""`eval --tasks`, with lm-eval's own command as the judge."""

import json
import random
import shutil
import statistics
import subprocess
import sys

import damage
import pytest
import tiny
import yaml

import octavo
from octavo import OctavoError
from octavo.evaluation import paired_scores

CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
TASKS = {
    "sums": CHOICE | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    "more_sums": CHOICE | {"metric_list": [{"metric": "acc"}], "num_fewshot": 1, "fewshot_split": "test"},
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3},
        "metric_list": [{"metric": "exact_match"}],
    },
    "prose": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "question",
        "metric_list": [{"metric": "byte_perplexity"}],
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tasks"), random.Random(0)
    rows = [
        {"question": f"{n} + {n % 7} is", "choices": [*map(str, rng.sample(range(10, 99), 4))], "answer": n % 4}
        for n in range(80)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(tmp_path_factory.mktemp("cache"))}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "question"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | task))
    group = {"group": "both", "task": ["sums", "more_sums"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


@pytest.mark.full
def test_the_originals_scores_are_lm_evals_own(cli, original, quantized, folder, tmp_path, out):
    coarse = damage.copy(quantized(scheme="fp8"), tmp_path / "coarse")
    tiny.edit_tensors(coarse, lambda found: found[f"{damage.LAYER}.weight_scale"].mul_(16))
    flags = "--base", original(), "--report", out, "--samples", 2, "--limit", 60, "--json"
    ran = cli("eval", coarse, "--tasks", folder, *flags)
    ours = {(one["name"], one["metric"]): one for one in json.loads(ran.stdout)["results"][0]["tasks"]["scores"]}

    command = [sys.executable, "-m", "lm_eval", "--model_args", f"pretrained={original()},dtype=float32"]
    command += ["--tasks", "both,written,prose", "--include_path", folder, "--limit", "60", "--device", "cpu"]
    subprocess.run([*command, "--batch_size", "8", "--output_path", tmp_path / "theirs"], check=True)
    theirs = json.loads(next((tmp_path / "theirs").rglob("results*.json")).read_text())["results"]
    assert set(ours) == {("both", "acc"), ("written", "exact_match"), ("prose", "byte_perplexity")}
    for (name, metric), score in ours.items():
        assert score["base_score"] == pytest.approx(theirs[name][f"{metric},none"], rel=1e-5)

    both, prose = ours["both", "acc"], ours["prose", "byte_perplexity"]
    assert both["count"] == 120 and both["flipped"] == (both["lost"] + both["gained"]) / 120 > 0
    assert both["score"] - both["base_score"] == pytest.approx((both["gained"] - both["lost"]) / 120)
    assert prose["recovery"] == prose["base_score"] / prose["score"] != 1 and prose["flipped"] is None
    assert f"| both | acc | 120 | {both['base_score']:.4f} | {both['score']:.4f} |" in (out / "README.md").read_text()


@pytest.mark.usefixtures("in_tmp_path")
def test_one_definition_and_several_checkpoints(cli, quantized, folder, tmp_path):
    copies = [shutil.copytree(quantized(scheme=scheme), tmp_path / scheme) for scheme in ("fp8", "w8a16")]
    ran = cli("eval", *copies, "--samples", 2, "--tasks", folder / "sums.yaml", "--limit", 8)
    rows = [line.split()[1:4] for line in ran.stdout.splitlines() if line.startswith("  sums")]
    assert rows == [[metric, name, "8"] for metric in ("acc", "acc_norm") for name in ("fp8", "w8a16")]


def test_the_error_bar_is_paired():
    before = [n % 3 > 0 for n in range(200)]
    after = [not right if n % 40 == 0 else right for n, right in enumerate(before)]
    found = paired_scores.score(
        "t", "acc", (statistics.mean(before), statistics.mean(after)), ([before], [after]), True
    )
    differences = [b - a for a, b in zip(before, after, strict=True)]
    assert found.error == pytest.approx(statistics.stdev(differences) / 200**0.5)
    assert (found.lost, found.gained, found.flipped) == (3, 2, 0.025)


def test_bad_tasks_are_refused_before_anything_is_measured(quantized, folder, tmp_path, out):
    shutil.copytree(quantized(), out)
    sums = (folder / "sums.yaml").read_text()
    (tmp_path / "lost.yaml").write_text(sums.replace("rows.jsonl", "absent.jsonl"))
    (tmp_path / "cut.yaml").write_text("task: [")
    (tmp_path / "unsafe.yaml").write_text(f"{sums}unsafe_code: true\n")
    cases = {"lost.yaml": "could not load", "cut.yaml": "could not load", "unsafe.yaml": "runs code"}
    for task, saying in [*((tmp_path / name, words) for name, words in cases.items()), ("mmluu", "mean 'mmlu'")]:
        with pytest.raises(OctavoError, match=saying):
            octavo.evaluate(out, tasks=task)
    assert (out / "octavo.json").read_bytes() == (quantized() / "octavo.json").read_bytes()
