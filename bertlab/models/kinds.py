"""The kinds of head and of pooling. An export names them too, so this module loads no PyTorch."""

from typing import Literal

HeadKind = Literal["sequence", "choice", "span", "tokens", "embedding", "masked", "masked_pairs", "frames"]
PER_TOKEN: tuple[HeadKind, ...] = ("span", "tokens")  # These read every token.
OWN_HEAD = "own_head"  # A task's own head under the base model, and the config's flag that there is one.

POOLING = "embedding_pooling"  # The config's key.
Pooling = Literal["mean", "first"]
Measure = Literal["cosine", "dot", "euclidean", "manhattan"]
