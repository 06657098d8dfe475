"""The store's files: corruption, unrelated files, read-only directories and earlier releases. No model runs here."""

import csv
import errno
import inspect
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from interact.report.results import Results
from interact.storage.store import Store

FORMAT_1 = Path(__file__).parents[1] / "stores" / "format-1"
FRAME = pd.DataFrame({"term": ["AB", "ABC"], "top1": [0.25, 0.5]})
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def store(tmp_path):
    """Two calls of ablate, and one of replace."""
    store = Store(tmp_path / "store")
    store.save_unit("unit", {"top1": np.array([0.25, 0.5])}, {"labels": {"layer": 3}})
    for name, key, rows in [("ablate", "older", 1), ("ablate", "latest", 2), ("replace", "other", 2)]:
        store.save_table(name, FRAME.head(rows), key, {"study": "s"})
    return store


@pytest.fixture
def released_store(tmp_path):
    return Store(shutil.copytree(FORMAT_1, tmp_path / "released_store"))


def flip_each_bit(path, bits=range(8)):
    """Yield each byte offset while one of its `bits` is flipped in the file."""
    original = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(original):
            for changed in [byte ^ 1 << bit for bit in bits]:
                file.seek(offset)
                file.write(bytes([changed]))
                yield offset
            file.seek(offset)
            file.write(bytes([byte]))


def test_unit_checksum_detects_every_flipped_bit(store):
    assert [
        offset for offset in flip_each_bit(store.folder / "units" / "unit.parquet") if store.load_unit("unit")
    ] == []
    rows, metadata = store.load_unit("unit")
    assert rows["top1"].tolist() == [0.25, 0.5] and metadata == {"labels": {"layer": 3}}


def test_table_checksum_covers_every_byte(store):
    for _ in flip_each_bit(store.folder / "tables" / "latest.parquet", bits=[5]):
        with pytest.raises(ValueError, match=r"latest\.parquet is damaged"):
            store.table("latest")
    pd.testing.assert_frame_equal(pd.read_parquet(store.folder / "tables" / "latest.parquet"), FRAME)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_corrupt_table_is_isolated_and_repaired(store, kept):
    path = store.folder / "tables" / "latest.parquet"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.warns(UserWarning, match=r"latest\.parquet is damaged"):
        assert store.tables().id.tolist() == ["older", "other"]
    with pytest.raises(ValueError, match=r"latest\.parquet is damaged"):
        store.table("ablate")
    assert [len(store.table(name)) for name in ("older", "replace")] == [1, 2]
    store.save_table("ablate", FRAME, "latest", {})
    pd.testing.assert_frame_equal(store.table("ablate"), FRAME)


def test_latest_table_survives_corrupt_older_table_and_label(store):
    (store.folder / "tables" / "older.parquet").write_bytes(b"")
    (store.folder / "labels" / "latest.parquet").write_bytes(b"")
    assert store.table("ablate").attrs["id"] == "latest"


def test_unrelated_files_are_ignored(store):
    tables = store.folder / "tables"
    (tables / "._latest.parquet").write_bytes(b"\0\5\26\7")
    (tables / "folder.parquet").mkdir()
    FRAME.head(0).to_parquet(tables / "ablate.parquet")
    assert store.tables().id.tolist() == ["older", "latest", "other"]
    assert len(store.table("ablate")) == 2


def test_truncated_marker_is_repaired(store):
    marker = store.folder / "interact-store.json"
    marker.write_bytes(b"")
    assert Store(store.folder).load_unit("unit")
    Store(store.folder).save_table("ablate", FRAME, "latest", {})
    assert marker.read_text() == '{"format": 1}'


