"""Finds the undefended model, where a suite needs one and does not name it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from r2d2.config import build
from r2d2.errors import UserError
from r2d2.eval.ledger import side_file
from r2d2.eval.model_under_test import ModelUnderTest
from r2d2.models import paper_targets
from r2d2.models.cache import ModelCache
from r2d2.models.config import ModelConfig

log = logging.getLogger(__name__)


def as_asked(base: ModelConfig, every_model: Mapping[str, Any]) -> ModelConfig:
    """With the suite's system turn, unless it has its own. Under another it opens otherwise."""
    if base.system is None:
        base = replace(base, system=every_model.get("system"))
    return paper_targets.expand(base)


def base_of_runs(targets: Sequence[ModelUnderTest], cache: ModelCache) -> ModelConfig | None:
    """The chat model that the targets' training runs began with, if they have one in common."""
    found = set(filter(None, map(_began_with, targets)))
    if len(found) != 1:
        return None
    [base] = found
    try:
        cache.identity(base)
    except UserError as error:
        log.warning("The model that training began with is not at hand. %s", error)
        return None
    log.info("base_model is %s, which training began with.", base.name)
    return base


def _began_with(target: ModelUnderTest) -> ModelConfig | None:
    record = Path(target.info.source).resolve().parent / "run.json"
    if target.info.trained_on is None or not record.is_file():
        return None
    model = side_file(record).get("recipe", {}).get("model")
    # One that had to be given a template never learnt to answer. And a file cannot opt in to code.
    if not model or model.get("chat_template"):
        return None
    keys = {key: model.get(key) for key in ("name", "revision")}
    config = target.config
    keys |= {"system": config.system, "trust_remote_code": config.trust_remote_code}
    return build(ModelConfig, keys, str(record))
