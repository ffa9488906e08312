"""The dialogue of `octavo run`: reading prompts, and showing answers as they arrive."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from octavo.checkpoint.composite import locate_original, with_tokenizer
from octavo.checkpoint.quant_config import is_quantized
from octavo.checkpoint.side_checks import has_tokenizer
from octavo.checkpoint.source import locate
from octavo.cli import printing
from octavo.display import text
from octavo.errors import OctavoError
from octavo.formats.opening import open_model
from octavo.kernels import dispatch
from octavo.models.model import Model
from octavo.runtime.chat import Chat, Sampling
from octavo.runtime.load import in_stored_dtype, open_checkpoint, require_memory
from octavo.util import devices
from octavo.util.progress import log

MAX_PROMPT_BYTES = 16 << 20


def hold(
    checkpoint: str,
    prompt: str | None,
    system: str | None,
    base: str | None,
    sampling: Sampling,
    device: str,
    as_json: bool,
) -> None:
    chosen = devices.choose(device)
    prompt = _read(sys.stdin.buffer.read) if prompt == "-" else prompt
    if prompt is not None and not prompt.strip():
        raise OctavoError("The prompt is empty. Give some text.")
    with devices.using(chosen), torch.no_grad():
        opened = open_checkpoint(locate(checkpoint), device=chosen)
        chats = [Chat(model, sampling, system) for model in (opened, *([_open_base(base, opened)] if base else []))]
        machine = {
            "device": devices.describe(chosen),
            "kernel": dispatch.kernel_name(chosen),
            "threads": dispatch.threads(),
        }
        log.info("Device: %(device)s. Kernel: %(kernel)s", machine)
        take_turn = partial(_take_turn, chats, as_json=as_json)
        if prompt is not None:
            result = take_turn(prompt)
        elif sys.stdin.isatty():
            result = {"turns": list(_typed_turns(take_turn, chats))}
        else:
            lines = iter(lambda: _read(sys.stdin.buffer.readline), "")
            result = {"turns": [take_turn(line.strip()) for line in lines if line.strip()]}
            if not result["turns"]:
                raise OctavoError("Standard input holds no prompt. Give one as an argument, or run this in a terminal.")
    if as_json:
        printing.print_json(result | machine)


def _open_base(name: str, checkpoint: Model) -> Model:
    source = locate_original(name)
    if is_quantized(source):
        return open_checkpoint(source, checkpoint.kind, checkpoint.device)
    source = source if has_tokenizer(source) else with_tokenizer(source, checkpoint.source)
    model = replace(open_model(source, checkpoint.kind), device=checkpoint.device)
    require_memory(model, "--base")
    return in_stored_dtype(model)


def _read(read: Callable[[int], bytes]) -> str:
    if len(data := read(MAX_PROMPT_BYTES + 1)) > MAX_PROMPT_BYTES:
        raise OctavoError(f"The prompt is over the limit of {MAX_PROMPT_BYTES >> 20} MiB. Shorten it.")
    return data.decode("utf-8-sig", "replace")


def _typed_turns(take_turn: Callable[[str], dict[str, Any]], chats: list[Chat]) -> Iterator[dict[str, Any]]:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` line editing and a history.
    log.info("Type a message. Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D ends the chat.")
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if sys.stdout.isatty() else "").strip()) != "/exit":
            if line == "/clear":
                for chat in chats:
                    chat.turns.clear()
            elif line:
                try:
                    yield take_turn(line)
                except KeyboardInterrupt:
                    log.info("\nStopped. That turn is forgotten.")
                except OctavoError as error:
                    log.warning("%s", error)


def _take_turn(chats: list[Chat], prompt: str, as_json: bool) -> dict[str, Any]:
    if as_json or chats[0].opened.kind == "classifier":
        results = [chat.answer(prompt, lambda _: None) for chat in chats]
        for chat, result in () if as_json else zip(chats, results, strict=True):
            rows = ([*list(row.values())[:-1], f"{row['score']:.4f}"] for row in result["labels"])
            text.print_rows(f"Labels of {_name(chat)}" if len(chats) > 1 else "Labels", rows)
    elif len(chats) > 1:
        results = _side_by_side(chats, prompt)
    else:
        results = [chats[0].answer(prompt, partial(print, end="", flush=True))]
        print(flush=True)
        log.info("%d tokens in %.1f s", results[0]["tokens"], results[0]["seconds"])
    return {"prompt": prompt, **results[0]} | ({"base": results[1]} if len(chats) > 1 else {})


def _side_by_side(chats: list[Chat], prompt: str) -> list[dict[str, Any]]:
    answers = [Text() for _ in chats]
    columns = (Column(Text(_name(chat)), ratio=1, overflow="fold") for chat in chats)
    table = Table(*columns, box=None, expand=True, padding=(0, 2, 0, 0))
    table.add_row(*answers)
    with Live(table, console=Console(), auto_refresh=False) as live:

        def emit(answer: Text, piece: str) -> None:
            answer.append(piece)
            live.refresh()

        results = [chat.answer(prompt, partial(emit, answer)) for chat, answer in zip(chats, answers, strict=True)]
    print(flush=True)
    return results


def _name(chat: Chat) -> str:
    return Path(chat.opened.source.name).name
