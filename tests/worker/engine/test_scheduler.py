"""The engine over a model of integers, whose every token depends on all that its cache holds."""

import random
from array import array
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from protocol.frames import MAX_SEQUENCES, Generate
from worker.cache import store
from worker.cache.disk import tier
from worker.cache.disk.part import Part
from worker.cache.geometry import Footprint, Geometry
from worker.cache.store import Store
from worker.engine.engine import Engine
from worker.engine.grammar import Constraints
from worker.engine.speculation.guesses import Speculation
from worker.model.batch import Limits

PAGE = 4
VOCAB = 16
EOS = 0
FOOTPRINTS = {
    "full": Footprint(1),
    "sliding": Footprint(1, sliding=1, window=6),
    "only sliding": Footprint(0, sliding=1, window=9),
    "hybrid": Footprint(1, state=8),
    "only recurrent": Footprint(0, state=8),
    "everything": Footprint(1, sliding=1, window=5, state=8),
}


def say(footprint, full, window, state):
    seen = (
        tuple(full) if footprint.full else (),
        tuple(window[-footprint.window :]) if footprint.sliding else (),
        state if footprint.state else 0,
    )
    return hash(seen) % VOCAB


def fold(state, tokens):
    for token in tokens:
        state = hash((state, token))
    return state


