import asyncio

import pytest

from gateway.errors import Invalid
from gateway.generation.fetch import fetch, is_public
from tests.support.web import serving

NOT_PUBLIC = (
    "127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 "
    "255.255.255.255 :: ::1 fe80::1%en0 fc00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::10.0.0.1 "
    "64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"
)


def test_only_public_addresses_pass():  # no connection is made
    assert [address for address in NOT_PUBLIC.split() if is_public(address)] == []
    assert all(map(is_public, ["8.8.8.8", "2606:4700::1111", "64:ff9b::8.8.8.8"]))


@pytest.fixture
def web():
    with serving(b"pixels") as found:
        yield found


def test_an_allowed_url_is_fetched_through_redirects(web):
    url, asked = web
    assert asyncio.run(fetch(f"{url}/to/{url}/picture", 100, lambda _: True)) == b"pixels"
    assert asked[-1] == (url.removeprefix("http://"), "/picture")


def test_each_redirect_is_checked_before_it_is_followed(web):
    url, asked = web
    verdicts = iter([True, False])
    with pytest.raises(Invalid, match="not public"):
        asyncio.run(fetch(f"{url}/to/{url}/picture", 100, lambda _: next(verdicts)))
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/picture", "over the 3 B"),
        ("/missing", "answered 404"),
        ("/loop", "more than 5 times"),
        (f"/to/file://{__file__}", "only http and https"),
    ],
    ids=["large", "missing", "loop", "file"],
)
def test_what_goes_wrong_is_the_clients_error(web, path, words):
    with pytest.raises(Invalid, match=words):
        asyncio.run(fetch(web[0] + path, 3, lambda _: True))
