"""The logs here are model-written, around messages from users' reports. `test_vllm_check.py` reads real ones."""

import pytest
from damage import finding, ids
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.deploy import logs

CORE = "(EngineCore_DP0 pid=4242) "
INFO, WARNING, ERROR = (f"{level} 12-03 10:11:12 [core.py:843] " for level in ("INFO", "WARNING", "ERROR"))
ROWS = "RuntimeError: self.size(0) needs to be greater than 16, but got 16"
ECHO = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"


def traceback(error, prefix="", code="return step(x)"):
    frames = [(f'  File "/env/site-packages/vllm/part{n}.py", line {n}, in run', f"    {code}") for n in range(32)]
    lines = ["Traceback (most recent call last):", *(line for frame in frames for line in frame), *error.splitlines()]
    return [prefix + line for line in lines]


def crash(error, **options):
    start = [
        f"{CORE}{INFO}Initializing a V1 LLM engine (v0.12.0) with config: model='x'",
        *traceback("ImportError: no optional kernels", CORE + WARNING),
        f"{CORE}{INFO}Model loading took 8.8021 GiB memory and 9.1 seconds",
        f"{CORE}{INFO}GPU KV cache size: 52,736 tokens",
    ]
    return [*start, *traceback(error, CORE + ERROR, **options), *traceback(error, CORE, **options), *traceback(ECHO)]


@pytest.fixture
def read(tmp_path):
    def run(lines, encoding="utf-8", end="\n"):
        (tmp_path / "log").write_bytes(end.join(lines).encode(encoding))
        return octavo.check(log=tmp_path / "log")

    return run


def test_the_cause_among_two_hundred_lines(read, cli, tmp_path):
    result = read(crash(ROWS))
    (cause,) = result["findings"]
    assert all(words in cause["message"] for words in (ROWS, "line 135, 2 times", "vllm/part31.py:31"))
    assert "--format compressed-tensors" in cause["command"]
    assert result["logged"] == {"vllm": "0.12.0", "weights_gib": 8.8021, "kv_tokens": 52736}
    printed = cli("check", "--log", tmp_path / "log")
    assert printed.exit_code == 1 and ROWS in printed.stdout


def test_logs_as_people_save_them(read):
    lines = crash(ROWS)
    clean = read(lines)
    assert read(lines, "utf-16", "\r\n") == read(lines, "utf-8-sig") == read([*lines, "caf\xe9"], "latin-1") == clean
    assert read([f"vllm-1  | 2026-01-02T03:04:05.678Z {line}" for line in lines]) == clean
    assert read([line.replace(CORE, f"\x1b[1;36m{CORE.strip()}\x1b[0;0m ") for line in lines]) == clean


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (crash("AssertionError: Supports only {mxfp,nvfp,int}4_w4a16 or fp8_w8a16"), "marlin-int8-experts"),
        (crash("AssertionError", code="assert self.group_size == -1"), "grouped-experts"),
        (crash("RuntimeError: capture_begin failed, error code is 507903"), "310p-graphs"),
        ([*crash("RuntimeError: ACL stream synchronize failed"), "EE1001: task not supported"], "310p-patch"),
        (["EZ9999: QuantBatchMatmulV3 aicore error, L0C conflict"], "310p-matmul"),
        (crash("ValidationError: 1 validation error\n  Value error, 9 is not divisible by 2"), "tensor-parallel"),
        (crash("KeyError: 'something new'"), "root-cause"),
        (traceback(ECHO), "cause-missing"),
    ],
)
def test_causes(read, lines, expected):
    assert ids(read(lines)) == [expected]


def test_two_workers_at_once(read):
    first, second = (traceback(f"KeyError: {rank}", f"(Worker_TP{rank} pid={rank}) {ERROR}") for rank in range(2))
    mixed = [line for pair in zip(first, [*second[:1] * 9, *second], strict=False) for line in pair]
    assert "part31.py:31, in run): KeyError: 0" in read(mixed)["findings"][0]["message"]


def test_noise_is_told_from_risk(read):
    mla = "compressed-tensors MLA support requires fp8 activations and weights in group 'group_0', but got"
    lines = [WARNING + mla] * 40 + [f"{WARNING}Using KV cache scaling factor 1.0 for fp8_e4m3.", f"{WARNING}Unheard of"]
    result = read(lines)
    assert result["ok"] and [one["level"] for one in result["findings"]] == ["warning", "unknown", "note"]
    assert "40 times) is harmless" in finding(result, "mla-warning")["message"]
    assert "is a risk" in finding(result, "kv-scales-missing")["message"]


@pytest.mark.parametrize(
    "prefix",
    [
        "Dec 25 10:00:00 box vllm[812]: ",
        "2026-12-25T10:00:00+0000 box python3[812]: ",
        "[pod/vllm-0/server] ",
        "2026-12-25T10:00:00.1Z stderr F ",
        "[2026-12-25 10:00:00] ",
        " 0: ",
        "[default0]:",
    ],
)
def test_what_supervisors_put_before_each_line(tmp_path, prefix):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 5, in f', "    g()", "ValueError: no"]
    (tmp_path / "log").write_text("".join(f"{prefix}{line}\n" for line in lines))
    [finding] = octavo.check(log=tmp_path / "log")["findings"]
    assert finding["message"] == "Root cause (line 4, at a.py:5, in f): ValueError: no."


def test_what_is_no_log(read, tmp_path, monkeypatch):
    assert ids(read([]), "unknown") == ids(read(["Dear diary"]), "unknown") == ["not-a-log"]
    with pytest.raises(octavo.OctavoError, match="no log"):
        octavo.check(log=tmp_path)
    monkeypatch.setattr(logs, "MAX_BYTES", 5)
    with pytest.raises(octavo.OctavoError, match="over the limit"):
        read(crash(ROWS))


@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=30), max_size=8), st.integers(0, 260))
def test_other_lines_do_not_hide_the_cause(tmp_path_factory, noise, place):
    lines, path = crash(ROWS), tmp_path_factory.getbasetemp() / "noisy.log"
    path.write_text("\n".join([*lines[:place], *noise, *lines[place:]]), encoding="utf-8")
    assert ids(octavo.check(log=path))[0] == "torchao-int-mm"


@pytest.mark.parametrize(("tokens", "explained"), [("72,896", True), ("274,242", False)])
def test_a_hybrids_two_figures(tmp_path, tokens, explained):
    lines = f"GPU KV cache size: {tokens} tokens", "Maximum concurrency for 262,144 tokens per request: 1.05x"
    (tmp_path / "log").write_text("".join(f"INFO 12-25 10:00:00 [utils.py:1] {line}\n" for line in lines))
    assert ("about 275,000 are usable" in str(octavo.check(log=tmp_path / "log")["findings"])) == explained
