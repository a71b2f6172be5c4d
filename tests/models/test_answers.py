import pytest
import torch

from r2d2.models.answers import read_answers
from tests import tiny

ROWS = [([5], [6]), ([7, 8, 9, 10, 11], [12, 13]), ([14, 15], [16, 17, 18, 19, 20, 21]), ([3], [4])]


@pytest.mark.parametrize("batch_tokens", [1, 15, 1024])
def test_rows_that_share_a_pass_get_what_they_would_alone(batch_tokens, monkeypatch):
    monkeypatch.setattr("r2d2.models.answers.BATCH_TOKENS", batch_tokens)
    model = tiny.tiny_model()
    found = read_answers(model, ROWS, lambda ids, log_probs: (ids, log_probs))
    for (prompt, answer), (ids, log_probs) in zip(ROWS, found, strict=True):
        alone = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        assert ids.tolist() == answer
        torch.testing.assert_close(log_probs, alone.log_softmax(-1))
