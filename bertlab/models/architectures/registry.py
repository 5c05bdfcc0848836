"""From a config to the architecture that runs it on packed tokens."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from bertlab.models import architectures
from bertlab.models.architectures.base import (
    OWN_HEAD,
    Architecture,
    HeadKind,
    own_head,
)
from bertlab.models.pooling import pooled_vectors, pooling_of


def architecture_of(config: Any) -> Architecture | None:
    """None for an architecture that the packed loop would not reproduce."""
    if getattr(config, "is_decoder", False) or getattr(config, "chunk_size_feed_forward", 0):
        return None
    kind = known_architectures().get(config.model_type)
    if (architecture := kind.of(config) if kind else None) is None:
        return None
    if pooling := pooling_of(config):
        averaging: tuple[HeadKind, ...] = ("embedding",) if pooling == "mean" else ()
        return replace(
            architecture, heads={**architecture.heads, "embedding": pooled_vectors}, averaging_heads=averaging
        )
    if getattr(config, OWN_HEAD, None):
        return replace(architecture, heads=dict.fromkeys(architecture.heads, own_head), averaging_heads=())
    return architecture


@cache
def known_architectures() -> dict[str, type[Architecture]]:
    """By transformers' `model_type`."""
    for module in iter_modules(architectures.__path__):
        import_module(f"{architectures.__name__}.{module.name}")
    return {
        name: architecture
        for architecture in Architecture.__subclasses__()
        for name in architecture.model_types
    }
