"""What stock mlx-lm says, to compare replies with."""

import itertools
import random

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from protocol.frames import Generate

_ids = itertools.count(1)


def prompt(length, seed=None):
    """Random tokens; without a seed, ones that no earlier call gave."""
    rng = random.Random(f"fresh {next(_ids)}" if seed is None else seed)
    return [rng.randrange(256) for _ in range(length)]


def request(tokens, max_tokens=8, **fields):
    return Generate(next(_ids), tokens, max_tokens, **{"logprobs": 3, "ignore_eos": True} | fields)


class Reference:
    def __init__(self, folder):
        self.model, _ = load_model(folder)

    def steps(self, tokens, count):
        return list(generate_step(mx.array(tokens), self.model, max_tokens=count))

    def check(self, asked, reply):
        """The greedy reply and its logprobs are those of the same request run cold and alone."""
        expected = self.steps(asked.prompt, asked.max_tokens)[len(asked.emitted) :]
        assert reply.tokens == [token for token, _ in expected]
        for found, (token, logprobs) in zip(reply.logprobs, expected, strict=True):
            assert found.chosen == pytest.approx(logprobs[token].item(), abs=1e-3)
            top = sorted(logprobs.tolist(), reverse=True)[: asked.logprobs]
            assert [value for _, value in found.top] == pytest.approx(top, abs=1e-3)
            assert [logprobs[at].item() for at, _ in found.top] == pytest.approx(top, abs=1e-3)

    def check_all(self, requests, replies):
        for asked, reply in zip(requests, replies, strict=True):
            self.check(asked, reply)
