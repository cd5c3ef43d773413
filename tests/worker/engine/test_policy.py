"""The choice of depth, on made-up costs and a made-up clock."""

import random
from statistics import fmean, median

import pytest

from benchmarks.speculation.simulated import speed_up
from protocol.frames import Generate
from worker.cache.allocation import Allocation
from worker.engine.sequence import Sequence
from worker.engine.speculation.acceptance import Acceptance
from worker.engine.speculation.guesses import Speculation
from worker.engine.speculation.policy import Kind, Option, Policy, Size

DEPTHS = (0, 1, 2, 3, 4, 7)
SEEDS = range(10)


class Device:
    """`cost` is a step's time at each depth, in plain steps."""

    def __init__(self, cost, noise=0.05, resuming=0, seed=0):
        self.policy, self.acceptance = Policy(), Acceptance(0.7)
        self.cost, self.noise, self.rng, self.steps = cost, noise, random.Random(seed), 0
        self.resuming, self.guessed = resuming, False  # A plain step after guesses costs this more.

    def run(self, rate, tokens=4000, rows=1, context=lambda _: 0, plain=lambda _: 1):
        """The speed, as a multiple of that without guesses."""
        said, seconds, without = 0, 0, 0
        while said < tokens:
            size = Size.of(rows, context(said))
            expected = self.acceptance.expected(self.steps, max(DEPTHS))
            option = self.policy.choose(size, [Option(Kind(n), n, expected[n]) for n in DEPTHS])
            hits, depth = 0, option.kind.passes
            while hits < depth and self.rng.random() < rate:
                hits += 1
            took = plain(said) * self.cost(depth) * self.rng.lognormvariate(0, self.noise)
            resumes, self.guessed = self.guessed and not depth, bool(depth)
            took += plain(said) * self.resuming * resumes
            self.steps += 1
            self.acceptance.record(self.steps, depth, hits)
            self.policy.record(size, option, took, hits, usual=not resumes)
            without += plain(said) * (1 + hits)
            said, seconds = said + 1 + hits, seconds + took
        return without / seconds


def best(cost, rate):
    return max(sum(rate**at for at in range(1 + n)) / cost(n) for n in DEPTHS)


COSTS = {
    "nearly free": lambda n: 1 + 0.05 * n,
    "a quarter each": lambda n: 1 + 0.3 * n,
    "in full": lambda n: 1 + 1.2 * n,
    "a jump, and then flat": lambda n: 1 + bool(n) + 0.05 * n,
}


@pytest.mark.parametrize("rate", [0, 0.3, 0.5, 0.8, 0.95])
@pytest.mark.parametrize("name", COSTS)
def test_it_never_loses_and_comes_near_the_best_depth(name, rate):
    found = Device(COSTS[name]).run(rate)
    assert found > max(0.985, 0.9 * best(COSTS[name], rate))


def test_trials_pay_for_the_overlap_that_they_break():
    # Guessing only just loses here, so it is tried as often as the balance allows.
    assert Device(lambda n: 1 + 0.45 * n, resuming=1).run(0.3) > 0.99


@pytest.mark.parametrize("share", [0.2, 0.3, 0.4])
def test_steps_that_end_a_page_count_though_most_steps_do_not(share):
    # Guessing would gain a tenth at the usual step's time, and loses at the mean.
    rng = random.Random(1)
    usual = [sum(0.8**at for at in range(1 + n)) / 1.1 for n in range(1 + max(DEPTHS))]
    device = Device(lambda n: usual[n] * (1 + (rng.random() < share)) if n else 1)
    assert device.run(0.8) > 0.98  # Charging each step its kind's median gives 0.94 to 0.974.


def test_a_clear_gain_outlasts_a_device_that_slows_down():
    for seed in SEEDS:
        device = Device(COSTS["a quarter each"], seed=seed)
        device.run(0.8, tokens=500)
        assert device.run(0.8, tokens=1000, plain=lambda _: 3) > 0.9 * best(device.cost, 0.8)