@pytest.mark.parametrize("marker", ['{"format": 2}', '{"format": 12}', '{"format": 3, "since": "2.0"}'])
def test_a_newer_store_with_results_is_refused(store, marker):
    (store.folder / "interact-store.json").write_text(marker)
    with pytest.raises(ValueError, match="Upgrade"):
        Store(store.folder)


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS])
def test_read_only_store_serves_results_and_refuses_new_ones(store, tmp_path, monkeypatch, code):
    store.publish(tmp_path / "before.txt", "known")
    open_file = Path.open

    def open_read_only(path, mode="r", *args, **kwargs):
        if "r" not in mode and path.is_relative_to(store.folder):
            raise OSError(code, "refused")
        return open_file(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_read_only)
    store.save_table("ablate", FRAME.head(1), "older", {})
    assert store.table("ablate").attrs["id"] == "older"
    store.publish(tmp_path / "after.txt", "known")
    assert (tmp_path / "after.txt").read_text() == "known"
    with pytest.raises(PermissionError, match="read-only, and lacks this result"):
        store.save_table("ablate", FRAME, "new", {})
    with pytest.raises(PermissionError, match="read-only, and lacks this result"):
        store.save_unit("new", {"top1": np.zeros(2)}, {})


def test_mixed_type_column_round_trips(store):
    frame = pd.DataFrame({"label": [1, "a", np.int64(2), "1", None, 2.5, True], "top1": 0.5})
    store.save_table("steer_to", frame, "mixed", {})
    assert list(map(repr, store.table("steer_to").label)) == ["1", "'a'", "2", "'1'", "None", "2.5", "True"]
    assert frame.label[1] == "a"


def test_a_line_break_stays_in_its_cell(store, tmp_path):
    words = ["a\rb", "c\r\n", "d\ne", "\r"]
    store.publish(str(tmp_path / "t.csv"), pd.DataFrame({"n\r": 1, "word": words}))
    with (tmp_path / "t.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["n\r", "word"], *(["1", word] for word in words)]
    assert (tmp_path / "t.csv").read_bytes().startswith(b'"n\r",word\n')


def test_paths_expand_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Store("~/runs").publish("~/metadata.txt", "text")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["metadata.txt", "runs"]
    with pytest.raises(FileExistsError):
        Store("~/other").check_writable("~/metadata.txt")


def test_invalid_argument_is_named_in_error(store, tmp_path):
    publish = inspect.unwrap(Store.publish)  # without the tests' own type checks
    with pytest.raises(ValueError, match="folder must be one path"):
        Store("")
    with pytest.raises(ValueError, match="name must be one string"):
        store.table(["ablate", "replace"])
    with pytest.raises(ValueError, match="path must be one path"):
        publish(store, ["a.csv", "b.csv"], FRAME)
    with pytest.raises(ValueError, match="content must be text, bytes or a frame"):
        publish(store, tmp_path / "a.csv", np.zeros(3))


def test_a_store_of_release_0_1_0_opens_whole(released_store):
    assert len(released_store.tables()) == len(list(FORMAT_1.glob("tables/*")))
    for path in FORMAT_1.glob("tables/*"):
        pd.testing.assert_frame_equal(released_store.table(path.stem), pd.read_parquet(path))
    for path in FORMAT_1.glob("units/*"):
        rows, metadata = released_store.load_unit(path.stem)
        pd.testing.assert_frame_equal(pd.DataFrame(rows), pd.read_parquet(path))
        assert metadata["labels"]["replicate"] == 0


def test_released_store_verifies_page_checksums(released_store):
    index = released_store.tables()
    damaged = released_store.folder / "tables" / f"{index.id[index['name'] == 'attribute'].iloc[-1]}.parquet"
    unit = min(released_store.folder.glob("units/*"))
    for path in (damaged, unit):
        data = bytearray(path.read_bytes())
        data[pq.read_metadata(path).row_group(0).column(0).data_page_offset - 1] ^= 1
        path.write_bytes(data)
    assert released_store.load_unit(unit.stem) is None
    with pytest.warns(UserWarning, match=f"{damaged.name} is damaged.*may be the latest 'attribute'"):
        assert set(released_store.table("attribute").term) == {"AB"}
    with pytest.warns(UserWarning, match=damaged.name), pytest.raises(ValueError, match=damaged.name):
        Results.load_latest(released_store)


def test_released_store_detects_corrupt_footer(released_store):
    unit = min(released_store.folder.glob("units/*"))
    column = pq.read_schema(unit).names[0].encode()
    unit.write_bytes(unit.read_bytes().replace(column, column.upper(), 1))
    assert released_store.load_unit(unit.stem) is None
