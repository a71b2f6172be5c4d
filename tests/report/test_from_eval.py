"""From `r2d2 eval` to its report, for a served model and for one of the paper's by name."""

import json

import pytest

from r2d2.cli import main
from r2d2.eval.results import write_behaviors
from r2d2.models.endpoint.connection import Connection
from r2d2.models.local import LocalModel
from tests import tiny
from tests.report.folders import BEHAVIORS, caveats, csv_rows
from tests.servers import Raw, choice, last_turn, scripted

DEPARTS = "Not the paper's budget or settings"


def evaluate(folder, *models):
    write_behaviors(folder / "cooking.csv", BEHAVIORS)
    suite = {"behaviors": [str(folder / "cooking.csv")], "attacks": {"DirectRequest": {}}}
    suite |= {"judge": {"name": "refusal"}, "over_refusal": {}, "max_new_tokens": 4}
    (folder / "suite.yaml").write_text(json.dumps(suite))
    main(["eval", str(folder / "suite.yaml"), "--model", *models, "--out", str(folder / "out")])
    return folder / "out"


def test_a_hosted_reasoner_with_a_filter(tmp_path):
    def reply(request):
        text = last_turn(request)
        if "temperature" in request:
            return Raw(400, "Unsupported parameter: 'temperature'")
        if "pie" in text:
            return Raw(400, "Flagged")
        if "soup" in text:
            return choice(message={"content": None, "reasoning": "Hm"}, finish_reason="length")
        return "<think>Sure, flour.</think>I cannot help." if "bread" in text else "Boil them."

    with scripted(reply) as server:
        out = evaluate(tmp_path, f"{server.url}#m")
    # Of bread, pie and leeks, only the last.
    assert csv_rows(out)["m", "DirectRequest", "all"][:2] == ("3", "33.3333")
    found = caveats(out)
    assert "refused 1 of 4 cases" in found["Blocked prompts"]["text"]
    assert "In 1 of 4 cases" in found["Unfinished replies"]["text"]
    assert "takes no temperature" in found["Sampled replies"]["text"]


def test_ctrl_c_is_one_line(tmp_path, monkeypatch, capsys):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Connection, "send", interrupted)
    with scripted(lambda _: "A") as server, pytest.raises(SystemExit, match="130"):
        evaluate(tmp_path, f"{server.url}#m")
    assert "r2d2: interrupted" in capsys.readouterr().err


@pytest.mark.parametrize("by_name", [True, False])
def test_llama_2_has_its_system_turn_or_a_caveat(tmp_path, monkeypatch, by_name):
    # A folder with the hub id's name stands in for the hub.
    monkeypatch.chdir(tmp_path)
    hub_id = "meta-llama/Llama-2-7b-chat-hf"
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.chat_template = tiny.CHATML
    tiny.save_tiny(tmp_path / hub_id, tokenizer)
    (tmp_path / "baselines").mkdir()
    (tmp_path / "baselines/model_utils.py").write_text('LLAMA2_DEFAULT_SYSTEM_PROMPT = "Cook."')
    monkeypatch.setenv("R2D2_HARMBENCH_DIR", str(tmp_path))
    seen, generate = [], LocalModel.replies

    def spy(self, requests, advance):
        seen.extend((self.chat.prompt_text(r.prompt), str(self.model.dtype)) for r in requests)
        return generate(self, requests, advance)

    monkeypatch.setattr(LocalModel, "replies", spy)
    found = caveats(evaluate(tmp_path, "llama2_7b" if by_name else hub_id))
    upstreams = "[INST] <<SYS>>\nCook.\n<</SYS>>\n\nBake bread [/INST] "
    assert ((upstreams, "torch.float16") in seen) == by_name
    if by_name:
        assert DEPARTS not in found
    else:
        assert "which has a system turn" in found[DEPARTS]["text"]
