"""Tick labels for an axis of token positions."""

import pandas as pd

from interact.plot.style import escape_text


def make_token_ticks(
    position_names: pd.Series, token_indices: pd.Series, token_texts: pd.Series, replicates: pd.Series | None
) -> dict[str, str]:
    """Return the tick label of each of `position_names`, in prompt order.

    Template variants differ in length, so positions are sorted by the slot that they are relative to, and then by their
    offset from it.
    """
    names = position_names.astype(str)
    table = pd.DataFrame({"name": names.array, "token_index": token_indices.array, "text": token_texts.array})
    table["replicate"] = 0 if replicates is None else replicates.array
    table = table.drop_duplicates(["replicate", "name"])
    table["slot"] = table.name.str.replace(r"(?<=\w)[+-]\d+$", "", regex=True)
    table["slot_start"] = table.groupby(["replicate", "slot"]).token_index.transform("min")
    table["offset"] = table.token_index - table.slot_start
    table["slot_start"] = table.groupby("slot").slot_start.transform("mean")
    tick_labels = {}
    for row in table.drop_duplicates("name").sort_values(["slot_start", "offset"], kind="stable").itertuples():
        token_label = escape_text(str(row.text).strip(" ") or "␣")
        is_slot = row.name == row.slot and not row.name.lstrip("-").isdigit()
        tick_labels[row.name] = f"{token_label} <b>{escape_text(row.name)}</b>" if is_slot else token_label
    return tick_labels
