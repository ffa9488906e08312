"""The logs here are model-written, around messages from users' reports. `test_vllm_check.py` reads real ones."""

import gzip
import json
import subprocess
import sys
import time
import tracemalloc

import pytest
from damage import finding, ids
from hypothesis import given
from hypothesis import strategies as st
from vllm_logs import CORE, ECHO, ERROR, INFO, ROWS, WARNING, crash, traceback

import octavo
from octavo.benchmark import vllm_engine
from octavo.deploy.vllm import log_lines

LAUNCH = [
    f"{INFO}vLLM API server version 0.12.0",
    f"{INFO}Initializing a V1 LLM engine (v0.12.0) with config: model='x'",
]
ENGINE_READY = f"{INFO}init engine (profile, create kv cache, warmup model) took 9.1 seconds"
READY = "INFO:     Application startup complete."
STARTED = [*LAUNCH, ENGINE_READY, READY]
SERVED = 'INFO:     127.0.0.1:5123 - "POST /v1/completions HTTP/1.1" 200 OK'
DEAD = f"{ERROR}Engine core proc EngineCore_DP0 died unexpectedly, shutting down client."
GAIERROR = "socket.gaierror: [Errno -2] Name or service not known"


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
        (crash("ValueError: up's weight = 192 is not divisible by weight quantization block_n = 128."), "block-split"),
        (crash("ValueError: The quantization method modelopt is not supported for the current GPU."), "fp8-needs-card"),
        (crash("ValueError: Unknown ModelOpt quant algo: W8A8_SQ_PER_CHANNEL"), "modelopt-layout"),
        (crash("ValueError: To bypass, set `--allow-deprecated-quantization`."), "deprecated-format"),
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
    lines = [WARNING + mla] * 40 + [f"{WARNING}Using KV cache scaling factor 1.0 for fp8_e4m3."]
    lines.append(f"{WARNING.replace('core.py', 'other.py')}Unheard of")
    result = read([*lines, READY])
    assert result["ok"] and [entry["level"] for entry in result["findings"]] == ["warning", "unknown", "note"]
    assert "40 times) is harmless" in finding(result, "mla-warning")["message"]
    assert "is a risk" in finding(result, "kv-scales-missing")["message"]


def behind(prefix):
    return lambda number, line: prefix + line


