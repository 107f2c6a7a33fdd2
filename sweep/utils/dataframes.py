"""Rows to DataFrames, with nullable dtypes for integer and boolean columns that have gaps."""

from collections.abc import Sequence
from typing import Any

import pandas as pd


def build_dataframe(
    rows: Sequence[dict[str, Any]], columns: Sequence[str] | None = None
) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=None if columns is None else list(columns))
    for column in table.columns:
        values = [row.get(column) for row in rows]
        types = {type(value) for value in values} - {type(None)}
        if types in ({int}, {bool}) and None in values:
            table[column] = pd.array(values, dtype="Int64" if types == {int} else "boolean")
    return table
