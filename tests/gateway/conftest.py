"""One gateway for the whole run, with a random model and a puppet."""

import json

import pytest

from tests.support import dialects
from tests.support.gateway import Gateway
from tests.support.models import TEMPLATE, write_model
from tests.support.puppet import write_puppet

SCRIPTS = {
    "user": ["Hello", ",", " world", ","],
    "count": [" one tw", "o three", " four"],
    "split": ["A ", b"\xf0\x9f", b"\x8c", b"\xb1 grows"],
    "broken": ["before ", b"\xff", " after", b"\xe2\x82"],
    "lines": ["a\u2028b", "\x85c\n\nd"],
    "silent": [],
}

# Like many published templates, it takes a system message only at the start.
STRICT_TEMPLATE = (
    "{% for message in messages[1:] if message.role == 'system' %}"
    "{{ raise_exception('The system message must come first') }}"
    "{% endfor %}"
    "{{ preface }}"
) + TEMPLATE


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("tiny"), template=STRICT_TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.9, "top_k": 200}))
    return folder


@pytest.fixture(scope="session")
def puppet(tmp_path_factory):
    return write_puppet(tmp_path_factory.mktemp("puppet"), SCRIPTS, max_position_embeddings=600)


@pytest.fixture(scope="session")
def gateway(tiny, puppet):
    with Gateway(f"tiny={tiny}", f"puppet={puppet}", "--kv-memory", "64MB") as gateway:
        yield gateway
        assert "Traceback" not in gateway.log


@pytest.fixture(scope="session")
def agent_gateway(tmp_path_factory):
    """With a key, and one puppet that thinks and calls tools."""
    folder = dialects.write_scripted(tmp_path_factory.mktemp("agent"))
    with Gateway(f"org/agent={folder}", "--kv-memory", "64MB", api_key=dialects.KEY) as gateway:
        yield gateway
        assert "Traceback" not in gateway.log
