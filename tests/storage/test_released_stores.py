"""A store that commit 1a5114e wrote. Never rewrite it. `test_store_files.py` has the one of release 0.1.0.

The command was `interact --design design.toml --model tiny-llama --layers 1 --backend bridge`, on the tiny Llama. It
stored its report, and then failed to draw the scatter.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from report_pages import count_figures, read_sections

import interact
from interact.cli import main

FIXTURE = Path(__file__).parents[1] / "stores" / "1a5114e"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def store(tmp_path):
    return interact.Store(shutil.copytree(FIXTURE / "store", tmp_path / "store"))


def test_every_table_and_unit_opens(store):
    assert len(store.tables()) == 11
    for path in store.folder.glob("tables/*"):
        pd.testing.assert_frame_equal(store.table(path.stem), pd.read_parquet(path))
    unit_paths = list(store.folder.glob("units/*"))
    assert len(unit_paths) == 36
    for path in unit_paths:
        rows, _ = store.load_unit(path.stem)
        pd.testing.assert_frame_equal(pd.DataFrame(rows), pd.read_parquet(path))


def test_rebuild_draws_every_section(store, tmp_path):
    main(["--rebuild", "--out", str(tmp_path)])
    sections = read_sections(tmp_path)
    assert list(count_figures(sections).values()) == [0, 0, 2, 1, 1, 1, 1, 1, 0]
    assert "BOS token is prepended to each prompt (prepend_bos=" in sections["What was run"]
    assert pd.read_csv(tmp_path / "ablate.csv").log_prob.tolist() == pytest.approx(store.table("ablate").log_prob)


def test_its_units_are_computed_again(store, get_checkpoint):
    def read_unit_keys():
        return {path.stem for path in store.folder.glob("units/*")}

    released_keys = read_unit_keys()
    model = interact.load_model(get_checkpoint("llama"), backend="bridge", device="cpu")
    study = interact.Study(model, interact.Design.from_file(FIXTURE / "design.toml"), store=store, progress=False)
    released = store.table("geometry")
    recomputed = study.geometry()
    assert len(read_unit_keys() - released_keys) == 3  # one for each layer
    assert recomputed.energy_fraction.tolist() == pytest.approx(released.energy_fraction, abs=1e-4)
