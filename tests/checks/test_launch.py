"""`check --command` and `--compose`. `test_vllm_flags.py` compares them with vLLM's own parser."""

import json
import shlex
import textwrap

import configs
import pytest
import yaml
from configs import AUTO_ROUND, QWEN3_8B, QWEN36_27B, QWEN36_35B, compressed
from damage import finding, ids
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import octavo
from octavo.checks.launch import flag_table, obsolete_flags
from octavo.cli.main import app
from octavo.deploy import target

IMAGE = "vllm/vllm-openai:v0.20.1"
YARN = '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs.save(tmp_path / "m", QWEN3_8B)


def serve(flags, vllm="0.32.0", **options):
    return octavo.check(command=f"vllm serve m {flags}", vllm=vllm, **options)


def corrected(result):
    return " ".join(shlex.split(result["command"])[3:])


@pytest.fixture
def compose(tmp_path):
    def run(text, *checkpoint, **options):
        (tmp_path / "compose.yaml").write_text(textwrap.dedent(text))
        return octavo.check(*checkpoint, compose=tmp_path / "compose.yaml", **options)

    return run


def test_the_compose_file_for_the_mixture_on_two_3090s(compose, tmp_path):
    configs.save(tmp_path / "int8", QWEN36_35B, AUTO_ROUND)
    text = """
        x-gpus: &gpus
          deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0", "1"]}]}}}
        services:
          chat: {image: "ghcr.io/open-webui/open-webui:main", command: "bash start.sh it's"}
          qwen:
            <<: *gpus
            image: vllm/vllm-openai:${TAG:-v0.20.1}
            volumes: ["./:/models:ro"]
            command: >
              /models/int8 --port ${PORT:-8000} --tensor-parallel-size 2 --dtype auto --max-model-len auto
              --quantization auto_round --gpu-memory-utilization 0.92 --swap-space 0 --max-num-seqs 1
              --max-num-batched-tokens 2048 --enable-prefix-caching --enable-chunked-prefill --language-model-only
              --disable-log-requests --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3
              --speculative-config '{"method":"mtp","num_speculative_tokens":3}'
    """
    result = compose(text, gpu="3090")
    assert ids(result) == ["obsolete-flag", "obsolete-flag", "marlin-int8-experts"] and not ids(result, "warning")
    assert result["uncorrected"] == ["marlin-int8-experts"] and result["starts"] is False
    assert result["target"] == "2 x RTX 3090 with vLLM 0.20.1" and len(result["launches"]) == 1
    assert (
        "--dtype auto, --gpu-memory-utilization 0.92, --enable-chunked" in finding(result, "default-flags")["message"]
    )
    options = {"tp": 2, "mtp": 3, "language_model_only": True, "vllm": "0.20.1"}
    planned = octavo.plan("int8", "3090", **options)
    assert (
        result["memory"]["fits"] and result["memory"]["weights_bytes_per_device"] == planned["weights_bytes_per_device"]
    )
    mended = yaml.safe_load(textwrap.dedent(text))
    kept = mended["services"]["qwen"]["command"].replace(" --swap-space 0", "").replace(" --disable-log-requests", "")
    assert yaml.safe_load(result["compose"]) == {"command": kept.strip()}
    mended["services"]["qwen"] |= yaml.safe_load(result["compose"])
    again = compose(yaml.safe_dump(mended), gpu="3090", vllm="0.23.0")
    assert again["ok"] and not again["changed"]


def test_the_container_on_four_310p_chips(tmp_path):
    folder = configs.save(tmp_path / "w8a16", QWEN36_27B)
    layers = {f"model.language_model.layers.0.mlp.{name}_proj.weight": "W8A16" for name in ("gate", "up", "down")}
    (folder / "quant_model_description.json").write_text(json.dumps({"model_quant_type": "W8A16", **layers}))
    devices = " ".join(f"--device /dev/davinci{name}" for name in (0, 1, 2, 3, "_manager"))
    start = f"docker run --rm {devices} -v $PWD/w8a16:/model quay.io/ascend/vllm-ascend:nightly-main-310p vllm serve"
    bare = f"{start} /model -tp 4 --max-model-len 262144 --gpu-memory-utilization 0.9"
    result = octavo.check(command=bare)
    assert ids(result) == ["dtype", "310p-graphs", "310p-prefix-caching", "310p-patch"]
    needed = "--dtype float16 --enforce-eager --no-enable-prefix-caching --quantization ascend"
    assert result["command"].startswith(f"{bare} {needed}") and result["uncorrected"] == ["310p-patch"]
    patched = octavo.check(command=result["command"], gpu="310P3-patched")
    assert patched["ok"] and patched["memory"]["fits"] and ids(patched, "warning") == ["310p-slower"]
    assert "device-count" in ids(octavo.check(command=bare.replace("-tp 4", "-tp 8")))
    assert "image" in ids(octavo.check(command=bare, gpu="910B"))


