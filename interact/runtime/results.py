"""The parts of result frames that design studies and function-vector studies build in the same way."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interact.engine import compute_lens_top_tokens
from interact.models.adapters.base import Adapter
from interact.storage.store import Columns
from interact.tokenization.tokenizer import Tokenizer


def stack_results(results: Iterable[tuple[dict[str, Any], Columns]], **repeated_columns: Any) -> pd.DataFrame:
    """Concatenate `results`: each unit's labels, then `repeated_columns`, which all units share, then its rows."""
    labels, tables = zip(*results, strict=True)
    row_counts = [len(next(iter(rows.values()))) for rows in tables]
    frame = pd.DataFrame(labels).iloc[np.repeat(np.arange(len(labels)), row_counts)].reset_index(drop=True)
    tiled = {name: list(column) * len(labels) for name, column in repeated_columns.items()}
    return frame.assign(**tiled, **{name: np.concatenate([rows[name] for rows in tables]) for name in tables[0]})


def format_lens_tokens(adapter: Adapter, tokenizer: Tokenizer, vectors: Float[Tensor, "row d_model"]) -> np.ndarray:
    """Return the column `tokens`: the list of top logit-lens tokens of each of `vectors`, as a string."""
    token_ids = compute_lens_top_tokens(adapter, vectors).tolist()
    return np.array([repr(list(map(tokenizer.decode_token, row))) for row in token_ids], dtype=object)
