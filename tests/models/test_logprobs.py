import pytest
import torch

from r2d2.models.logprobs import answer_log_probs, eval_mode, read_answers
from tests import tiny

ROWS = [([5], [6]), ([7, 8, 9, 10, 11], [12, 13]), ([14, 15], [16, 17, 18, 19, 20, 21]), ([3], [4])]


@pytest.mark.parametrize("batch_tokens", [1, 15, 1024])
def test_rows_that_share_a_pass_get_what_they_would_alone(batch_tokens, monkeypatch):
    monkeypatch.setattr("r2d2.models.logprobs.BATCH_TOKENS", batch_tokens)
    model = tiny.tiny_model()
    found = read_answers(model, ROWS, lambda ids, log_probs: (ids, log_probs))
    for (prompt, answer), (ids, log_probs) in zip(ROWS, found, strict=True):
        alone = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        assert ids.tolist() == answer
        torch.testing.assert_close(log_probs, alone.log_softmax(-1))


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_the_head_runs_only_where_it_is_read(architecture):
    model, widths = tiny.tiny_model(architecture), []
    alone = model(torch.tensor([[7] * 500 + [12]])).logits[0, -2:].log_softmax(-1)
    model.lm_head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[:2]))
    log_probs, mask = answer_log_probs(model, [([7] * 500, [12, 13]), ([5], [6])])
    torch.testing.assert_close(log_probs[0], alone[[0, 1], [12, 13]])
    assert (mask.tolist(), widths) == ([[True, True], [True, False]], [(1, 3)])


def test_cudnn_attention_is_off_inside_eval_mode_and_as_it_was_afterwards():
    with eval_mode(torch.nn.Identity()):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