@pytest.mark.parametrize(
    ("flags", "errors", "mended"),
    [
        ("--max_model_len=32k -tp 2 -O3 -sc.method ngram -sc.num_speculative_tokens 2", [], None),
        ("--tensor-parallel 2", [], "--tensor-parallel-size 2"),
        ("--task embed --seed 1", ["obsolete-flag"], "--runner pooling --convert embed --seed 1"),
        ("--guided-decoding-backend=xgrammar", ["obsolete-flag"], "--structured-outputs-config.backend xgrammar"),
        ("--num-scheduler-steps 8 --device cuda --enable-reasoning", ["obsolete-flag"] * 3, ""),
        (
            """--rope-scaling '{"factor":2}' --hf-overrides '{"a":1}'""",
            ["obsolete-flag"],
            '--hf-overrides {"a":1,"rope_parameters":{"factor":2}}',
        ),
        ("--max-model-length 4096 --tp 2", ["unknown-flag"] * 2, "--max-model-len 4096 --tensor-parallel-size 2"),
        (
            "\u2014enforce-eager --no-chunked-prefill",
            ["unknown-flag"] * 2,
            "--enforce-eager --no-enable-chunked-prefill",
        ),
        ("--max-num 4", ["ambiguous-flag"], None),
        ("--dtype bf16 --max-model-len 32,768", ["invalid-value"] * 2, "--dtype bfloat16 --max-model-len 32768"),
        ("--gpu-memory-utilization 90", ["invalid-value"], "--gpu-memory-utilization 0.9"),
        ("--enable-prefix-caching False", ["invalid-value"], "--no-enable-prefix-caching"),
        ("--port --seed 1 2", ["stray-word", "missing-value"], None),
        ("--limit-mm-per-prompt image=4", ["invalid-json"], '--limit-mm-per-prompt {"image":4}'),
        ('--hf-overrides {"a": "b"}', ["invalid-json"], '--hf-overrides {"a":"b"}'),
        ("-cc.cudagraph_mod NONE", ["unknown-key"], '--compilation-config {"cudagraph_mode":"NONE"}'),
        ("--reasoning-parser deepseek-r1", ["unknown-parser"], "--reasoning-parser deepseek_r1"),
        ("--reasoning-parser mine --reasoning-parser-plugin mine.py", [], None),
        ("--enable-auto-tool-choice", ["flag-conflict"], "--enable-auto-tool-choice --tool-call-parser hermes"),
        ("--tool-call-parser mistral", [], "--tool-call-parser hermes --enable-auto-tool-choice"),
        ("--seed 1 --port 9 --seed 2", [], "--port 9 --seed 2"),
        ("--max-model-len 64k", ["context-too-long"], "--max-model-len 40960"),
        ("-q awq -ep --language-model-only", ["quantization", "no-experts"], ""),
        ("-sc.method mtp -sc.num_speculative_tokens 1", ["no-mtp-head"], ""),
        ("-tp 3", ["tensor-parallel"], None),
        ("-tp $N --enable-auto-tool-choice $MORE --tool-call-parser ${PARSER}", [], None),
    ],
)
def test_flags(flags, errors, mended):
    result = serve(flags)
    assert ids(result) == errors and result["changed"] == (mended is not None)
    if mended is None:
        assert result["command"] == f"vllm serve m {flags}"
    else:
        again = octavo.check(command=result["command"], vllm="0.32.0")
        assert corrected(result) == mended and again["ok"] and not again["changed"]


