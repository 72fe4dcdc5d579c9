from paceline.bench.records import Reply, Trial
from paceline.bench.summary import Measure, summarize


def reply(tokens, seconds, start=1.0, text="same", rounds=None, accepted=()):
    return Reply(text, tokens + 1, start, tokens, seconds, rounds, list(accepted))


def trial(task, **replies):
    return Trial(task, batch=0, repeat=0, replies=replies)


TRIALS = [
    trial("code", ours=[reply(90, 3, rounds=30, accepted=[30, 20, 10])], peer=[reply(90, 9)]),
    trial("chat", ours=[reply(10, 1, 3.0, rounds=10)], peer=[reply(10, 1, text="other")]),
]


def test_speed_is_total_tokens_over_total_time():
    summary = summarize(TRIALS)
    assert summary.overall["ours"].tokens_per_second == Measure(25, lowest=10, highest=30)
    assert summary.overall["peer"].speedup == Measure(2.5, lowest=1, highest=3)
    assert summary.tasks["code"]["peer"].speedup == Measure(3, lowest=3, highest=3)
    assert summary.overall["ours"].time_to_first_token == 2
    assert [task for task, _ in summary.groups] == ["code", "chat", "overall"]


def test_acceptance_is_pooled_over_rounds():
    overall = summarize(TRIALS).overall
    assert overall["ours"].acceptance_length == 2.5
    assert overall["ours"].acceptance_by_position == [0.75, 0.5, 0.25]
    assert overall["peer"].acceptance_length is None


def test_texts_are_compared_with_the_first_contender():
    overall = summarize(TRIALS).overall
    assert (overall["peer"].identical, overall["peer"].replies) == (1, 2)
    assert overall["ours"].identical is None


def test_streams_share_their_time_from_submission():
    batch = [reply(30, 3, start=1), reply(20, 4, start=2), reply(0, 0, start=0.5)]
    figures = summarize([trial("mixed", ours=batch)]).overall["ours"]
    assert figures.tokens_per_second.value == (31 + 21 + 1) / 6


def test_replies_of_one_token_have_no_speed():
    figures = summarize([trial("qa", ours=[reply(0, 0)], peer=[reply(5, 1)])]).overall
    assert figures["ours"].tokens_per_second is None
    assert figures["peer"].speedup is None
