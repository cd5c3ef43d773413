import httpx
import pytest


@pytest.fixture
def stranger(agent_gateway):
    with httpx.Client(base_url=agent_gateway.url, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("path", ["/", "/dashboard/main.js", "/dashboard/style.css"])
def test_static_files_need_no_key_and_may_load_nothing_from_outside(stranger, path):
    policy = stranger.get(path).raise_for_status().headers["content-security-policy"]
    sources = {source for rule in policy.split(";") for source in rule.split()[1:]}
    assert "default-src 'none'" in policy
    assert sources == {"'none'", "'self'", "'script'"}
    assert stranger.head(path).status_code == 200


@pytest.mark.parametrize("path", ["/metrics", "/dashboard/x.js", "/dashboard/..%2Fapp.py"])
def test_nothing_else_is_open(stranger, path):
    assert stranger.get(path).status_code == 401


@pytest.mark.parametrize("path", ["/dashboard/x.js", "/dashboard/..%2Fapp.py"])
def test_no_other_file_is_served(gateway, path):
    assert gateway.http.get(path).status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 200),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "iframe"}, 403),
        ({"host": "page.example"}, 403),
    ],
)
def test_another_site_may_link_to_the_page_but_not_frame_or_rebind_it(gateway, headers, status):
    assert gateway.http.get("/", headers=headers).status_code == status