WRAPPERS = {
    "none": behind(""),
    "clock": lambda number, line: f"[10:11:{number % 60:02}] {line}",
    "syslog": behind("Dec  5 10:00:00 box vllm: "),
    "journald": behind("2026-12-25T10:00:00+0000 box python3[812]: "),
    "quoted": behind("> "),
    "indented": behind("    "),
    "cat -n": lambda number, line: f"{number:6}\t{line}",
    "grep -n": lambda number, line: f"vllm.log{':-'[number % 2]}{number}{':-'[number % 2]}{line}",
    "kubectl": behind("[pod/vllm-0/server] "),
    "stern": behind("serving vllm server "),
    "containerd": lambda number, line: f"2026-12-25T10:00:00.{7**number % 1000}Z stderr F {line}",
    "ci": behind("test\tRun the server\t2026-12-25T10:00:00.1234567Z "),
    "slurm": behind(" 0: "),
    "torchrun": behind("[default0]:[rank0]: "),
    "ray": behind("\x1b[36m(RayWorkerWrapper pid=336, ip=10.0.0.2)\x1b[0m "),
    "launcher": behind("2026-12-25 10:00:00,123 - launcher - INFO - "),
    "docker": lambda number, line: json.dumps({"log": f"{line}\n", "stream": "stderr", "time": "2026-12-25T10:00:00Z"}),
    "journald's JSON": lambda number, line: json.dumps({"_PID": "812", "MESSAGE": line}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_prefix_changes_nothing(read, wrapper):
    def wrapped(lines):
        return read([WRAPPERS[wrapper](number, line) for number, line in enumerate(lines, 31)])

    result = wrapped([*STARTED, *traceback(GAIERROR)])
    [cause] = result["findings"]
    assert cause["message"] == f"Root cause (line 70, at vllm/part31.py:31, in run): {GAIERROR}."
    assert wrapped(crash(ROWS)) == read(crash(ROWS))
    assert ids(wrapped([*STARTED, "Segmentation fault (core dumped)"])) == ["segmentation-fault"]
    assert ids(wrapped([*STARTED, "Killed"])) == ["out-of-memory"]
    for last in f"{ERROR}The lease is lost", "CRITICAL:root:The lease is lost", "OSError: The lease is lost":
        assert "The lease is lost" in finding(wrapped([*STARTED, last]), "root-cause")["message"]
    assert wrapped([*STARTED, *traceback(GAIERROR, WARNING)]) == read(STARTED)


@given(st.text("abZé019 \t[]()<>|:-+*#$.\\/@=", max_size=30), st.sampled_from(" \t:|]"))
def test_a_prefix_that_nobody_listed(tmp_path_factory, prefix, separator):
    path = tmp_path_factory.getbasetemp() / "prefixed.log"
    path.write_text("\n".join(traceback(GAIERROR, prefix + separator)), encoding="utf-8")
    assert octavo.check(log=path)["findings"][0]["message"].endswith(f"in run): {GAIERROR}.")


@pytest.mark.parametrize(
    "error",
    [
        GAIERROR,
        "StopIteration",
        "subprocess.TimeoutExpired: Command 'nvcc' timed out after 5 seconds",
        "subprocess.CalledProcessError: Command 'gcc' returned non-zero exit status 1",
        "zmq.error.Again: Resource temporarily unavailable",
        "_queue.Empty",
        "load.<locals>.oops: no",
        "SystemExit: 3",
        "EOFError",
        "BrokenPipeError: [Errno 32] Broken pipe",
        "ExceptionGroup: two failed (2 sub-exceptions)",
    ],
)
def test_an_exception_of_any_name(read, error):
    result = read([*STARTED, *traceback(error)])
    assert result["outcome"] == "failed" and f"in run): {error}" in finding(result, "root-cause")["message"]


@pytest.mark.parametrize(
    ("program", "expected", "quoted"),
    [
        ("next(iter([]))", "root-cause", "StopIteration"),
        ("def (", "root-cause", "SyntaxError: invalid syntax"),
        (
            "import asyncio\nasync def fail(): raise TimeoutError('the inner one')\n"
            "async def main():\n async with asyncio.TaskGroup() as group: group.create_task(fail())\n"
            "asyncio.run(main())",
            "root-cause",
            "in fail): TimeoutError: the inner one",
        ),
        ("import signal; signal.raise_signal(signal.SIGSEGV)", "segmentation-fault", "Segmentation fault"),
        ("import signal; signal.raise_signal(signal.SIGILL)", "illegal-instruction", "Illegal instruction"),
        ("import signal; signal.raise_signal(signal.SIGBUS)", "bus-error", "Bus error"),
        ("import os; os.abort()", "aborted", "Aborted"),
        ("import signal; signal.raise_signal(signal.SIGKILL)", "out-of-memory", "Killed"),
    ],
)
@pytest.mark.parametrize("options", ["", "-X faulthandler"])
def test_what_python_and_the_shell_really_print(read, tmp_path, program, options, expected, quoted):
    (tmp_path / "serve.py").write_text(program)
    command = ["bash", "-c", f'ulimit -c 0; "$0" {options} serve.py; true', sys.executable]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    [cause] = read([*STARTED, printed])["findings"]
    assert cause["id"] == expected and quoted in cause["message"] and cause["remedy"]


def test_a_notebooks_traceback(read):
    lines = [
        "-" * 75,
        "gaierror                                  Traceback (most recent call last)",
        "Cell In[3], line 1",
        "----> 1 llm = LLM(model)",
        "",
        "File ~/env/site-packages/vllm/utils.py:281, in get_ip(host)",
        "    280 # Ask the resolver.",
        "--> 281 return resolve(host)",
        "",
        "gaierror: [Errno -2] Name or service not known",
    ]
    assert "(line 10, at vllm/utils.py:281, in get_ip): gaierror: [" in read(lines)["findings"][0]["message"]


def test_a_json_loggers_records(read):
    def record(level):
        return json.dumps({"levelname": level, "message": "No peer", "exc_info": "\n".join(traceback(GAIERROR))})

    assert GAIERROR in finding(read([READY, record("ERROR")]), "root-cause")["message"]
    assert read([READY, record("WARNING")])["ok"]


@pytest.mark.parametrize("kept", [1, 2, 3, 65])
@pytest.mark.parametrize("prefix", ["", "> ", CORE + ERROR])
def test_a_traceback_that_is_cut_off(read, prefix, kept):
    assert ids(read([*STARTED, *traceback(GAIERROR, prefix)[:kept]])) == ["cut-traceback"]


def test_a_traceback_that_has_lost_its_heading_or_its_indentation(read):
    lines = traceback(GAIERROR, code="raise")
    for damaged in lines[-5:], [line.strip() for line in lines], [part for line in lines for part in (line, "")]:
        assert f"in run): {GAIERROR}" in finding(read(damaged), "root-cause")["message"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("!!!!!!! Segfault encountered !!!!!!!", "segmentation-fault"),
        ("*** SIGSEGV received at time=1700000000 on cpu 3 ***", "segmentation-fault"),
        ("vllm.service: Main process exited, code=dumped, status=11/SEGV", "segmentation-fault"),
        ("Illegal instruction (core dumped)", "illegal-instruction"),
        ("zsh: illegal hardware instruction  vllm serve x", "illegal-instruction"),
        ("vllm-1 exited with code 132", "illegal-instruction"),
        ("srun: error: node3: task 0: Bus error", "bus-error"),
        ("terminate called after throwing an instance of 'c10::DistBackendError'", "aborted"),
        ("Fatal Python error: PyThreadState_Get: no current thread", "aborted"),
        ("kernel: Out of memory: Killed process 4242 (VLLM::EngineCor) total-vm:9kB", "out-of-memory"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.", "out-of-memory"),
        ("      Reason:       OOMKilled", "out-of-memory"),
        ("E1203 10:11:12.123000 77 torch/distributed/elastic/api.py:874] failed (exitcode: -9)", "out-of-memory"),
        (f"{ERROR}Worker proc VllmWorker-1 died unexpectedly (exit code: -9), shutting down", "out-of-memory"),
        (ECHO.replace("{}", "{'EngineCore_DP0': -11}"), "segmentation-fault"),
        (DEAD, "dead-worker"),
        (f"{ERROR}Worker VllmWorkerProcess pid 77 died, exit code: -15", "dead-worker"),
        (f"{WARNING}[shutdown] MPClient: engine core exited unexpectedly; starting cleanup", "dead-worker"),
        ("slurmstepd: error: *** JOB 7 ON node3 CANCELLED AT 2026-12-25T10:00:00 DUE TO TIME LIMIT ***", "time-limit"),
        ("srun: error: node3: task 0: Exited with exit code 1", "exit-status"),
        ("vllm.service: Main process exited, code=exited, status=1/FAILURE", "exit-status"),
        ("vllm-1 exited with code 1", "exit-status"),
        ("      Exit Code:    255", "exit-status"),
        ("vllm-0   0/1   CrashLoopBackOff   5 (2m ago)", "exit-status"),
        ("fish: Job 1, 'vllm serve m' terminated by signal SIGSEGV (Address boundary error)", "segmentation-fault"),
        ("free(): invalid pointer", "aborted"),
        ("double free or corruption (!prev)", "aborted"),
        ("Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x7f. Reason: Unknown.", "aborted"),
        ("thread '<unnamed>' panicked at src/lib.rs:1:1:", "aborted"),
        ("python: symbol lookup error: libx.so: undefined symbol: foo", "shared-library"),
    ],
)
def test_a_process_that_ends_badly(read, line, expected):
    for before in [], LAUNCH, STARTED:
        [cause] = read([*before, line])["findings"]
        assert (cause["id"], cause["level"]) == (expected, "error") and line[-20:].strip(" .") in cause["message"]


def test_the_first_failure_is_the_root_cause(read):
    after_exception = read([*traceback(GAIERROR), DEAD, "Aborted (core dumped)", "vllm-1 exited with code 1"])
    assert ids(after_exception) == ["root-cause", "aborted"]
    assert ids(read([*STARTED, DEAD, *traceback("TimeoutError: RPC call timed out")])) == ["dead-worker", "root-cause"]


def test_a_request_that_the_server_failed_is_shown(read):
    result = read([*STARTED, SERVED.replace("200 OK", "500 Internal Server Error")])
    assert "500 Internal" in finding(result, "other-error")["message"]


def test_a_restart_does_not_excuse_a_crash(read):
    for failure in traceback(GAIERROR), traceback(GAIERROR, ERROR), ["Killed"], [DEAD]:
        assert read([*STARTED, *failure, *STARTED, SERVED])["outcome"] == "failed"
    assert read([*STARTED, SERVED, *LAUNCH])["outcome"] == "not-started"


def test_an_error_that_the_server_outlives_is_shown(read, cli, tmp_path):
    refused = [*traceback("ValueError: The prompt is too long", ERROR), SERVED.replace("200 OK", "400 Bad Request")]
    result = read([*LAUNCH, f"{ERROR}No optional kernels", READY, *refused, *refused])
    assert result["ok"] and ids(result, "unknown") == ["other-error"] * 2
    printed = cli("check", "--log", tmp_path / "log").stdout
    assert printed.startswith("A start, but also errors") and "No optional kernels" in printed and "2 times" in printed
    crashed = read([*STARTED, *refused, f"{ERROR}The lease is lost", *traceback(GAIERROR)])
    assert GAIERROR in finding(crashed, "root-cause")["message"] and "The lease is lost" in str(crashed)


@pytest.mark.parametrize("noise", [f"{ERROR}Failed to import kernels. Error: No module", "ImportError: No module"])
def test_an_error_from_an_import_is_not_the_cause(read, noise):
    started = read([noise, *STARTED])
    assert started["ok"] and "No module" in finding(started, "other-error")["message"]
    assert GAIERROR in finding(read([noise, *LAUNCH, *traceback(GAIERROR)]), "root-cause")["message"]


def test_a_native_exception_is_quoted_with_its_message(read):
    lines = ["[rank0]:[E ProcessGroupNCCL.cpp:916] Watchdog gave up", "terminate called after throwing 'c10::Error'"]
    result = read([*STARTED, *lines, "  what():  CUDA error: misaligned address"])
    assert "misaligned address" in finding(result, "kernel-fault")["message"]
    assert "Watchdog gave up" in finding(result, "other-error")["message"]


def test_a_crash_after_thousands_of_errors(read):
    errors = [line for number in range(3000) for line in (f"{ERROR}KeyError: {number}", SERVED)]
    assert ids(read([*STARTED, *errors, *traceback(GAIERROR, ERROR)])) == ["root-cause"]


CHAIN = ["", "During handling of the above exception, another exception occurred:", ""]
PROMPT = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nValueError: ERROR: Segmentation fault'


@pytest.mark.parametrize(
    "ending",
    [
        [SERVED],
        traceback(GAIERROR, WARNING),
        traceback(GAIERROR, WARNING)[:9],
        traceback(GAIERROR, "[rank0]:W1203 10:11:12.123000 77 torch/_dynamo/convert_frame.py:1233] "),
        ["WARNING:urllib3:Retrying", *traceback(GAIERROR), *CHAIN, *traceback("OSError: no route")],
        ["Exception ignored in: <function LLM.__del__ at 0x7f>", *traceback("TypeError: not callable")],
        [*traceback("asyncio.exceptions.CancelledError"), *CHAIN, *traceback("KeyboardInterrupt")],
        [f"^C{INFO}Shutting down FastAPI HTTP server.", DEAD, *traceback("SystemExit"), "vllm-1 exited with code 0"],
        [f"{INFO}[shutdown] API server: shutdown triggered", *traceback("vllm.EngineDeadError: See above", ERROR)],
        ["vllm-1 exited with code 143"],
        ["slurmstepd: error: *** JOB 7 ON node3 CANCELLED AT 2026-12-25T10:00:00 ***"],
        ["Processed prompts: 100%|██████████| 4/4 [00:00<00:00, 10.58it/s]", DEAD],
        [f"{INFO}Received request cmpl-1: prompt: {PROMPT!r}, params: SamplingParams(n=1)"],
        [INFO + line for line in PROMPT.splitlines()],
        [f"Prompt: {PROMPT!r}, Generated text: ' The worker died unexpectedly: CUDA out of memory'"],
        [f"Prompt: {ERROR + LAUNCH[1]!r}"],
        [json.dumps({"prompt": PROMPT}), f"{INFO}Aborted request cmpl-1.", '"OOMKilled": false,'],
        ["/env/torch/cuda.py:9: UserWarning: No NVML: OSError: not found", '  File "a.py", line 1, in f', "    g()"],
    ],
)
def test_what_is_no_failure(read, cli, tmp_path, ending):
    assert read([*STARTED, *ending])["outcome"] == "started"
    printed = cli("check", "--log", tmp_path / "log")
    assert printed.exit_code == 0 and printed.stdout.startswith("No failure")


def test_a_warning_does_not_excuse_the_crash_after_it(read):
    lines = ["WARNING:urllib3:Retrying", "Traceback (most recent call last):", '  File "a.py", line 1, in <module>']
    assert ids(read([*STARTED, *lines, "    main()", GAIERROR])) == ["root-cause"]
    assert ids(read([*STARTED, f"{WARNING}Slow", *traceback(GAIERROR)])) == ["root-cause"]


@pytest.mark.parametrize(
    "lines",
    [
        [LAUNCH[1], ENGINE_READY],
        [LAUNCH[1], f"{INFO}Supported tasks: ['generate']"],
        ["Avg latency: 1.25 seconds"],
        ["Throughput: 3.10 requests/s, 1587.20 total tokens/s"],
        [f"{INFO}Engine 000: Avg prompt throughput: 0.0 tokens/s"],
        [SERVED],
    ],
)
def test_other_signs_of_a_start(read, lines):
    assert read(lines) | {"logged": {}} == {
        "ok": True,
        "outcome": "started",
        "engine": "vllm",
        "findings": [],
        "logged": {},
    }


@pytest.mark.parametrize(
    ("lines", "saying"),
    [
        (LAUNCH, "ends before vLLM has started, at 'Initializing a V1"),
        ([*LAUNCH, ENGINE_READY], "ends before vLLM has started, at 'init engine"),
        ([f"(APIServer pid=1) {INFO}non-default args: {{}}", CORE + ENGINE_READY], "ends before"),
        ([*LAUNCH, *traceback("KeyboardInterrupt: terminated")], "told to stop before it had started"),
    ],
)
def test_a_log_that_stops_before_a_start(read, cli, tmp_path, lines, saying):
    result = read(lines)
    assert not result["ok"] and result["outcome"] == "not-started" and saying in finding(result, "no-start")["message"]
    printed = cli("check", "--log", tmp_path / "log")
    assert printed.exit_code == 1 and printed.stdout.startswith("No sign of a start")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\n\n",
        b"Dear diary",
        b"Wait until it says Application startup complete.",
        b"* If it cannot read the file, it ends with exit status 2.",
        b"The server gave me ValueError: too long, and later a Segmentation fault\nMy laptop died unexpectedly.",
        b'{"model_type": "llama", "on_failure": "ERROR: stop"}',
        b"logging:\n  level: ERROR  # or CRITICAL\n",
        b"try:\n    serve()\nexcept ValueError:\n    raise RuntimeError('no')\n",
        b"\x7fELF\0\0\nValueError: a string in a library\nKilled\n",
        gzip.compress("\n".join(crash(ROWS)).encode(), mtime=0),
    ],
    ids=range(11),
)
def test_what_is_no_log(cli, tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    printed = cli("check", "--log", tmp_path / "log", "--json")
    result = json.loads(printed.stdout)
    assert printed.exit_code == 2 and not result["ok"] and result["outcome"] == "not-a-log"
    assert [finding["id"] for finding in octavo.check(log=tmp_path / "log")["findings"]] == ["not-a-log"]


def test_a_log_that_cannot_be_read(read, tmp_path, monkeypatch):
    with pytest.raises(octavo.OctavoError, match="no log"):
        octavo.check(log=tmp_path)
    monkeypatch.setattr(log_lines, "MAX_BYTES", 5)
    with pytest.raises(octavo.OctavoError, match="over the limit"):
        read(crash(ROWS))


@pytest.mark.parametrize(
    ("text", "status", "saying"),
    [("", -4, "SIGILL"), (LAUNCH[1], -9, "ran out of memory"), (LAUNCH[1], 3, "status 3"), (GAIERROR, 1, "status 1")],
)
def test_bench_falls_back_on_the_exit_status(tmp_path, text, status, saying):
    (tmp_path / "log").write_text(text)
    assert saying in vllm_engine._failure_message(vllm_engine._read_log(tmp_path / "log"), status)


@pytest.mark.parametrize(
    "run", [" ", "a", "a.", "A", "1", "(", "(pid=1) ", "File ", 'File "', "ERROR ", '{"', "─", "1:"]
)
def test_time_is_linear_in_a_lines_length(read, run):
    def seconds(length):
        ends = ["Error Traceback (most recent call last", 'File "a", line 1', "pid= File x"]
        lines = [READY, *[f"{run * (length // len(run))} {end}" for end in ends] * 10]
        times = []
        for _ in range(3):
            start = time.process_time()
            read(lines)
            times.append(time.process_time() - start)
        return min(times)

    # Sixteen times the length would take 256 times as long if it were quadratic.
    assert seconds(1920) < 50 * seconds(120)


def test_memory_does_not_grow_with_the_log(tmp_path):
    def peak(count):
        with (tmp_path / "log").open("w") as file:
            for number in range(count):
                name = "".join(chr(ord("a") + int(digit)) for digit in str(number))
                print(f"(Worker pid={number}) KeyError: {name}", ERROR + name, WARNING + name, sep="\n", file=file)
        tracemalloc.start()
        assert not octavo.check(log=tmp_path / "log")["ok"]
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(9000) < 1.3 * peak(3000)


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
