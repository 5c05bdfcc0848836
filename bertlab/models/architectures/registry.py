"""From a config to the architecture that runs it on packed tokens."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from bertlab.models import architectures
from bertlab.models.architectures.base import (  # noqa: F401
    OWN_HEAD,
    PER_TOKEN,
    Family,
    HeadKind,
    MaskedLogits,
    encoder_prefix,
    own_head,
)
from bertlab.models.pooling import pooling_of, unit_vectors


def family_of(config: Any) -> Family | None:
    """None for an architecture that the packed loop would not reproduce."""
    if getattr(config, "is_decoder", False) or getattr(config, "chunk_size_feed_forward", 0):
        return None
    kind = known_families().get(config.model_type)
    if (family := kind.of(config) if kind else None) is None:
        return None
    if pooling := pooling_of(config):
        averaging: tuple[HeadKind, ...] = ("embedding",) if pooling == "mean" else ()
        return replace(family, heads={**family.heads, "embedding": unit_vectors}, averaging_heads=averaging)
    if getattr(config, OWN_HEAD, None):
        return replace(family, heads=dict.fromkeys(family.heads, own_head), averaging_heads=())
    return family


@cache
def known_families() -> dict[str, type[Family]]:
    """By transformers' `model_type`."""
    for module in iter_modules(architectures.__path__):
        import_module(f"{architectures.__name__}.{module.name}")
    return {name: family for family in Family.__subclasses__() for name in family.model_types}
