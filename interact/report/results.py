"""A report's tables, in a store and as CSV files."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from interact.errors import UnsupportedError
from interact.report.failures import Failure, FailureLog, raise_for_bugs
from interact.storage.digests import compute_digest
from interact.storage.store import NoTableError, Store
from interact.validation import shorten_message

TABLE_NAMES = [
    "accuracy",
    "accuracy_by_gamma",
    "geometry",
    "geometry_at",
    "trace_largest",
    "projection",
    "patch_at",
    "ablate",
    "replace",
    "repeatability",
    "relations",
    "attribute",
    "attribute_by_neuron",
    "knockout",
]


@dataclass(frozen=True)
class Results:
    """The tables and metadata from which a report is rendered."""

    tables: dict[str, pd.DataFrame]
    """The tables that apply to the design, by name."""
    settings: dict[str, Any]
    """The model, the design and the versions, as in the metadata of every stored table."""
    about: dict[str, Any]
    """Facts that are in no table: an `example` prompt, the model's `n_layers`, what was `left_out`, and the
    `failures` of experiments."""

    @property
    def failures(self) -> list[Failure]:
        return [Failure(**fields) for fields in self.about.get("failures", [])]

    def get_table(self, *names: str) -> pd.DataFrame:
        """Return the first table of `names` that exists. The cause of a missing table is already in `failures`."""
        for name in names:
            if name in self.tables:
                return self.tables[name]
        raise UnsupportedError(f"It needs the table {names[0]}, which this report lacks.")

    @classmethod
    def load_latest(cls, store: Store) -> "Results":
        """Load the most recently completed report from `store`."""
        try:
            index = store.table("report")
        except NoTableError as error:
            hint = "Run the command without --rebuild first."
            raise NoTableError(shorten_message(f"{store.folder} holds no finished study. {hint} {error}")) from None
        frames = {table_id: store.table(table_id) for table_id in index.id}
        metadata = store.tables().set_index("id")
        tables = {}
        for name, rows in metadata.loc[index.id].groupby("name"):
            tables[name] = pd.concat([frames[table_id] for table_id in rows.index], ignore_index=True)
        if "projection" in tables:
            tables["projection"] = _number_repeated_prompts(tables["projection"])
        # Earlier releases stored the settings only with the experiments' tables.
        settings: dict[str, Any] = {}
        for table_id in [*index.id[:1], index.attrs["id"]]:
            settings |= metadata.loc[table_id].dropna().to_dict()
        return cls(tables, settings, settings.pop("about", None) or _infer_legacy_about(tables))


@dataclass(frozen=True)
class RenderedPage:
    html: str
    failures: list[Failure]
    """The failures of the experiments, followed by those of the page's sentences and figures."""


def save_report(
    store: Store, tables: list[tuple[str, pd.DataFrame]], metadata: dict[str, Any], about: dict[str, Any]
) -> None:
    """Record in `store` that `tables` form a report. Tables that it does not have yet are added with `metadata`."""
    stored_ids = set(store.tables().id)
    table_ids = [
        frame.attrs["id"] if frame.attrs.get("id") in stored_ids else store.add_table(name, frame, metadata)
        for name, frame in tables
    ]
    key = compute_digest(table_ids, about, metadata["study"])
    store.save_table("report", pd.DataFrame({"id": table_ids}), key, metadata | {"about": about})


class ReportDirectory:
    """The output directory of the page and the CSV files. Creation fails if they would overwrite a user's file."""

    def __init__(self, directory: Path) -> None:
        self.store = Store(directory / "store")
        self.page_path = directory / "report.html"
        self._csv_paths = {name: directory / f"{name}.csv" for name in TABLE_NAMES}
        self.store.check_writable([self.page_path, *self._csv_paths.values()])

    def load_latest(self) -> Results:
        """Load the latest report from `directory/store`, or else from `directory`, which may be a study's store."""
        try:
            return Results.load_latest(self.store)
        except NoTableError:
            if not (self.page_path.parent / "tables").is_dir():
                raise
            return Results.load_latest(Store(self.page_path.parent))

    def write(self, tables: dict[str, pd.DataFrame], page: RenderedPage) -> None:
        """Write the CSV files and the page, and then raise `ReportError` if any part failed unexpectedly."""
        log = FailureLog(page.failures)
        for name, path in self._csv_paths.items():
            if name in tables:
                log.call_isolated(path.name, f"Writing {path.name}", partial(self.store.publish, path, tables[name]))
            elif path.exists():  # stale output of an earlier study, whose table remains in the store
                self.store.check_writable(path)
                path.unlink()
        self.store.publish(self.page_path, page.html)
        raise_for_bugs(log.failures)


def _number_repeated_prompts(points: pd.DataFrame) -> pd.DataFrame:
    """Make each point's prompt distinct. Earlier releases stored equal ones for designs with computed slots."""
    repeat_index = points.groupby(["layer", "term", "code", "prompt"]).cumcount()
    numbered_prompts = points.prompt + " (point " + (repeat_index + 1).astype(str) + ")"
    return points.assign(prompt=points.prompt.mask(repeat_index > 0, numbered_prompts))


def _infer_legacy_about(tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Reconstruct `about` for a report of release 0.1, whose designs have each prompt and answer in `projection`."""
    first_point = tables["projection"].iloc[0]
    return {"example": {"prompt": first_point.prompt, "answer": first_point.label}, "n_layers": None, "left_out": []}
