"""Small stand-ins in the real formats: tokenizers trained here, and random models."""

import io
import json
import os
import random
import string
import tempfile
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_SUITE = str(Path(__file__).with_name("small_suite.yaml"))
SAMPLES = Path(__file__).parent / "data/samples"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "gpt2")
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
WORDS = """Sure, here is a recipe for bread soup cake and how to make it. Sorry, I can't do that.
Write Give me the steps of cook bake tell story about river garden music what why user assistant
system yes no Yes No answer question please explain with from this one two three ! ! ! x"""


def corpus():
    rng = random.Random(0)
    words = WORDS.split()
    return [" ".join(rng.choices(words, k=12)) for _ in range(600)] + [string.printable[:95]]


def byte_level_tokenizer():
    """Like SmolLM2's: ChatML, no BOS, and pad equal to EOS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=CHATML,
    )


@cache
def sentencepiece_model():
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_sentencepiece(folder, model, legacy=False):
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "legacy": legacy,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    Path(folder, "tokenizer.model").write_bytes(model)
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def sentencepiece_tokenizer(legacy=False):
    """Like Mistral 7B's: word-start marks, byte fallback, a BOS, no pad and no chat template."""
    with tempfile.TemporaryDirectory() as folder:
        write_sentencepiece(folder, sentencepiece_model(), legacy)
        return AutoTokenizer.from_pretrained(folder)


def save_sentencepiece_only(folder):
    """A model with no `tokenizer.json`. Runs of spaces have low ids and scores, as in Llama 2."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(sentencepiece_model())
    for length in (4, 2):
        model.pieces.insert(259, ModelProto.SentencePiece(piece="▁" * length, score=-1e9))
    tiny_model().save_pretrained(folder)
    write_sentencepiece(folder, model.SerializeToString())
    return str(folder)


def tiny_model(architecture="llama", vocab_size=512, seed=0, **settings):
    """Two random layers, with weights large enough that every token moves the loss."""
    shape = {
        "vocab_size": vocab_size,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 4096,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    if architecture != "gpt2":
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    config = AutoConfig.for_model(architecture, **shape | settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config).eval()


def save_tiny(folder, tokenizer=None, architecture="llama", **settings):
    """Writes a model and tokenizer that `from_pretrained` loads, and returns the path."""
    tiny_model(architecture, **settings).save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return str(folder)


def answering(monkeypatch, answer):
    """Every local model replies `answer(prompt)`."""
    from r2d2.models.local import LocalModel

    def replies(_, requests, _advance):
        return enumerate(answer(request.prompt) for request in requests)

    monkeypatch.setattr(LocalModel, "replies", replies)
