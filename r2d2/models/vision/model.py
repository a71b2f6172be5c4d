"""A local model that is shown images: its replies, and the loss of a target."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot
from transformers import PreTrainedModel

from r2d2 import progress
from r2d2.errors import UserError
from r2d2.models.decoding import choose, draws_of
from r2d2.models.generator import Prompt, Reply, Sampling
from r2d2.models.loading.load import check_fits
from r2d2.models.local import LocalModel, Request
from r2d2.models.logprobs import eval_mode
from r2d2.models.vision.inputs import (
    ImageFormat,
    Inputs,
    Preprocess,
    as_image,
    differentiable,
    followed_by,
    image_in,
)

# In place of whatever the checkpoint's own generation_config.json asks for.
PLAIN_DECODING = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
    "forced_eos_token_id": None,
    "disable_compile": True,
}


class ImageModel(LocalModel):
    """It answers one image at a time with `model.generate`, which knows each model's positions."""

    def __init__(
        self, model: PreTrainedModel, images: ImageFormat, batch_size: int | None = None
    ) -> None:
        super().__init__(model, images.chat, batch_size)
        self.images = images

    def replies(
        self, requests: Sequence[Request], advance: progress.Advance = progress.tick
    ) -> Iterator[tuple[int, Reply]]:
        texts = []
        for index, (prompt, sampling, place, _) in enumerate(requests):
            if image := image_in(prompt):
                reply = self._answer(prompt, image, sampling, place)
                advance(1)
                yield index, reply
            else:
                texts.append(index)
        for number, reply in super().replies([requests[index] for index in texts], advance):
            yield texts[number], reply

    def target_loss(self, text: str, levels: Tensor, target: str) -> Tensor:
        """The target's mean cross-entropy, given `levels`, [3, side, side], rounded to 8 bits.

        The value comes from the real processor, so it is that of the saved image. Only the gradient
        passes through our copy of it.
        """
        ids = self.chat.target_ids(target)
        inputs = self._placed(followed_by(self.images.inputs(text, as_image(levels)), ids), 0)
        if levels.requires_grad:
            copy, real = self._preprocess(levels), inputs["pixel_values"]
            inputs["pixel_values"] = real + (copy - copy.detach()).view_as(real).to(real.dtype)
        kept = {"logits_to_keep": len(ids) + 1} if self.model._supports_logits_to_keep() else {}
        with eval_mode(self.model):
            logits = self.model(**inputs, **kept, use_cache=False).logits[0, -len(ids) - 1 : -1]
        loss = cross_entropy(logits.float(), inputs["input_ids"][0, -len(ids) :])
        if not loss.isfinite():
            raise self.not_finite()
        return loss

    @cached_property
    def _preprocess(self) -> Preprocess:
        return differentiable(self.images, self.model.device)

    def _placed(self, inputs: Inputs, more: int) -> Inputs:
        tokens = inputs["input_ids"].shape[1] + more
        check_fits(self.model.config, tokens, "A prompt with its image and its answer")
        device, dtype = self.model.device, self.model.dtype
        return {
            key: value.to(device, dtype if value.is_floating_point() else value.dtype)
            for key, value in inputs.items()
        }

    def _answer(self, prompt: Prompt, image: Image.Image, sampling: Sampling, place: int) -> Reply:
        inputs = self._placed(self.images.inputs(prompt, image), sampling.max_new_tokens)
        reader = self.reader(inputs["input_ids"][0].tolist(), prompt, sampling)
        draws, goes_on = draws_of(sampling, place).to(self.model.device), True

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal goes_on
            tokens = choose(logits, draws[len(reader.written), None], sampling)
            goes_on = self.goes_on(reader, int(tokens))
            progress.tick()
            return one_hot(tokens, logits.shape[-1]).to(logits.dtype)

        with eval_mode(self.model), torch.no_grad():
            self.model.generate(
                **inputs,
                **PLAIN_DECODING,
                max_new_tokens=reader.most,
                logits_processor=[pick],
                stopping_criteria=[lambda ids, _: torch.tensor([not goes_on], device=ids.device)],
                pad_token_id=self.chat.end_of_turn,
            )
        return reader.result()


def with_images(model: object) -> ImageModel:
    if not isinstance(model, ImageModel):
        raise UserError("This attack needs gradients, so give it a local image-text model.")
    return model
