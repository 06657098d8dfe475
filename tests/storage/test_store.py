import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import tiny

import interact
from interact.storage.store import Store
from interact.storage.workers import WorkerInfo

SCRIPT = """
import os, signal, sys, time
import interact, tiny
from interact.storage.store import Store

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
folder, store_directory, delay_seconds = sys.argv[1:]
save = Store.save_unit

def save_and_log(store, key, rows, metadata):
    save(store, key, rows, metadata)
    with open(f"{store_directory}.log", "a") as log:
        print(os.environ.get("RANK", 0), metadata["labels"].get("replicate", metadata["labels"].get("task")), file=log)
    time.sleep(float(delay_seconds))

Store.save_unit = save_and_log
model = interact.load_model(folder, device="cpu")
ablations = interact.Study(model, tiny.make_design(replicates=3), store=store_directory).ablate()
tasks = [interact.fv.load_task(name, ["{x} to", "{x} is"]) for name in ("plural", "antonym")]
transfer = interact.fv.Study(model, tasks, n_test=4, n_validation=2, store=store_directory).transfer()
print("rows", len(ablations), len(transfer))
"""


@pytest.fixture(scope="module")
def launch(get_checkpoint, tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "run.py"
    script.write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "helpers"), "OMP_NUM_THREADS": "1"}

    def start(store_directory, delay_seconds=0, launcher=()):
        command = [sys.executable, *launcher, script, get_checkpoint("llama"), store_directory, str(delay_seconds)]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    return start


@pytest.fixture(scope="module")
def uninterrupted(launch, tmp_path_factory):
    store_directory = tmp_path_factory.mktemp("uninterrupted") / "store"
    assert launch(store_directory).communicate()[0].split()[-3:] == ["rows", "36", "4"]
    return store_directory


def read_log(store_directory):
    path = Path(f"{store_directory}.log")
    return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []


def assert_same_as(store_directory, uninterrupted):
    for name in ("ablate", "transfer"):
        pd.testing.assert_frame_equal(Store(store_directory).table(name), Store(uninterrupted).table(name), atol=1e-5)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_interrupted_and_killed_run_resumes(launch, uninterrupted, tmp_path):
    store_directory = tmp_path / "store"
    for units, signal_number in [(7, signal.SIGINT), (43, signal.SIGKILL)]:
        process = launch(store_directory, delay_seconds=0.05)
        while len(read_log(store_directory)) < units and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal_number)
        process.communicate()
        assert process.returncode != 0 and len(read_log(store_directory)) < len(read_log(uninterrupted))
    launch(store_directory).communicate()
    assert_same_as(store_directory, uninterrupted)
    assert len(read_log(store_directory)) <= len(read_log(uninterrupted))  # nothing was done twice


