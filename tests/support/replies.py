"""Prompts for the tiny models, and what the engine's tests ask of every reply."""

import numpy as np

from paceline import SamplingParams


def random_prompts(*lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(256, size=length).tolist() for length in lengths]


def greedy(max_tokens=40, **fields):
    return SamplingParams(**{"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 3} | fields)


def seeded(max_tokens=40, **fields):
    return greedy(max_tokens, **{"temperature": 1.0, "seed": 7} | fields)


def answers(replies):
    """All that a draft must leave alone. Equal floats here are equal bit for bit."""
    return [(r.token_ids, r.text, r.finish_reason, r.logprobs) for r in replies]


def alone(llm, prompts, params):
    """Each prompt's reply with nothing else in the engine or in its cache."""
    each = params if isinstance(params, list) else [params] * len(prompts)
    replies = []
    for prompt, own in zip(prompts, each, strict=True):
        llm.reset_prefix_cache()
        replies += llm.generate([prompt], own)
    return replies


def assert_idle(llm):
    """No request is left, and every page is free or kept, once."""
    pool, scheduler = llm.engine.pool, llm.engine.scheduler
    assert not scheduler.running
    assert not scheduler.waiting
    for slots in pool, *pool.others:
        assert sorted([*slots.free, *slots.idle]) == list(range(slots.size))
    assert not pool.windows or pool.windows.claimed == 0


def spy(monkeypatch, owner, name):
    """Records the arguments of each call of a method."""
    calls, method = [], getattr(owner, name)

    def recorded(*arguments):
        calls.append(arguments)
        return method(*arguments)

    monkeypatch.setattr(owner, name, recorded)
    return calls
