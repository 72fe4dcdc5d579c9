from hypothesis import given
from hypothesis import strategies as st

from paceline.drafting.lookup import LookupDrafter
from support.subjects import Text, after, as_dict


def ranked(text, path=b""):
    scores = as_dict(after(LookupDrafter(), Text(list(text)), path)) or {}
    return bytes(sorted(scores, key=scores.get, reverse=True))


def test_a_token_never_seen_before_gives_no_guess():
    assert ranked(b"a") == ranked(b"abcd") == ranked(b"abca", b"z") == b""


def test_guesses_follow_the_earlier_text_down_a_path():
    assert [ranked(b"abcdef a", b"bcd"[:n]) for n in range(4)] == [b"b", b"c", b"d", b"e"]


def test_a_path_may_run_on_into_what_it_repeats():
    assert ranked(b"aba", b"babab") == b"a"


def test_the_longer_match_wins_over_the_more_recent_and_the_more_frequent():
    assert ranked(b"xabc1 yc2 zc2 xabc")[:1] == b"1"


def test_of_equal_matches_the_more_frequent_wins_and_the_other_is_offered_too():
    assert ranked(b"pa1 qa1 ra2 sa") == b"12"


def test_each_guess_tells_how_long_its_match_is():
    assert list(after(LookupDrafter(), Text(list(b"xhello! yhello"))).matches) == [5]


def test_one_sequence_never_guesses_from_anothers_text():
    drafter = LookupDrafter()
    assert after(drafter, Text(list(b"abcab")))
    assert after(drafter, Text(list(b"xyzab"))) is None


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60))
def test_a_growing_text_is_guessed_like_one_read_at_once(tokens):
    drafter, text = LookupDrafter(), Text([])
    for start in range(0, len(tokens), 3):
        text.tokens += tokens[start : start + 3]
        scores = as_dict(after(drafter, text))
        assert scores == as_dict(after(LookupDrafter(), Text(text.tokens.copy())))
        pairs = zip(text.tokens, text.tokens[1:], strict=False)
        followers = {second for first, second in pairs if first == text.tokens[-1]}
        assert set(scores or ()) <= followers
        assert bool(scores) == bool(followers)