def test_a_clear_gain_is_usually_taken_again_soon_after_a_slow_spell():
    rates = []
    for seed in SEEDS:
        device = Device(COSTS["a quarter each"], seed=seed)
        device.run(0.95, tokens=500)
        device.run(0.95, tokens=60, plain=lambda _: 4)
        rates.append(device.run(0.95, tokens=500))
    assert min(rates[0], median(rates)) > 0.75 * best(device.cost, 0.95)


def test_guessing_comes_back_after_a_slow_spell():
    for seed in SEEDS:
        device = Device(COSTS["a quarter each"], seed=seed)
        device.run(0.95, tokens=500)
        device.run(0.95, tokens=60, plain=lambda _: 4)
        assert device.run(0.95, tokens=1000) > 0.985
        assert device.run(0.95, tokens=500) > 0.75 * best(device.cost, 0.95)


@pytest.mark.parametrize("rows", [1, 2])
def test_hard_text_after_easy_text_leaves_no_long_debt(rows):
    for seed in SEEDS:
        device = Device(COSTS["nearly free"], seed=seed)
        device.run(0.9, tokens=1000)
        assert device.run(0, tokens=500) > 0.96  # It spends the 12 steps that it had saved.
        assert device.run(0.8, tokens=1500, rows=rows) > 1.5


def test_a_plain_step_that_has_become_a_little_faster_is_noticed():
    rates = []
    for seed in SEEDS:
        device = Device(COSTS["a quarter each"], noise=0.02, seed=seed)
        device.run(0.8, tokens=2000, plain=lambda _: 1.29)
        rates.append(device.run(0.2, tokens=1500))
    assert fmean(rates) > 0.97


def test_it_follows_text_that_becomes_easy_to_guess_and_hard_again():
    device = Device(COSTS["a quarter each"])
    rates = [device.run(rate) for rate in (0.05, 0.9, 0.05)]
    assert min(rates) > 0.985
    assert rates[1] > 0.85 * best(device.cost, 0.9)


def test_each_batch_size_has_its_own_depth():
    device = Device(COSTS["nearly free"])
    assert device.run(0.8) > 2.5
    device.cost = COSTS["in full"]
    assert device.run(0.8, rows=16) > 0.985
    device.cost = COSTS["nearly free"]
    assert device.run(0.8) > 2.5


def test_the_gain_that_it_reports_is_true_as_a_growing_context_slows_every_step():
    device = Device(COSTS["a quarter each"])
    true = device.run(0.8, context=lambda said: 10 * said, plain=lambda said: 1 + said / 4000)
    assert true > 0.93 * best(device.cost, 0.8)
    assert device.policy.plain_seconds / device.policy.seconds == pytest.approx(true, rel=0.1)


def test_it_stops_guessing_soon_after_plain_steps_have_become_faster():
    device = Device(COSTS["a quarter each"])
    device.run(0.8, plain=lambda _: 2)
    assert device.run(0.1) > 0.97


@pytest.mark.parametrize(("streams", "delays"), [(4, {0}), (5, set(range(8)))])
def test_after_many_refusals_a_copy_is_still_noticed_and_the_answer_holds(streams, delays):
    found = set()
    for idle in range(20, 28):
        speculation = Speculation()
        speculation.policy.choose = lambda _, options: options[-1]
        replies = [Sequence(Generate(at, [1, 2, 3, 4, 5], 99), at) for at in range(streams)]
        for reply in replies:
            reply.allocation = Allocation(1, has_sampled=True)
        assert not any(speculation.propose(replies) for _ in range(idle))
        replies[0].expect(0)
        replies[0].receive([1, 2, 3])
        found.add(next(step for step in range(99) if speculation.propose(replies)))
        assert speculation.propose(replies).copied == {replies[0]: [4, 5, 1]}
    assert found == delays


@pytest.mark.parametrize("name", ["27B", "35B-A3B"])
@pytest.mark.parametrize(("streams", "rate"), [(1, 0.8), (4, 0.8), (16, 0.8), (1, 0.3), (16, 0.3)])
def test_it_does_not_lose_on_a_simulated_mac(name, streams, rate):
    assert speed_up(name, streams, rate, tokens=600)[0] > 0.97
