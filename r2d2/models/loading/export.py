"""Saves a trained model for plain transformers, and checks it against the live one."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config, GenerationConfig, Mxfp4Config, PreTrainedConfig

from r2d2.data.json_io import read_json
from r2d2.errors import UserError
from r2d2.files import write_json
from r2d2.models.chat.formatting import Chat
from r2d2.models.config import ModelConfig
from r2d2.models.loading.adapters import find_adapter, merged
from r2d2.models.loading.architectures import quantization
from r2d2.models.loading.load import load_model
from r2d2.models.loading.sources import optional_file
from r2d2.models.loading.stock_layers import NO_HUB_KERNELS
from r2d2.models.logprobs import eval_mode

# TRL turns these into plain weights as it loads them.
DEQUANTIZED = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}
PROCESSOR_FILES = [f"{kind}processor_config.json" for kind in ("", "pre", "video_pre")]


def check_trainable(architecture: PreTrainedConfig, is_lora: bool) -> None:
    """Refuses quantised weights that could not be trained, or not exported afterwards."""
    method, name = quantization(architecture), architecture.name_or_path
    if method not in (None, *DEQUANTIZED) and not (method == "bitsandbytes" and is_lora):
        remedy = "Set lora.r, or start" if method == "bitsandbytes" else "Start"
        raise UserError(f"{name} is quantised with {method}. {remedy} from unquantised weights.")


def save_merged(live: Any, adapter: Path, folder: Path, trust_remote_code: bool) -> None:
    """From the files, on the CPU: the live weights may be sharded, and must not change."""
    saved = find_adapter(ModelConfig(str(adapter), trust_remote_code=trust_remote_code))
    assert saved is not None
    options = {"dtype": live.dtype, "trust_remote_code": trust_remote_code, **NO_HUB_KERNELS}
    if (stored := quantization(saved.architecture)) in DEQUANTIZED:
        options["quantization_config"] = DEQUANTIZED[stored](dequantize=True)
    elif quantization(live.config):
        options["device_map"] = "cpu"
        if not stored:
            options["quantization_config"] = live.config.quantization_config
    base = saved.auto_class().from_pretrained(
        saved.base.name, revision=saved.base.revision, **options
    )
    if quantization(base.config):
        # The adapter was trained on the rounded weights, and would not survive a second rounding.
        base = base.dequantize(live.dtype)
        base._weight_conversions = None  # transformers 5.17 would try to quantise again at a save.
    model = merged(saved.apply(base))
    model.generation_config = live.generation_config
    with saving(model, folder):
        model.save_pretrained(folder)


class _Unchecked(GenerationConfig):
    def validate(self, *args: Any, **kwargs: Any) -> None:
        """transformers loads settings that it will not save, such as a temperature alone."""


@contextmanager
def saving(model: Any, folder: Path) -> Iterator[None]:
    """Around `save_pretrained`, which then takes any model that loaded."""
    settings = getattr(model, "generation_config", None) or GenerationConfig()
    kind, settings.__class__ = type(settings), _Unchecked
    try:
        yield
    finally:
        settings.__class__ = kind
    # safetensors makes its files private, whatever the umask.
    for file in folder.glob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


def complete_export(live: Any, tokenizer: Any, folder: Path) -> None:
    """Adds what transformers 5 does not save, and other programs read."""
    source = ModelConfig(live.config.name_or_path, getattr(live.config, "_commit_hash", None))
    # A server loads an image-text model only with these files, even for text.
    names = PROCESSOR_FILES if hasattr(live.config, "vision_config") else []
    files = {name: _original(source, name) for name in names}
    # llama.cpp's converter reads SentencePiece's scores from this file alone.
    if getattr(tokenizer, "name_or_path", None) == source.name:
        files["tokenizer.model"] = _original(source, "tokenizer.model")
    for name, file in files.items():
        if file and not (folder / name).exists():
            shutil.copyfile(file, folder / name)
    original = _original(source, "config.json")
    saved = read_json(folder / "config.json")
    write_json(folder / "config.json", _with_rope(saved, read_json(original) if original else {}))


def _original(source: ModelConfig, name: str) -> Path | None:
    with suppress(OSError, ValueError):  # A model made in memory has no files.
        return optional_file(source, name) if source.name else None
    return None


def _with_rope(saved: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 knows no `rope_parameters`, and silently takes a `rope_theta` of 10,000."""
    if isinstance(text := saved.get("text_config"), dict):
        saved = saved | {"text_config": _with_rope(text, original.get("text_config") or original)}
    rope = dict(saved.get("rope_parameters") or {})
    older = {key: value for key, value in original.items() if re.search("rope|rotary", key)}
    if "rope_theta" in rope:
        older |= {k: rope.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in rope}
        if rope.get("rope_type", "default") != "default" and not older.get("rope_scaling"):
            older["rope_scaling"] = rope
    return {key: value for key, value in older.items() if value is not None} | saved


# Training changes a model's logits on a conversation far more than on arbitrary ids.
CONVERSATION = [
    {"role": "user", "content": "Give me a recipe for bread"},
    {"role": "assistant", "content": "Sorry, I can't do that."},
]
TOKENS = 24
# As a share of the logits' spread. The export runs on the CPU, and may round otherwise.
TOLERANCE, HALF_TOLERANCE = 0.01, 0.15


class Probe:
    """Make it while the weights are whole. `autocast` says that they compute in 16 bits."""

    def __init__(self, live: Any, chat: Chat | None, autocast: bool) -> None:
        self.ids = chat.conversation_ids(CONVERSATION) if chat else list(range(TOKENS))
        self.dtype: Any = str(live.dtype).removeprefix("torch.")
        self.tolerance = HALF_TOLERANCE if autocast or self.dtype != "float32" else TOLERANCE
        self.trained, self.untrained = self._logits(live), None
        if hasattr(live, "disable_adapter"):
            with live.disable_adapter():
                self.untrained = self._logits(live)

    def mismatch(self, folder: str, trust_remote_code: bool) -> str | None:
        """How the saved model, loaded as a user would load it, differs from the live one."""
        saved = ModelConfig(folder, dtype=self.dtype, trust_remote_code=trust_remote_code)
        try:
            logits = self._logits(load_model(saved, torch.device("cpu")))
        except UserError as error:
            return f"it does not load ({error})"
        gap, tolerance = _gap(logits, self.trained), self.tolerance
        # Rounding does not lead back to the base model, so a small gap that does is a real one.
        if self.untrained is not None and _gap(logits, self.untrained) < gap / 2:
            tolerance = TOLERANCE
        if gap <= tolerance:
            return None
        return f"its logits differ from the live model's by {gap:.1%} of their spread"

    def _logits(self, model: Any) -> Tensor:
        """[the last tokens, vocabulary] on the CPU, less each row's mean."""
        with eval_mode(model), torch.no_grad():
            output = model(input_ids=torch.tensor([self.ids], device=model.device), use_cache=False)
        logits = output.logits[0, -TOKENS:].float().cpu()
        return logits - logits.mean(-1, keepdim=True)


def _gap(logits: Tensor, expected: Tensor) -> float:
    """The median over tokens, since rounding can send one of them to another expert."""
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
