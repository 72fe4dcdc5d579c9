"""Who may use the server. Every request here goes to the test's own server, on loopback."""

import logging

import openai
import pytest
from starlette.datastructures import Headers

from paceline.errors import OptionError
from paceline.server.guards import Guards
from paceline.server.settings import Settings
from support.servers import MODEL, RAW_COMPLETIONS, serving

pytestmark = RAW_COMPLETIONS

KEY, FRIEND = "s3cret-key", "http://friend.example:3000"
BEARER = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def locked(plain):
    names = {"allowed_hosts": ["LLM.example"], "allowed_origins": [FRIEND]}
    with serving(plain, api_key=KEY, **names) as served:
        yield served


@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/v1/completions",
        "/tokenize",
        "/detokenize",
        "/v1/models",
        "/metrics",
    ],
)
def test_the_key_covers_the_whole_api(locked, path):
    method = "GET" if path in ("/v1/models", "/metrics") else "POST"
    for given in (b"", b"Bearer", b"Bearer wrong", KEY.encode(), b"Basic " + KEY.encode(), b"\xe9"):
        response = locked.http.request(method, path, headers={"Authorization": given})
        assert response.status_code == 401
        assert response.json()["error"]["code"] == "invalid_api_key"
    assert locked.http.request(method, path, headers=BEARER).status_code in (200, 400)


def test_the_client_works_with_the_key_and_no_other(locked):
    assert locked.client.completions.create(model=MODEL, prompt="a", max_tokens=1).choices
    with pytest.raises(openai.AuthenticationError):
        locked.client.with_options(api_key="other").models.list()


def test_health_and_the_page_need_no_key_and_run_only_our_scripts(locked):
    assert locked.http.get("/health").json() == {"status": "ok"}
    page, script = locked.http.get("/"), locked.http.get("/static/main.js")
    assert page.headers["content-type"].startswith("text/html")
    assert "javascript" in script.headers["content-type"]
    assert page.headers["content-security-policy"].startswith("default-src 'self';")
    assert "unsafe" not in page.headers["content-security-policy"]
    assert locked.http.get("/static/%2e%2e/settings.py").status_code == 404


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8000", 200),
        ("[::1]:8000", 200),
        ("llm.EXAMPLE", 200),
        ("rebound.example:8000", 403),
        ("localhost.example", 403),
        ("127.0.0.1.example", 403),
        ("", 403),
    ],
)
def test_only_our_own_names_are_answered(locked, host, status):
    assert locked.http.get("/v1/models", headers={"Host": host, **BEARER}).status_code == status


def test_a_page_elsewhere_cannot_drive_the_model(with_draft):
    def status(origin):
        headers = {"Origin": origin, "Content-Type": "text/plain"}
        content = '{"prompt": "a", "max_tokens": 1}'
        response = with_draft.http.post("/v1/completions", content=content, headers=headers)
        assert "access-control-allow-origin" not in response.headers
        return response.status_code

    assert status(with_draft.url) == 200
    assert {status(origin) for origin in (FRIEND, "null", "http://127.0.0.1:1")} == {403}


def test_an_allowed_origin_passes_its_preflight_and_still_needs_the_key(locked):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    assert locked.http.options("/tokenize", headers={"Origin": FRIEND, **asking}).is_success
    assert not locked.http.options("/tokenize", headers={"Origin": "null", **asking}).is_success
    for key, status in (({}, 401), (BEARER, 200)):
        response = locked.http.get("/v1/models", headers={"Origin": FRIEND, **key})
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == FRIEND


def test_the_network_needs_a_key_or_an_explicit_choice():
    Settings([MODEL]).check_exposure(loopback=True)
    Settings([MODEL], api_key=KEY).check_exposure(loopback=False)
    Settings([MODEL], allow_unauthenticated=True).check_exposure(loopback=False)
    with pytest.raises(OptionError, match="--api-key"):
        Settings([MODEL]).check_exposure(loopback=False)


def test_on_the_network_only_a_key_lifts_the_check_of_names():
    def refusal(**settings):
        guards = Guards(None, Settings([MODEL], **settings), loopback=False)
        return guards.refusal("/v1/models", Headers({"host": "box.example", **BEARER}))

    assert refusal(api_key=KEY) is None
    assert refusal(allow_unauthenticated=True).code == "host_not_allowed"
    assert refusal(api_key=KEY, allowed_hosts=["other.example"]).code == "host_not_allowed"


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": ""},
        {"api_key": "two words"},
        {"allowed_hosts": ["*"]},
        {"allowed_origins": ["*"]},
        {"allowed_origins": [f"{FRIEND}/"]},
    ],
)
def test_a_setting_that_would_not_do_what_it_seems_to_is_refused(settings):
    with pytest.raises(OptionError):
        Settings([MODEL], **settings)


def test_prompts_and_keys_are_not_logged(locked, caplog):
    with caplog.at_level(logging.DEBUG, "paceline"), caplog.at_level(logging.DEBUG, "uvicorn"):
        for tokens in (1, -1):
            fields = {"prompt": "my diary", "max_tokens": tokens}
            locked.http.post("/v1/completions", json=fields, headers=BEARER)
    assert "diary" not in caplog.text
    assert KEY not in caplog.text
