"""Guessing changes how soon tokens come, never which."""

import random
import time

import pytest

from benchmarks.sweep import build
from protocol.frames import Sampling, Thinking
from tests.support.engine import LocalEngine
from tests.support.models import EOS, write_tokenizer
from tests.support.reference import prompt, request
from tests.support.worker import Worker
from tests.worker.engine.test_grammar import GRAMMAR
from worker.engine.speculation.lookup import Lookup
from worker.engine.speculation.policy import PLAIN, Policy
from worker.model.paged import PagedRunner


def varied_requests():
    penalised = Sampling(2, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.4, seed=1)
    thinking = Thinking(9, "", [5, 6, 7], ["never said"])
    return [
        request(prompt(30), 50),
        request(prompt(7), 30, sampling=Sampling(3.0, seed=2), thinking=thinking),
        request(prompt(18), 30, sampling=penalised),
        request(prompt(5), 50, sampling=Sampling(1.0, seed=3), grammar=GRAMMAR, ignore_eos=False),
    ]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.tokens, ours.finish) == (theirs.tokens, theirs.finish)
        chosen = [logprobs.chosen for logprobs in theirs.logprobs]
        assert [logprobs.chosen for logprobs in ours.logprobs] == pytest.approx(chosen, abs=1e-3)


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOTSTOCK_HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("name", "bits"),
    [(name, None) for name in ("llama", "gpt_oss", "deepseek_v3", "qwen3_5", "mamba", "nemotron_h")]
    + [("llama", 8), ("qwen3_5", 4)],
)
def test_replies_are_the_same_with_guesses_right_and_wrong(tmp_path, monkeypatch, name, bits):
    write_tokenizer(folder := build.write(tmp_path / name, name))
    requests = varied_requests()
    plain = LocalEngine(folder, speculate="off", kv_bits=bits).generate(*requests)
    scripts = [asked.prompt + reply.tokens for asked, reply in zip(requests, plain, strict=True)]
    rng = random.Random(0)

    def guess(_, tokens):
        script = next(script for script in scripts if script[:5] == tokens[:5])
        ahead = script[len(tokens) :][: rng.choice([0, 3, 3, 15])]
        return [token if rng.random() < 0.9 else 5 for token in ahead]

    monkeypatch.setattr(Lookup, "guess", guess)
    local = LocalEngine(folder, draft_tokens=15, kv_bits=bits)
    assert_same(local.generate(*requests), plain)
    assert 30 < local.engine.load().accepted < local.engine.load().guessed


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5"])
def test_guesses_cross_pages_take_no_second_pass_and_leave_a_snapshot(tmp_path, monkeypatch, name):
    folder = build.write(tmp_path / name, name)
    local, passes, forward = LocalEngine(folder, draft_tokens=7), [], PagedRunner.forward
    monkeypatch.setattr(Lookup, "guess", lambda *_: [7, 7, 7, 7, 7, 8, 8])
    monkeypatch.setattr(PagedRunner, "forward", lambda *a: passes.extend(a[1].rows) or forward(*a))
    local.generate(request([7] * 21, 103, sampling=Sampling(logit_bias={7: 100})))
    assert [row.start for row in passes if row.start > 20] == [*range(21, 123, 6)]
    turn = request([7] * 121 + prompt(9), 4)
    (reply,) = local.generate(turn)
    assert reply.cached == 112
    assert_same([reply], LocalEngine(folder, speculate="off").generate(turn))


def test_a_rollback_is_timed_with_its_own_step(tmp_path, monkeypatch):
    local = LocalEngine(build.write(tmp_path / "model", "qwen3_5"), draft_tokens=2)
    now, timed = [1.0], set()
    rewind = PagedRunner.rewind

    def slowly(*args):
        now[0] += 1
        rewind(*args)

    def note(_, size, option, seconds, *rest):
        timed.add((option.kind == PLAIN, seconds))

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(PagedRunner, "rewind", slowly)
    monkeypatch.setattr(Policy, "record", note)
    monkeypatch.setattr(Lookup, "guess", lambda _, tokens: [8, 8] * (len(tokens) % 8 < 3))
    local.generate(request([7] * 21, 30, sampling=Sampling(logit_bias={7: 100})))
    assert timed == {(True, 0), (False, 1)}


@pytest.mark.parametrize("flags", [[], ["--speculate", "off"]])
def test_a_worker_guesses_by_default(llama, flags):
    with Worker(llama, *flags) as worker:
        (reply,) = worker.generate(request([7] * 20, 50, sampling=Sampling(logit_bias={7: 100})))
        assert reply.tokens == [7] * 50
        assert bool(worker.loads[-1].accepted) == (not flags)


def test_lookup_guesses_further_the_longer_a_copy_has_held():
    source, lookup = list(range(100, 200)), Lookup()
    guesses = [lookup.guess([*source, 1, *source[10 : 10 + copied]]) for copied in (2, 3, 8, 16)]
    assert guesses == [[], source[13:16], source[18:25], source[26:41]]


def test_lookup_stays_on_the_stretch_that_it_is_copying():
    source = [*range(100, 120), 1, 2, 3, 50, 51, 52, 1, 2, 3, 60, 61, 62]
    lookup = Lookup()
    assert lookup.guess([*source, 0, *source[17:20]]) == [1, 2, 3]
    assert lookup.guess([*source, 0, *source[17:23]]) == [50, 51, 52]


def test_lookup_goes_round_a_short_cycle():
    assert Lookup().guess([7] * 40) == [7] * 15
    assert Lookup().guess([1, 2, 3, 4] * 10) == ([1, 2, 3, 4] * 4)[:15]


def test_lookup_reads_a_long_prompt_over_several_steps_and_prefers_the_latest_match():
    filler = list(range(1000, 11000))
    old, lookup = [1, 2, 3, 4, 5, 6, *filler, 1, 2, 3], Lookup()
    guesses = [lookup.guess(old) for _ in range(10)]
    assert (guesses[0], guesses[-1]) == ([], [4, 5, 6])
    for gap in (0, 100, 5000):
        both, lookup = [1, 2, 3, 4, 5, 6, *filler[:gap], 1, 2, 3, 7, 8, 9, *filler[gap:]], Lookup()
        assert not any(lookup.guess(both) for _ in range(10))
        assert lookup.guess([*both, 1, 2, 3]) == [7, 8, 9]


def test_the_least_length_is_exact_with_guesses_and_after_a_resume(llama, monkeypatch):
    monkeypatch.setattr(Lookup, "guess", lambda *_: [7, 7, 7, 7, EOS, 7])
    local = LocalEngine(llama, draft_tokens=6)
    fields = {"sampling": Sampling(logit_bias={EOS: 100, 7: 50}), "ignore_eos": False}
    cases = [(least, done) for least in range(9, 16) for done in (0, 4, least)]
    replies = local.generate(
        *(request(prompt(5), 30, min_tokens=n, emitted=[7] * done, **fields) for n, done in cases)
    )
    assert [reply.tokens for reply in replies] == [[7] * (n - done) + [EOS] for n, done in cases]
    assert local.engine.load().accepted > 0
