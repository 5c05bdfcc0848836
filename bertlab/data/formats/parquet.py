"""Records from Parquet, with the Hub's class numbers turned into their names."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertlab.data.formats.text import open_bytes
from bertlab.data.rows import Row
from bertlab.errors import UserError

PARQUET_MAGIC = b"PAR1"


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(path) as file:
        try:
            parquet = pq.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            class_names = _class_names(parquet.schema_arrow.metadata or {})
            number = 0
            for batch in parquet.iter_batches(batch_size=1024, use_threads=False):
                columns = {}
                for name, column in zip(batch.schema.names, batch.columns, strict=True):
                    if pa.types.is_float32(column.type):
                        # By way of text, a stored 3.8 stays 3.8 and does not become 3.799999952.
                        column = column.cast(pa.string()).cast(pa.float64())
                    columns[name] = column.to_pylist()
                    if names := class_names.get(name):
                        columns[name] = [_named(value, names) for value in columns[name]]
                for cells in zip(*columns.values(), strict=True):
                    number += 1
                    yield Row(dict(zip(columns, cells, strict=True)), f"{path}, row {number}")
        except (pa.ArrowException, OSError, ValueError) as error:
            raise UserError(f"{path} is a damaged Parquet file ({error}). Download it again.") from None


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[Any, str | None]]:
    """For each column of ClassLabels, in lists or not, each number's name. The Hub writes -1 for none."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    items = {column: _item_of(feature) for column, feature in features.items()}
    return {
        column: {-1: None, **dict(enumerate(feature["names"]))}
        for column, feature in items.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _item_of(feature: Any) -> Any:
    """`datasets` has written a list's feature in both ways."""
    if isinstance(feature, list) and feature:
        return feature[0]
    return feature.get("feature", feature) if isinstance(feature, dict) else feature


def _named(value: Any, names: dict[Any, str | None]) -> Any:
    return [names.get(item, item) for item in value] if isinstance(value, list) else names.get(value, value)
