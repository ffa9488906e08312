"""Flags that are at odds with each other, or with the devices that the command is given."""

from functools import reduce

from octavo.checks.launch import containers, vllm_arguments
from octavo.checks.launch.draft import Draft, to_json
from octavo.checks.launch.invocation import Invocation
from octavo.checks.launch.plan_request import parallel_sizes, spans_machines
from octavo.checks.launch.shell_words import Word
from octavo.deploy.findings import Finding

# vLLM refuses the first without the second.
_NEEDS = {"--enable-log-outputs": "--enable-log-requests", "--enable-eplb": "--enable-expert-parallel"}


def repeats(draft: Draft, written: list[Word]) -> None:
    """`written` are the user's words, as opposed to those of corrections."""
    own = [argument for argument in draft.arguments if argument.flag and not argument.file]
    for name in dict.fromkeys(argument.name for argument in own):
        given = [argument for argument in own if argument.name == name]
        whole = [argument for argument in given if not argument.key]
        if len(whole) > 1 and "repeatable" not in draft.release.table[name][0].traits:
            differ = len({(argument.on, argument.value) for argument in whole}) > 1
            message = f"{name} is given {len(whole)} times, and only the last counts."
            draft.report("repeated-flag", "warning" if differ else "note", message, "Keep one.", corrected=True)
            for argument in whole[:-1]:
                draft.swap(argument)
        dotted = [argument for argument in given if argument.key]
        if whole and dotted and not draft.is_unknown(name):
            if any(argument.words[0] in written for argument in dotted):
                message = f"The dotted forms of {name} replace its JSON, and do not add to it."
                draft.report("repeated-flag", "warning", message, "Use one form.", corrected=True)
            draft.set(name, to_json(reduce(vllm_arguments.merged, map(vllm_arguments.as_object, whole[-1:] + dotted))))


def check(draft: Draft, tool_parser: str | None) -> None:
    """`tool_parser` is the one that suits the model, if that is known."""
    _tools(draft, tool_parser)
    for name, needed in _NEEDS.items():
        if draft.switch(name) and not draft.switch(needed):
            draft.require(Finding("flag-conflict", "error", f"{name} needs {needed}.", "Add it.", stops=True), needed)
    if draft.last("--lora-modules") and not draft.switch("--enable-lora"):
        message = "--lora-modules needs --enable-lora."
        draft.require(Finding("flag-conflict", "error", message, "Add it.", stops=True), "--enable-lora")
    tokens, requests = draft.number("--max-num-batched-tokens"), draft.number("--max-num-seqs")
    length = draft.number("--max-model-len")
    if tokens and requests and tokens < requests:
        message = f"--max-num-batched-tokens is {tokens:,}, which is under the {requests:,} of --max-num-seqs."
        draft.report(
            "flag-conflict", "error", message, "Raise it.", draft.set("--max-num-batched-tokens", str(requests))
        )
    if tokens and length and tokens < length and draft.switch("--enable-chunked-prefill") is False:
        message = f"Without chunked prefill, --max-num-batched-tokens must reach the {length:,} of --max-model-len."
        draft.report(
            "flag-conflict", "error", message, "Leave chunked prefill on.", draft.drop("--enable-chunked-prefill")
        )
    if draft.last("--kv-cache-memory-bytes") and draft.last("--gpu-memory-utilization"):
        message = "--kv-cache-memory-bytes sets the cache's size, so --gpu-memory-utilization does not."
        draft.report("flag-conflict", "note", message)
    speculation = draft.object("--speculative-config")
    if (
        speculation.get("method") == "ngram"
        and "num_speculative_tokens" not in speculation
        and not draft.last("--spec-tokens")
    ):
        message = "--speculative-config lacks num_speculative_tokens."
        draft.report("flag-conflict", "error", message, "Add that key, with a value such as 3.")


def _tools(draft: Draft, suitable: str | None) -> None:
    automatic, parser = draft.switch("--enable-auto-tool-choice"), draft.last("--tool-call-parser")
    if automatic and not parser:
        message = "--enable-auto-tool-choice needs --tool-call-parser."
        if suitable:
            finding = Finding("flag-conflict", "error", message, f"This model's is {suitable}.", stops=True)
            draft.require(finding, "--tool-call-parser", suitable)
        else:
            draft.report("flag-conflict", "unknown" if draft.is_open else "error", message, "Add the model's parser.")
    elif parser and automatic is None and not draft.is_open:
        message = 'Without --enable-auto-tool-choice, vLLM refuses requests whose tool_choice is "auto".'
        draft.require(Finding("flag-conflict", "warning", message, "Add it."), "--enable-auto-tool-choice")


def devices(draft: Draft, invocation: Invocation) -> None:
    names = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
    counts = [containers.count_ids(invocation.variables.get(name, "")) for name in names]
    counts += [
        invocation.container.devices if invocation.container else None,
        containers.count_ids(draft.text("--device-ids") or ""),
    ]
    given, sizes = min(filter(None, counts), default=None), parallel_sizes(draft)
    if not given or not sizes or spans_machines(draft):
        return
    needed = sizes.tp * sizes.pp * sizes.dp * (draft.number("--prefill-context-parallel-size") or 1)
    message = f"The parallel sizes take {needed} device{'s' * (needed > 1)}, and vLLM is given {given}."
    if needed > given:
        draft.report("device-count", "error", message, "Give it more devices, or lower --tensor-parallel-size.")
    elif needed < given and not draft.is_open:
        draft.report("device-count", "note", message, "To use them all, raise --tensor-parallel-size.")
