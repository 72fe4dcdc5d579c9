import math

import numpy as np
import pytest

from paceline import PacelineError, SamplingParams
from support.engines import load
from support.replies import answers, greedy, seeded
from support.tiny import EOS, edit_json

WHOLE = ["max_tokens", "min_tokens", "top_k", "seed", "logprobs"]
REAL = [
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
]
OUT_OF_RANGE = {
    "max_tokens": [0, 1.5],
    "min_tokens": [-1],
    "temperature": [-0.1, 1e7],
    "top_p": [0, 1.1],
    "top_k": [-2, 0.5],
    "min_p": [-0.1, 1.1],
    "seed": [0.5],
    "stop": ["", [""], [1], 5, ["x"] * 257, "x" * 4097],
    "stop_token_ids": [3, [-1], [True], ["3"], "3"],
    "ignore_eos": ["no", 1],
    "repetition_penalty": [0, -1],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "logit_bias": [[1], {-1: 1}, {"a": 1}, {1: "1"}, {1: True}, {1: -math.inf}, {1: math.nan}],
    "logprobs": [-1, 1025],
    "prompt_logprobs": [-1, 1025],
    "cache_salt": [1],
    "cache_prompt": [0],
    "temprature": [1],
}


@pytest.mark.parametrize("name", WHOLE + REAL)
def test_what_is_not_a_finite_number_is_refused_by_name(name):
    for value in (True, "1", math.nan, math.inf, [1]):
        with pytest.raises(PacelineError, match=f"{name} is .*should"):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(("name", "values"), OUT_OF_RANGE.items(), ids=list(OUT_OF_RANGE))
def test_a_value_out_of_range_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(PacelineError, match=name):
            SamplingParams(**{name: value})


def test_min_tokens_may_not_exceed_max_tokens():
    with pytest.raises(PacelineError, match=r"min_tokens is 5.*max_tokens, which is 4"):
        SamplingParams(min_tokens=5, max_tokens=4)


def test_numpy_numbers_lone_stop_strings_and_none_are_understood():
    given = SamplingParams(seed=np.int64(3), top_p=np.float32(0.5), stop="ab", min_tokens=None)
    assert given == SamplingParams(seed=3, top_p=0.5, stop=["ab"])


def test_a_bias_may_have_the_keys_of_json():
    assert SamplingParams(logit_bias={"42": -5}).logit_bias == {42: -5}
    with pytest.raises(PacelineError, match="keys should be token ids"):
        SamplingParams(logit_bias={"-1": 1})


def test_a_change_is_refused_with_the_remedy():
    with pytest.raises(PacelineError, match="new one with max_tokens"):
        SamplingParams().max_tokens = 3


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"stop_token_ids": [288]}, "stop_token_ids has the token 288.*0 to 287"),
        ({"logit_bias": {288: 1}}, "logit_bias has the token 288.*0 to 287"),
        ({"stop_token_ids": set(range(288)) - {EOS}, "min_tokens": 1}, "leaves none to choose"),
    ],
)
def test_settings_that_do_not_fit_the_vocabulary_are_refused(plain, fields, complaint):
    with pytest.raises(PacelineError, match=complaint):
        plain.generate([1], SamplingParams(**fields))


FILTERS = {"top_k": 9, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.5}
NO_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


@pytest.mark.parametrize(
    ("config", "request_fields", "meant"),
    [
        ({"temperature": 0.7}, {}, {"temperature": 0}),
        ({"do_sample": False, "repetition_penalty": 2}, {}, {"repetition_penalty": 2}),
        ({"do_sample": True}, {}, {"temperature": 1}),
        ({"do_sample": True, "temperature": 1.4, **FILTERS}, {}, {"temperature": 1.4, **FILTERS}),
        ({"do_sample": True, **FILTERS}, NO_FILTERS, {"temperature": 1}),
        ({"do_sample": True, "temperature": 2}, {"temperature": 0}, {"temperature": 0}),
    ],
)
def test_unset_fields_follow_the_generation_config(
    target_copy, plain, config, request_fields, meant
):
    edit_json(target_copy / "generation_config.json", **config)
    replies = load(target_copy).generate([1], greedy(seed=7, **request_fields))
    assert answers(replies) == answers(plain.generate([1], greedy(seed=7, **meant)))


def test_with_no_generation_config_a_reply_is_greedy_and_ends_at_the_configs_token(
    target_copy, plain
):
    [whole] = plain.generate([1], greedy())
    (target_copy / "generation_config.json").unlink()
    edit_json(target_copy / "config.json", eos_token_id=[whole.token_ids[4], 9999])
    assert load(target_copy).generate([1])[0].token_ids == whole.token_ids[:5]


def test_the_tokenizers_end_token_always_ends_a_reply(target_copy):
    edit_json(target_copy / "generation_config.json", eos_token_id=[0])
    params = seeded(ignore_eos=False, logit_bias={EOS: 100})
    assert load(target_copy).generate([1], params)[0].token_ids == [EOS]


@pytest.mark.parametrize(
    "config", [{"top_p": 7}, {"do_sample": "false"}, {"eos_token_id": "</s>"}], ids=str
)
def test_a_bad_generation_config_is_refused_by_name(target_copy, config):
    edit_json(target_copy / "generation_config.json", **config)
    with pytest.raises(PacelineError, match=next(iter(config))):
        load(target_copy)