def test_the_release_decides():
    assert serve("--swap-space 4", "0.12.0")["ok"] and not serve("--swap-space 4", "0.20.1")["ok"]
    assert "0.17.0 or later" in finding(serve("--language-model-only", "0.14.0"), "newer-flag")["remedy"]
    # A patch release may have what the next minor release has.
    assert ids(serve("--language-model-only", "0.16.1"), "unknown") == ["newer-flag"]
    for release in "0.8.5", "0.99.0":
        result = serve("--brand-new 1 --dtype float8 --swap-space 4 --num-scheduler-steps 2", release)
        assert result["ok"] and "--brand-new 1 --dtype float8" in result["command"]
    nightly = octavo.check("m", command="docker run vllm/vllm-openai:nightly m --brand-new")
    assert ids(nightly, "unknown") == ["unknown-flag", "image-release"]


def test_the_table_covers_the_rules_and_the_replacements():
    minors = {int(release.split(".")[1]) for release in flag_table.releases()}
    assert minors >= set(range(12, int(target.NEWEST.split(".")[1]) + 1))
    newest = flag_table.table(flag_table.releases()[-1])
    for words in obsolete_flags.REPLACEMENTS.values():
        name, _, key = words.split()[0].partition(".")
        assert not key or not newest[name][0].keys or key in newest[name][0].keys, words


def test_yarn_extends_the_context_as_each_release_does():
    flags = f"""--max-model-len 131072 --hf-overrides '{{"rope_parameters":{YARN}}}'"""
    assert serve(flags, "0.20.1")["ok"]
    newer = serve(flags, "0.35.0")
    assert ids(newer) == ["context-too-long"] and octavo.check(command=newer["command"], vllm="0.35.0")["ok"]
    forced = octavo.check(command="VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve m --max-model-len 1m")
    assert ids(forced, "warning") == ["context-too-long"]


@pytest.mark.parametrize(
    ("name", "changes", "quantization", "flags", "gpu", "errors", "mended"),
    [
        ("a", {}, compressed("int"), "-q fp8", None, ["quantization"], ""),
        ("a", {"model_type": "gemma2"}, None, "--dtype half", None, ["dtype"], ""),
        ("a", {}, compressed("int"), "--dtype bfloat16 --max-model-len 1k", "T4", ["dtype"], "--dtype float16 "),
        ("a", {}, compressed("int"), "--kv-cache-dtype fp8 --max-model-len 1k", "T4", ["fp8-cache"], "--max-model"),
        ("a", {}, compressed("int"), "", "B200", ["int8-blackwell"], "--linear-backend triton"),
        ("a", {}, None, "--kv-cache-memory-bytes 1G", "L4", ["context-shortened"], "--kv-cache-memory-bytes 1G --max"),
        ("an-embedding", {}, None, "", None, ["pooling"], "--runner pooling"),
        ("a-reranker", {}, None, "", None, ["pooling"] * 2, '--runner pooling --hf-overrides {"architectures"'),
    ],
)
def test_against_the_model_and_the_card(tmp_path, name, changes, quantization, flags, gpu, errors, mended):
    configs.save(tmp_path / name, QWEN3_8B | changes, quantization)
    result = octavo.check(command=f"vllm serve {name} {flags}", gpu=gpu)
    assert ids(result) == errors and corrected(result).startswith(mended)
    again = octavo.check(command=result["command"], gpu=gpu)
    assert again["ok"] and not again["changed"]


def test_memory_follows_the_flags():
    def memory(flags):
        return serve(f"--max-model-len 8k {flags}", gpu="L4")["memory"]

    assert ids(serve("--gpu-memory-utilization 0.5", gpu="L4")) == ["weights-too-large"]
    assert memory("-pp 2")["weights_bytes_per_device"] < 0.6 * memory("")["weights_bytes_per_device"]
    assert memory("--kv-cache-dtype fp8")["kv_tokens"] == pytest.approx(2 * memory("")["kv_tokens"], rel=0.02)
    assert memory("-q fp8")["kv_tokens"] > 2 * memory("")["kv_tokens"]
    assert memory("--cpu-offload-gb 4") is None and memory("-tp $N") is None


@pytest.mark.parametrize(
    "form",
    [
        "$ A=1 B='x y' nohup /opt/bin/vllm serve m \\\n  --port 9{} \\\n  --seed 1 > log 2>&1 | tee x &",
        "```bash\n# Start it\nexport M=m; python3 -m vllm.entrypoints.openai.api_server --model $M{}\n```",
        f"sudo docker run -it --gpus '\"device=0\"' -e A --mount type=bind,src=./m,dst=/m {IMAGE} --model /m{{}}",
        f"""docker run --entrypoint bash -v "$(pwd)":/w -w /w {IMAGE} -lc "cd /w && vllm serve m{{}} --seed $S" """,
        "vllm serve m `\n --api-key <your-key>{} `\n --seed 1",
    ],
)
def test_a_pasted_command_is_corrected_where_it_stands(form):
    result = octavo.check(command=form.format(" --swap-space 4"), vllm="0.20.1")
    assert ids(result) == ["obsolete-flag"] and not ids(result, "warning") and result["format"] == "float"
    assert result["command"] == form.format("").strip().replace("<your-key>", '"${VLLM_API_KEY:?}"')


