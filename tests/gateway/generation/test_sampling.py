import pytest

from gateway.generation.sampling import SamplingOptions, resolve
from protocol.frames import Sampling


@pytest.mark.parametrize(
    ("asked", "config", "expected"),
    [
        ({}, {}, Sampling(temperature=1)),
        ({}, {"temperature": 0.6, "top_k": 20}, Sampling(temperature=0.6, top_k=20)),
        ({"temperature": 0, "top_k": -1}, {"temperature": 0.6, "top_k": 20}, Sampling()),
        ({}, {"do_sample": False, "temperature": 0.6}, Sampling(temperature=0)),
        ({"temperature": 0.5}, {"do_sample": False}, Sampling(temperature=0.5)),
        ({}, {"temperature": "hot", "top_p": 0.9, "top_k": None}, Sampling(1, top_p=0.9)),
    ],
)
def test_the_request_beats_the_models_usable_defaults(asked, config, expected):
    assert resolve(SamplingOptions(**asked), config, vocab_size=100) == expected
