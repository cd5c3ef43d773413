import httpx
import pytest

from tests.support.gateway import Gateway

KEY = "correct horse"
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def keyed():
    with (
        Gateway("--allow-origin", "HTTPS://app.example:443/", api_key=KEY) as gateway,
        httpx.Client(base_url=gateway.url, trust_env=False) as client,
    ):
        yield client


@pytest.mark.parametrize("path", ["/status", "/v1/models", "/v1/completions", "/health/", "/x"])
def test_the_key_guards_every_route_but_health(keyed, path):
    assert keyed.get(path).json()["error"]["code"] == "invalid_api_key"
    assert keyed.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": f"Bearer {KEY}"}, 200),
        ({"authorization": f"bearer {KEY}"}, 200),
        ({"x-api-key": KEY, "authorization": "Bearer other"}, 200),
        ({"x-api-key": KEY, "host": "mac.example"}, 200),
        ({"authorization": f"Basic {KEY}"}, 401),
        ({"x-api-key": KEY[:-1]}, 401),
        ({"x-api-key": b"\xff"}, 401),
    ],
)
def test_the_key_comes_as_bearer_or_x_api_key(keyed, headers, status):
    assert keyed.get("/v1/models", headers=headers).status_code == status


def test_an_allowed_origin_passes_preflight_and_can_read_answers(keyed):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    preflight = keyed.options("/v1/completions", headers={"origin": ORIGIN} | asking)
    answer = keyed.get("/v1/models", headers={"origin": ORIGIN, "x-api-key": KEY})
    for response in (preflight, answer):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == ORIGIN
    assert keyed.options("/status", headers={"origin": f"{ORIGIN}.org"} | asking).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"origin": "http://localhost:1"},
        {"host": "page.example:8000", "origin": "http://page.example:8000"},
        {"host": "localhost.page.example"},
        {"host": "[bad"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"},
    ],
    ids=str,
)
def test_a_foreign_page_gets_nothing_from_a_keyless_gateway(gateway, headers):
    body = {"model": "puppet", "prompt": "a"}
    posted = gateway.http.post("/v1/completions", json=body, headers=headers)
    for response in (posted, gateway.http.get("/status", headers=headers)):
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.1", "[::1]:8000"])
def test_the_gateways_own_pages_may_call_it(gateway, host):
    headers = {"host": host, "origin": f"http://{host}"}
    assert gateway.http.get("/status", headers=headers).status_code == 200


def test_the_owner_can_allow_a_host_name():
    with Gateway("--allow-host", "Host.Docker.Internal") as gateway:
        response = gateway.http.get("/status", headers={"host": "host.docker.internal:8000"})
    assert response.status_code == 200
