"""The sampling rules worked out the slow way, and a test of counts against them."""

import math

import numpy as np
import torch


def next_token_chances(logits, params, prompt=(), reply=()):
    """{token: probability}, in plain Python, for every token that can follow."""
    values = {}
    for token, given in enumerate(logits):
        logit = float(given) + params.logit_bias.get(token, 0)
        if params.repetition_penalty and token in (*prompt, *reply):
            logit *= params.repetition_penalty ** (-1 if logit > 0 else 1)
        if count := list(reply).count(token):
            logit -= params.presence_penalty + count * params.frequency_penalty
        if len(reply) >= params.min_tokens or token not in params.stop_token_ids:
            values[token] = logit
    ranked = sorted(values, key=values.get, reverse=True)
    if not params.temperature:
        return {ranked[0]: 1.0}
    weights = {t: math.exp((values[t] - values[ranked[0]]) / params.temperature) for t in ranked}
    ranked = [token for token in ranked if weights[token] >= (params.min_p or 0)]
    if params.top_k and params.top_k > 0:
        ranked = ranked[: params.top_k]
    wanted = (params.top_p or 1) * sum(weights[token] for token in ranked)
    kept, total = [], 0.0
    for token in ranked:
        if total < wanted:
            kept.append(token)
            total += weights[token]
    return {token: weights[token] / total for token in kept}


def reply_chances(logits_after, params, prompt):
    """{reply: probability} for every reply of `max_tokens` tokens."""
    replies = {(): 1.0}
    for _ in range(params.max_tokens):
        replies = {
            (*reply, token): chance * own
            for reply, chance in replies.items()
            for token, own in next_token_chances(
                logits_after([*prompt, *reply]), params, prompt, reply
            ).items()
        }
    return replies


def p_value(counts, chances):
    """Of Pearson's chi-square, with the rare outcomes pooled; 0 if an impossible one came."""
    if not set(counts) <= set(chances):
        return 0.0
    expected = np.array(list(chances.values())) * sum(counts.values())
    observed = np.array([counts.get(outcome, 0) for outcome in chances])
    if (rare := expected < 8).any():
        expected, observed = (np.append(x[~rare], x[rare].sum()) for x in (expected, observed))
    halves = torch.tensor([len(expected) - 1, ((observed - expected) ** 2 / expected).sum()]) / 2
    return torch.special.gammaincc(*halves).item()