def test_faults_around_the_flags(compose, tmp_path):
    broken = octavo.check(command="vllm serve m \\ \n  --seed 1\n  --port 9 \\\n  # --dtype half \\\n  -tp 2\nls -l")
    assert ids(broken, "warning") == ["line-break"]
    assert broken["command"] == "vllm serve m \\\n  --seed 1 \\\n  --port 9 \\\n  -tp 2\nls -l"
    twice = octavo.check("m", command=f"docker run {IMAGE} vllm serve m --seed 1")
    assert ids(twice) == ["entrypoint"] and twice["command"] == f"docker run {IMAGE} m --seed 1"
    assert ids(octavo.check(command="CUDA_VISIBLE_DEVICES=3 vllm serve m -tp 2")) == ["device-count"]
    (tmp_path / "flags.yaml").write_text("max-model-len: 99999\nswap_space: 4\nenforce-eager: true\n")
    filed = serve("--config flags.yaml")
    assert "--swap-space in flags.yaml" in finding(filed, "obsolete-flag")["message"]
    assert corrected(filed) == "--config flags.yaml --max-model-len 40960" and filed["uncorrected"] == ["obsolete-flag"]


def test_a_model_that_is_not_here_leaves_the_flags_checked():
    result = octavo.check(command=f"docker run {IMAGE} /models/gone --max-model-length 9", gpu="3090")
    assert ids(result) == ["unknown-flag"] and result["memory"] is None and result["checkpoint"] is None
    assert "/models/gone" in finding(result, "unchecked")["message"]
    assert octavo.check("m/config.json", command="vllm serve $MODEL", gpu="H100")["memory"]["fits"]


@pytest.mark.parametrize(
    ("service", "errors", "mended"),
    [
        (
            "command: [m, --gpu-memory-utilization, 0.90, --served-model-name, no, --swap-space, 4, '--seed 1']",
            ["obsolete-flag", "joined-words"],
            {"command": ["m", "--gpu-memory-utilization", "0.90", "--served-model-name", "no", "--seed", "1"]},
        ),
        ("command: m \\ --seed 1", ["line-break"], {"command": "m --seed 1"}),
        (
            "entrypoint: [vllm, serve, m, --task, auto]\n    command: --seed 1",
            ["obsolete-flag"],
            {"entrypoint": ["vllm", "serve", "m"], "command": "--seed 1"},
        ),
        (
            """entrypoint: []\n    command: bash -c "pip list && vllm serve m --task auto --port $$PORT" """,
            ["obsolete-flag"],
            {"command": 'bash -c "pip list && vllm serve m --port $$PORT"'},
        ),
        (
            """entrypoint: [bash, -c, 'exec vllm serve "$$@"', --]\n    command: [m, --tp, "${N:-2}"]""",
            ["unknown-flag"],
            {"command": ["m", "--tensor-parallel-size", "${N:-2}"]},
        ),
        ("command: m -tp 2\n    gpus: [{count: 1}]", ["device-count"], {"command": "m -tp 2"}),
    ],
)
def test_forms_of_a_service(compose, service, errors, mended):
    result = compose(f"services:\n  a:\n    image: {IMAGE}\n    {service}\n", "m")
    assert ids(result) == errors and yaml.safe_load(result["compose"]) == mended


def test_each_service_has_its_verdict_and_one_error_fails_the_file(cli, tmp_path):
    services = {"good": {"image": IMAGE, "command": "m"}, "bad": {"extends": "good", "command": "m --task auto"}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"services": services}, sort_keys=False))
    result = cli("check", "m", "--compose", "c.yaml", "--gpu", "H100")
    assert result.exit_code == 1 and "Passed: the service good" in result.stdout
    assert "Failed: the service bad" in result.stdout and result.stdout.endswith("    command: m\n")
    pasted = CliRunner().invoke(app, ["check", "--command", "-"], input="vllm serve m \\\r\n --seed 1\r\n")
    assert pasted.exit_code == 0 and "Passed" in pasted.stdout


