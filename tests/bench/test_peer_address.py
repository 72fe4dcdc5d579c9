import pytest

from paceline.bench.errors import PeerError
from paceline.bench.peer_address import PeerAddress, parse_peers


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("http://localhost:8080", PeerAddress("localhost:8080", "http://localhost:8080/v1")),
        ("ik=http://localhost:1/v1/", PeerAddress("ik", "http://localhost:1/v1")),
        ("a=https://localhost/v1/chat/completions", PeerAddress("a", "https://localhost/v1")),
        ("http://localhost/a=b", PeerAddress("localhost", "http://localhost/a=b")),
        ("a=http://[::1]:2#org/m:1b", PeerAddress("a", "http://[::1]:2/v1", "org/m:1b")),
    ],
)
def test_forms_of_address(option, expected):
    assert parse_peers([option], reserved_names=()) == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["localhost:8080"], "not an HTTP URL"),
        (["name="], "not an HTTP URL"),
        (["http://localhost:port"], "not a URL"),
        (["http://me:secret@localhost"], "--peer-api-key"),
        (["plain=http://localhost"], "'plain' is taken"),
        (["a=http://localhost:1", "a=http://localhost:2"], "'a' is taken"),
    ],
)
def test_bad_addresses_are_refused(options, message):
    with pytest.raises(PeerError, match=message):
        parse_peers(options, reserved_names=["plain"])
