"""What a scored split shares with train, which makes its score look better than it is."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bertlab.data.features import Features
from bertlab.data.groups import NO_GROUP

_TEXTS, _GROUPS = "texts_also_in_train", "rows_with_a_group_in_train"


def overlap(rows: Features, train: Features, *, has_groups: bool) -> dict[str, int]:
    """Counts of examples. Texts are compared as the model sees them, by their tokens."""
    shared = {_TEXTS: np.isin(rows.text_hashes(), train.text_hashes())}
    if has_groups:
        shared[_GROUPS] = np.isin(rows.groups, train.groups) & (rows.groups != NO_GROUP)
    return {name: int(found.sum()) for name, found in shared.items() if found.any()}


def overlap_warnings(inputs: Mapping[str, Any], split: str, examples: int) -> list[str]:
    # Groups only steer how bertlab itself divides train.
    other_way = ", or keep them on one side with data.group=COLUMN" if inputs.get("held_out_as") else ""
    endings = {
        _TEXTS: "have a text that also stands in train, so the score may be too good for new texts. Remove "
        f"the repeats{other_way}.",
        _GROUPS: "belong to a group (data.group) that train has too, so the score may be too good for new "
        "groups. Separate the files by group, or let dev be held out of train.",
    }
    return [
        f"{count:,} of {examples:,} {split} examples ({count / examples:.1%}) {ending}"
        for name, ending in endings.items()
        if (count := inputs.get(name))
    ]