def test_the_commands_that_plan_writes_pass(tmp_path):
    configs.save(tmp_path / "hybrid", QWEN36_35B, AUTO_ROUND)
    for vllm in "0.23.0", target.NEWEST:
        options = {"tp": 2, "mtp": 3, "language_model_only": True, "compose": "c.yaml", "overwrite": True}
        planned = octavo.plan("hybrid", "3090", vllm=vllm, **options)
        for given_as in {"command": planned["command"], "vllm": vllm}, {"compose": "c.yaml"}:
            result = octavo.check(gpu="3090", **given_as)
            assert result["ok"] and result["memory"]["fits"] and not result["changed"]


@pytest.mark.parametrize(
    "command",
    [
        "HF_TOKEN=hunter2 vllm serve m --api-key hunter2 hunter2 --hf_token=hunter2 --task auto",
        "vllm serve m --api-k hunter2 --apikey hunter2 --api-kye=hunter2 --hf-token hunter2 hunter2",
        "K='hunter2'; vllm serve m --api-key $K --hf-token ${T:-hunter2} && curl -H 'Authorization: Bearer hunter2'",
        f"""docker run -e "VLLM_API_KEY=hunter2" --entrypoint sh {IMAGE} -c 'vllm serve m --api-key "hunter2"'""",
        """vllm serve s3://me:hunter2@host/m --model-loader-extra-config '{"aws_secret_access_key": "hunter2"}'""",
        "vllm serve m --additional-config.password hunter2 '--api-key hunter2'",
    ],
)
def test_no_secret_is_printed(compose, command):
    assert "hunter2" not in json.dumps(octavo.check(command=command))
    service = {"entrypoint": ["bash", "-c"], "command": [command.replace("$", "$$")]}
    assert "hunter2" not in json.dumps(compose(yaml.safe_dump({"services": {"a": service}})))


def test_nothing_is_run(tmp_path):
    result = octavo.check(command="touch a; vllm serve m --seed $(touch b) `touch c` > d")
    assert result["ok"] and [path.name for path in tmp_path.iterdir()] == ["m"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "aliases"),
        ("services: &a {b: *a}", "aliases"),
        ("[" * 5000, "nested more than 32"),
        ("#" * 300_000, "256 KiB"),
        ("services: {a: {command: 'hunter2}}", "line 1"),
        ("services: {a: {image: vllm, command: [m, {b: c}]}}", "list of strings"),
        ("services: {a: {image: redis}}", "No service"),
        ("services: {a: {image: x, command: python -m sglang.launch_server --model-path m}}", "SGLang"),
        ("", "no `services`"),
    ],
    ids=range(9),
)
def test_bad_files(compose, text, cause):
    with pytest.raises(octavo.OctavoError, match=cause) as raised:
        compose(text)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"command": "sglang serve --model-path m"}, "SGLang"),
        ({"command": "ls"}, "does not start"),
        ({"command": "vllm serve m\n--x 'a"}, "line 2"),
        ({"command": "vllm serve m " + "a" * 40_000}, "32 KiB"),
        ({"command": "vllm serve m", "tp": 2}, "own flags"),
        ({"command": "vllm serve m", "log": "a"}, "separate"),
        ({"compose": "absent.yaml"}, "no file"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(octavo.OctavoError, match=cause):
        octavo.check(**options)


PIECES = """--task -tp --max-model-len --gpu-memory-utilization -sc -sc.method --hf-overrides --config --api-key --model
--enforce-eager --served-model-name -O -q --dtype= --rope-scaling --hf-overrides.rope_parameters.factor mtp 0 2 -1 nan
1e99 auto true { } {} [] '{"a":1}' '{"method":[]}' $X ${X:-1} "" ' \\ # ; -- - m""".split()  # noqa: SIM905


@given(st.lists(st.sampled_from([*PIECES, "\n"]), max_size=8))
def test_any_words_get_a_result_or_a_refusal(tmp_path_factory, words):
    model = configs.save(tmp_path_factory.getbasetemp() / "launched", QWEN3_8B)
    try:
        result = octavo.check(model, command=" ".join(["vllm serve", *words]), gpu="L4")
    except octavo.OctavoError as error:
        assert "quote" in str(error) or "no model" in str(error)
    else:
        assert result["command"].startswith("vllm serve") and "\0" not in str(result["findings"])
