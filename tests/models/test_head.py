import pytest
import torch
from torch.testing import assert_close

from paceline.models.head import CandidateHead
from support.ops import apply, matrix_source, noise

HIDDEN = 64


def top(backend, tmp_path, weight, hidden, k, quantization, rerank):
    matrix = backend.load_matrix(matrix_source(tmp_path, weight, quantization=quantization))
    head = CandidateHead(matrix, weight if rerank else None)
    return apply(backend, lambda ops, x: head.top(ops, x, k), hidden)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [1, 7, 8])
def test_reranked_scores_are_the_products_with_the_exact_rows(backend, tmp_path, rows, dtype):
    weight, hidden = noise(1000, HIDDEN).to(dtype), noise(rows, HIDDEN, seed=1)
    scores, tokens = top(backend, tmp_path, weight, hidden, 16, "q4_0", rerank=True)
    assert_close(scores, torch.bmm(weight[tokens].float(), hidden[..., None])[..., 0])
    exact = (hidden @ weight.float().T).topk(16).indices
    assert torch.equal(tokens, exact)
    assert not torch.equal(top(backend, tmp_path, weight, hidden, 16, "q4_0", False)[1], exact)


@pytest.mark.parametrize("rerank", [False, True])
@pytest.mark.parametrize("vocabulary", [5, 20])
def test_a_vocabulary_may_be_smaller_than_the_shortlist(backend, tmp_path, vocabulary, rerank):
    weight, hidden = noise(vocabulary, HIDDEN), noise(2, HIDDEN, seed=1)
    expected = (hidden @ weight.T).topk(min(16, vocabulary))
    assert_close(top(backend, tmp_path, weight, hidden, 16, None, rerank), list(expected))
