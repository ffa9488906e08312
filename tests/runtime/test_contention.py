"""The choice of threads, on a simulated machine."""

import pytest
import tiny
import torch

import octavo
from octavo.runtime import contention


def decode(monkeypatch, most, machine, seconds=20):
    """`machine` gives a step's seconds, cores and preemptions a second. Returns the threads of every step."""
    chooser, now, chosen = contention.ThreadChooser(most), contention.Usage(100, 0, 0), []
    monkeypatch.setattr(contention, "usage", lambda: now)
    monkeypatch.setattr(contention._native, "set_own_threads", lambda count: None)
    while now.seconds < 100 + seconds:
        taken, cores, rate = machine(chooser.threads, now.seconds - 100)
        now = contention.Usage(now.seconds + taken, now.cpu_seconds + cores * taken, now.preemptions + rate * taken)
        chosen.append(chooser.threads)
        chooser(None, None)
    return chosen


def with_free_cores(free):
    return lambda threads, _: (0.04 / threads, threads, 1) if threads <= free else (0.07, free + 0.5, 200)


@pytest.mark.parametrize(("most", "free"), [(2, 2), (2, 1), (16, 15), (16, 3)])
def test_it_settles_on_the_free_cores(monkeypatch, most, free):
    chosen = decode(monkeypatch, most, with_free_cores(free))
    assert chosen.count(free) > 0.95 * len(chosen)


def test_it_takes_the_cores_back(monkeypatch):
    chosen = decode(monkeypatch, 2, lambda threads, at: with_free_cores(1 + (at > 3))(threads, at))
    assert 1 in chosen and set(chosen[-300:]) == {2}


def test_fewer_threads_are_not_kept_if_they_are_slower(monkeypatch):
    chosen = decode(monkeypatch, 8, lambda threads, _: (0.08 / threads, threads / 2, 500))
    assert chosen.count(8) > 0.95 * len(chosen)


def test_brief_preemptions_take_no_thread_away():
    chooser = contention.ThreadChooser(2)
    chooser._steps = 4
    chooser._choose(contention.Usage(100, 0, 0), contention.Usage(100.1, 0.197, 8))
    assert chooser.threads == 2


def test_generate_restores_the_threads(quantized, monkeypatch):
    model, before, seen = octavo.load(quantized("llama")), torch.get_num_threads(), []
    monkeypatch.setattr(contention, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(contention.ThreadChooser, "_choose", lambda self, *_: setattr(self, "threads", before + 1))
    model.lm_head.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    model.generate(tiny.token_ids(5), max_new_tokens=4, eos_token_id=None)
    assert seen[0] == before == torch.get_num_threads() and seen[-1] == before + 1