def expected(footprint, request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(say(footprint, tokens, tokens, fold(0, tokens)))
        if tokens[-1] == EOS and not request.ignore_eos:
            break
    return tokens[len(request.prompt) :]


class IntegerRunner:
    vocab_size = VOCAB

    def __init__(self, footprint, max_tokens, packs, slots):
        self.footprint = footprint
        self.limits = Limits(4, max_tokens, 1 << 30, slots, packs)
        self.pools, self.states, self.history = ([], []), {}, {}
        self.prefilled = self.most_states = 0

    def reserve(self, capacity):
        for pool, count in zip(self.pools, capacity, strict=True):
            pool += [None] * (count * PAGE - len(pool))

    def _slot(self, table, position):
        assert table[position // PAGE] != 0, "the scratch page is nobody's"
        return table[position // PAGE] * PAGE + position % PAGE

    def _run(self, row, position, token):
        footprint, seen = self.footprint, [[], []]
        firsts = [0, max(0, position + 1 - footprint.window)]
        for kind, table in enumerate([row.pages, row.window_pages][: 1 + bool(footprint.sliding)]):
            table, pool = array("i", table), self.pools[kind]
            pool[self._slot(table, position)] = token
            seen[kind] = [pool[self._slot(table, at)] for at in range(firsts[kind], position + 1)]
        if footprint.state:
            self.states[row.slot] = fold(self.states[row.slot] if position else 0, [token])
            self.history[row.slot].append(self.states[row.slot])
        return say(footprint, *seen, self.states.get(row.slot))

    def forward(self, batch, sampled):
        self.reserve(batch.capacity)
        self.states.update((target, self.states[source]) for source, target in batch.copies)
        for slot in batch.freed:
            self.states.pop(slot, None)
        said = []
        for row in batch.rows:
            assert row.decodes or self.limits.packs or len(batch.rows) == 1
            tokens = [token if token >= 0 else sampled[~token].item() for token in row.tokens]
            self.history[row.slot] = []
            own = [self._run(row, *each) for each in enumerate(tokens, row.start)]
            said += own[row.count - row.logits :]
            self.prefilled += row.count - row.logits
            if row.snapshot:
                self.states[row.snapshot] = self.states[row.slot]
        self.most_states = max(self.most_states, len(self.states))
        return mx.array([[float(t == at) for at in range(VOCAB)] for t in said]) if said else None

    def rewind(self, kept):
        for each in kept if self.footprint.state else []:
            self.states[each.slot] = self.history[each.slot][each.count - 1]
            if each.snapshot:
                self.states[each.snapshot] = self.history[each.slot][each.snapshot_count - 1]

    def launch_early(self):
        pass

    launch = flush = launch_early


class IntegerTransfer:
    def __init__(self, runner):
        self.pools, self.states, self.reserve = runner.pools, runner.states, runner.reserve

    def describe(self):
        return ""

    def read_pages(self, pages, sliding):
        return np.array([self.pools[sliding][at * PAGE :][:PAGE] for at in pages], np.uint8)

    def write_pages(self, pages, rows, sliding):
        for page, row in zip(pages, rows, strict=True):
            self.pools[sliding][page * PAGE : (page + 1) * PAGE] = row.tolist()

    def read_state(self, slot):
        return np.array([[self.states[slot]]], np.int64).view(np.uint8)

    def write_state(self, slot, rows):
        self.states[slot] = rows.view(np.int64).item()


class Oracle:
    """Guesses up to a page ahead, and is right for a while."""

    def __init__(self, footprint, rng, _):
        self.footprint, self.rng = footprint, rng

    def guess(self, tokens):
        ahead = Generate(0, tokens[:], self.rng.randrange(PAGE), ignore_eos=True)
        return [t if self.rng.random() < 0.8 else 1 for t in expected(self.footprint, ahead)]

    def judged(self, tokens, accepted):
        pass

    def sibling(self):
        return self


class Rig:
    def __init__(
        self,
        footprint,
        pool_tokens,
        max_tokens=2048,
        packs=True,
        states=16,
        disk=None,
        speculation=None,
        slots=MAX_SEQUENCES,
        context=4000,
    ):
        pool = pool_tokens * (footprint.full + footprint.sliding)
        self.store = Store(Geometry.fit(footprint, context, pool, states * 8, PAGE))
        self.runner = IntegerRunner(footprint, max_tokens, packs, slots)
        part = disk and Part(IntegerTransfer(self.runner), footprint, "model", disk, 1 << 20, PAGE)
        self.disk_tier = disk and tier.DiskTier(self.store, part, None, 1 << 20, 3 * PAGE)
        constraints = Constraints(Path("no tokenizer"), VOCAB, [EOS])
        self.engine = Engine(
            self.runner,
            self.store,
            [EOS],
            self._take,
            0.1,
            constraints,
            self.disk_tier,
            speculation,
        )
        self.restored = 0
        self.replies, self.cached, self.finished = defaultdict(list), {}, []

    def _take(self, outputs):
        for output in outputs:
            assert output.id not in self.finished
            assert output.start == len(self.replies[output.id])
            assert output.finish != "error", output.error
            self.replies[output.id] += output.tokens
            self.cached[output.id] = output.cached
            self.restored += output.restored
            if output.finish:
                self.finished.append(output.id)

    def drain(self):
        for _ in range(20_000):
            if not self.engine.busy:
                return
            self.engine.step()
        pytest.fail("the engine is stuck")

    def ask(self, prompt, max_tokens=2, **fields):
        request = Generate(len(self.replies), prompt, max_tokens, ignore_eos=True, **fields)
        self.engine.add(request)
        self.drain()
        assert self.replies[request.id] == expected(self.runner.footprint, request)
        return self.cached[request.id]


def tokens(count, seed):
    return random.Random(seed).choices(range(1, VOCAB), k=count)


@pytest.mark.parametrize("kind", FOOTPRINTS)
def test_random_arrivals_cancels_and_evictions_give_right_replies_and_leak_nothing(kind, tmp_path):
    footprint, restored, accepted = FOOTPRINTS[kind], 0, 0
    for seed in range(24):
        rng = random.Random(seed)
        pool, sizes = rng.choice([16, 40, 80, 400]), (rng.choice([4, 2048]), seed % 5 > 0)
        how = {"pads": bool(footprint.state), "lookup": partial(Oracle, footprint, rng)}
        speculation = Speculation(depth=PAGE - 1, **how) if seed % 3 == 0 else None
        rig = Rig(footprint, pool, *sizes, 16, tmp_path if seed % 2 else None, speculation)
        for file in sorted(tmp_path.glob("*/*"))[seed::40]:
            file.write_bytes(b"damaged")
        context = min(70, rig.store.geometry.context)
        requests, cancelled, histories = [], set(), [tokens(70, 0)]
        for _ in range(60):
            if rng.random() < 0.5:
                start = rng.choice(histories)[: rng.randrange(context)]
                prompt = (start + tokens(rng.randint(1, 12), rng.random()))[: context - 1]
                request = Generate(
                    len(requests),
                    prompt,
                    rng.randint(1, context - len(prompt)),
                    ignore_eos=rng.random() < 0.5,
                    snapshots=rng.sample(range(len(prompt) + 3), rng.randint(0, 3)),
                )
                requests.append(request)
                histories.append(prompt + expected(footprint, request))
                rig.engine.add(request)
            elif requests and rng.random() < 0.3:
                cancelled.add(victim := rng.choice(requests[-6:]).id)
                rig.engine.cancel(victim)
            for _ in range(rng.randrange(3)):
                rig.engine.step()
            if rig.disk_tier and rng.random() < 0.3:
                rig.disk_tier._next_save = 0
                rig.engine.save()
                rig.disk_tier._files.wait()
        rig.drain()
        rig.engine.close()
        restored += rig.restored
        accepted += rig.engine.load().accepted

        for request in requests:
            whole, found = expected(footprint, request), rig.replies[request.id]
            assert found == (whole[: len(found)] if request.id in cancelled else whole), seed
        assert rig.runner.most_states <= 16
        assert len(rig.runner.states) == len(rig.store.snapshots) * bool(footprint.state)
        rig.store.snapshots.free_window_pages(rig.store.window_pages.total)
        for pages in (rig.store.pages, rig.store.window_pages):
            assert pages.used == 0
            assert sorted(pages.take(pages.total)) == list(range(1, pages.total + 1))
    assert restored
    assert accepted


@pytest.mark.parametrize("kind", FOOTPRINTS)
def test_requests_that_arrive_together_compute_their_prefix_once(kind):
    rig = Rig(FOOTPRINTS[kind], 4000, states=64)
    for n in range(8):
        rig.engine.add(Generate(n, [*tokens(400, 0), n + 1, *tokens(9, n)], 2))
    rig.drain()
    assert rig.runner.prefilled == 400 + 8 * 9


def test_a_stream_never_waits_for_both_a_larger_pool_and_a_prefill(monkeypatch):
    monkeypatch.setattr(store, "_MIN_GROWTH_BYTES", 0)
    rig = Rig(FOOTPRINTS["full"], 4000)
    rig.engine.add(Generate(0, tokens(1, 0), 100, ignore_eos=True))
    rig.engine.step()
    before = rig.store.capacities
    rig.engine.add(Generate(1, tokens(1000, 1), 1))
    rig.engine.step()
    assert rig.store.capacities > before
    assert (rig.runner.prefilled, len(rig.replies[0])) == (0, 1)
    rig.engine.step()
    assert rig.runner.prefilled


def test_a_recurrent_reply_makes_no_guess_before_it_has_a_state():
    footprint = FOOTPRINTS["hybrid"]
    guesser = SimpleNamespace(guess=lambda _: [1], judged=lambda *_: None)
    guesser.sibling = lambda: guesser
    rig = Rig(
        footprint, 400, packs=False, speculation=Speculation(depth=1, lookup=lambda _: guesser)
    )
    rig.ask(tokens(3, 0))  # With the pool grown, the longer prompt's chunk goes first.
    requests = [Generate(size, tokens(size, size), 6, ignore_eos=True) for size in (3, 1)]
    for request in requests:
        rig.engine.add(request)
    rig.drain()
    assert [rig.replies[each.id] for each in requests] == [expected(footprint, r) for r in requests]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    rig = Rig(FOOTPRINTS["full"], 104)
    old, new = tokens(41, 1), tokens(41, 2)
    for prompt in (new, old, new, tokens(37, 3)):
        rig.ask(prompt, 1)
    assert rig.ask(new, 1) == 40
    assert 0 < rig.ask(old, 1) < 40


@pytest.mark.parametrize("kind", FOOTPRINTS)
def test_one_off_short_requests_do_not_push_out_a_long_conversation(kind):
    rig = Rig(FOOTPRINTS[kind], 1200)
    conversation = tokens(601, 0)
    rig.ask(conversation)
    for n in range(60):
        rig.ask(tokens(50, n + 1))
    assert rig.ask([*conversation, 1, 2, 3]) == 600


def test_a_short_prompt_passes_a_long_one_but_cannot_starve_it():
    rig = Rig(FOOTPRINTS["full"], 4000, max_tokens=4)
    rig.engine.add(Generate(0, tokens(400, 0), 1))
    for n in range(1, 500):
        rig.engine.add(Generate(n, tokens(9, n), 3, ignore_eos=True))
        rig.engine.step()
        if 0 in rig.finished:
            break
    assert rig.finished[0] == 1
    assert 0 in rig.finished


def test_a_reply_streams_while_a_long_prompt_is_read():
    rig = Rig(FOOTPRINTS["full"], 4000, max_tokens=4)
    rig.engine.add(Generate(0, [1], 500, ignore_eos=True))
    rig.engine.step()
    rig.engine.add(Generate(1, tokens(200, 0), 1))
    while 1 not in rig.finished:
        rig.engine.step()
    assert len(rig.replies[0]) >= 200 // 4