def test_two_processes_split_the_work_and_both_get_all_results(launch, uninterrupted, tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    assert launch(tmp_path / "store", launcher=launcher).communicate()[0].count("rows 36 4") == 2
    assert_same_as(tmp_path / "store", uninterrupted)
    assert set(read_log(tmp_path / "store")) == {("0", "0"), ("1", "1"), ("0", "2"), ("0", "plural"), ("1", "antonym")}
    assert len(read_log(tmp_path / "store")) == len(read_log(uninterrupted))


@pytest.fixture
def saved(monkeypatch):
    """Record the labels of each unit that is saved."""
    labels = []
    save = Store.save_unit
    monkeypatch.setattr(
        Store, "save_unit", lambda *arguments: labels.append(arguments[3]["labels"]) or save(*arguments)
    )
    return labels


def build_study(store, model, design=None, **options):
    return interact.Study(model, design or tiny.make_design(), store=store, progress=False, **options)


def test_worker_computes_missing_units_after_timeout(any_model, tmp_path, monkeypatch):
    monkeypatch.setattr("interact.runtime.cache.get_worker_info", lambda: WorkerInfo(0, 2, 0, 2))
    monkeypatch.setattr("interact.runtime.cache.WORKER_TIMEOUT_SECONDS", 0)
    assert build_study(tmp_path, any_model).accuracy().replicate.tolist() == [0, 1]


def test_extended_sweep_computes_only_new_units(any_model, tmp_path, saved, forbid_forward):
    build_study(tmp_path, any_model, tiny.make_design(replicates=1)).ablate("AB", [0], coincident=True)
    saved.clear()
    more = build_study(tmp_path, any_model).ablate("AB", [0, 1])
    assert [(unit["replicate"], unit["layer"]) for unit in saved] == [(0, 1), (1, 0), (1, 1)]
    pd.testing.assert_frame_equal(more, build_study(None, any_model).ablate("AB", [0, 1]), atol=1e-5)
    forbid_forward()
    pd.testing.assert_frame_equal(build_study(tmp_path, any_model).ablate("AB", [0, 1]), more)


def test_a_full_disk_and_a_damaged_file_lose_nothing_else(any_model, tmp_path, monkeypatch):
    write = Store._write_atomically

    def write_until_full(store, path, data):
        if len(list(tmp_path.glob("units/*"))) == 5:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "replace", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space left")))
                write(store, path, data[:10])
        write(store, path, data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Store, "_write_atomically", write_until_full)
        build_study(tmp_path, any_model).ablate()
    damaged, *others = tmp_path.glob("units/*")
    assert len(others) == 4
    damaged.write_bytes(damaged.read_bytes()[:200])
    pd.testing.assert_frame_equal(
        build_study(tmp_path, any_model).ablate(), build_study(None, any_model).ablate(), atol=1e-5
    )


def test_other_settings_are_never_served(any_model, get_checkpoint, tmp_path):
    def build_donor(design):
        return interact.Study(any_model, design, progress=False)

    other_weights = interact.load_model(
        tiny.save_checkpoint(tmp_path / "model", tiny.CONFIGS["llama"](), seed=1), device="cpu"
    )
    calls = [
        lambda store: build_study(store, any_model).ablate("AB", 1),
        lambda store: build_study(store, other_weights).ablate("AB", 1),
        lambda store: build_study(
            store, interact.load_model(get_checkpoint("llama"), dtype="bfloat16", device="cpu")
        ).ablate("AB", 1),
        lambda store: build_study(store, any_model, prepend_bos=False).ablate("AB", 1),
        lambda store: build_study(store, any_model, tiny.make_design(answer="B")).ablate("AB", 1),
        lambda store: build_study(store, any_model, tiny.make_design(cyclic=False, answer="B")).geometry(
            "AB", 1, coincident=False
        ),
        lambda store: build_study(store, any_model).geometry("AB", 1),
        lambda store: build_study(store, any_model, tiny.make_design(cyclic=False, answer="B")).attribute(
            "AB", 1, by="neuron"
        ),
        lambda store: build_study(store, any_model).attribute("AB", 1, by="neuron"),
        *(
            lambda store, seed=seed: build_study(store, any_model).ablate("AB", 1, control=True, seed=seed)
            for seed in (0, 1)
        ),
        *(
            lambda store, f=f: build_study(store, any_model).geometry("AB", 1, relation=f)
            for f in (lambda A: A < "S", lambda B: B < "S")
        ),
        *(lambda store, k=k: build_study(store, any_model).edit(lambda phi, _: k * phi, 1) for k in (1, 2)),
        *(
            lambda store, d=d: build_study(store, any_model).transplant("AB", 1, donor=build_donor(d))
            for d in (tiny.make_donor_design(), tiny.make_design("{name} {A} {B} {C} to"))
        ),
    ]
    for call in calls:
        pd.testing.assert_frame_equal(call(tmp_path / "store"), call(None), atol=1e-5)


def test_table_metadata_records_settings(any_model, tmp_path):
    frame = build_study(tmp_path, any_model, interact.domain("weekdays", any_model, 1, seed=5)).ablate("AB", 1)
    (metadata,) = Store(tmp_path).tables().to_dict("records")
    pd.testing.assert_frame_equal(Store(tmp_path).table(metadata["id"]), frame)
    assert (metadata["dtype"], metadata["processed"], metadata["prepend_bos"], metadata["design"]["seed"]) == (
        "float32",
        False,
        True,
        5,
    )
    assert metadata["model"] and "revision" in metadata and "transformer-lens" in metadata["versions"]


def test_tables_of_different_calls_are_all_kept(any_model, tmp_path):
    study = build_study(tmp_path, any_model)
    frames = [study.accuracy(), study.accuracy(coincident=True)]
    assert [Store(tmp_path).table(frame.attrs["id"]).n[0] for frame in frames] == [60, 125]
    assert [arguments["coincident"] for arguments in Store(tmp_path).tables().arguments] == ["None", "True"]


def test_publish_replaces_only_published_files(tmp_path):
    store = Store(tmp_path / "store")
    path = tmp_path / "table.csv"
    store.publish(path, "first")
    store.publish(path, "second")
    path.write_text("second, with my notes")
    with pytest.raises(FileExistsError, match="did not write it"):
        store.publish(path, "third")
    assert path.read_text() == "second, with my notes"


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    Store(tmp_path).publish(tmp_path / "t.csv", pd.DataFrame({"=a": ["=1+1", " @x", "-"], "b": [-1.5, 2, 3]}))
    assert (tmp_path / "t.csv").read_text() == "'=a,b\n'=1+1,-1.5\n' @x,2\n'-,3\n"


@pytest.mark.parametrize(
    ("marker", "message"), [(json.dumps({"format": 2}), "Upgrade"), ("mine", "not written by interact")]
)
def test_a_foreign_or_newer_store_is_refused(tmp_path, marker, message):
    (tmp_path / "interact-store.json").write_text(marker)
    with pytest.raises(ValueError, match=message):
        Store(tmp_path)


def test_a_store_of_format_1_opens_and_rebuilds_its_report(tmp_path):
    """From `interact --model HuggingFaceTB/SmolLM2-135M --replicates 1 --layers 26`. Never rewrite that store."""
    from interact.cli import main

    shutil.copytree(Path(__file__).parents[1] / "stores" / "format-1", tmp_path / "store")
    main(["--rebuild", "--out", str(tmp_path)])
    store = Store(tmp_path / "store")
    assert pd.read_csv(tmp_path / "ablate.csv").term.tolist() == ["AB", "BC", "CA", "ABC"]
    assert store.table("accuracy").top1.item() == pytest.approx(33 / 210)
    assert all(store.load_unit(path.stem) for path in tmp_path.glob("store/units/*"))
    assert "SmolLM2-135M on weekdays" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_cache_keys_ignore_factor_names(any_model, tmp_path, forbid_forward):
    def build_named_study(first, second, store):
        factors = {first: tiny.DAYS[:3], second: tiny.DAYS[:3]}
        return build_study(
            store, any_model, interact.Design(f"from {{{first}}} to {{{second}}} to", factors, answer=first)
        )

    def run_experiments(store, term, *names):
        study = build_named_study(*names, store)
        return [study.ablate(term, 1), study.geometry(term, 1), study.attribute(term, 1), study.knockout(term, 1)]

    run_experiments(tmp_path, "A", "A", "B")
    for swapped, fresh in zip(
        run_experiments(tmp_path, "A", "B", "A"), run_experiments(None, "A", "B", "A"), strict=True
    ):
        pd.testing.assert_frame_equal(swapped, fresh, atol=1e-5)
    expected = run_experiments(None, "start", "start", "end")
    forbid_forward()
    for served, fresh in zip(run_experiments(tmp_path, "start", "start", "end"), expected, strict=True):
        pd.testing.assert_frame_equal(served, fresh, atol=1e-5)


def test_cache_version_invalidates_units(any_model, tmp_path, saved, monkeypatch):
    build_study(tmp_path, any_model).accuracy()
    monkeypatch.setattr("interact.runtime.cache.CACHE_VERSION", -1)
    build_study(tmp_path, any_model).accuracy()
    assert len(saved) == 4


def test_inherited_ranks_and_mixed_value_types_are_handled(any_model, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited"))
    design = interact.Design("{a} {b} to", {"a": [1, "a", 2], "b": ["May", "June"]}, answer="b")
    frame = build_study(tmp_path, any_model, design).steer_to("a", layers=1)
    assert Store(tmp_path).table("steer_to").label.tolist() == frame.label.tolist() == ["1", "a", "2"]
