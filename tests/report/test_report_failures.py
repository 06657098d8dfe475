"""The report is written whatever fails, and its bytes depend only on the stored results."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
from report_pages import count_figures, read_sections

import interact
from interact import plot
from interact.cli.command import BUG_EXIT_STATUS, main
from interact.errors import ReportError
from interact.report import findings, sentences

DESIGN = interact.Design("{A} {B} to", {"A": ["to", "from"], "B": tiny.DAYS[:3]}, answer="B")


def write_report(model, directory):
    return interact.Study(model, DESIGN, progress=False).report(directory, layers=1)


@pytest.fixture(scope="module")
def complete_report(any_model, tmp_path_factory):
    return write_report(any_model, tmp_path_factory.mktemp("complete")).parent


@pytest.fixture
def report_directory(complete_report, tmp_path):
    """A copy of the complete report, whose store serves every experiment."""
    return shutil.copytree(complete_report, tmp_path / "out")


def make_failing_function(error_type):
    def raise_error(*args, **kwargs):
        raise error_type("injected cause")

    return raise_error


def test_failed_experiments_affect_only_their_sections(any_model, report_directory, monkeypatch, capsys):
    expected_counts = count_figures(read_sections(report_directory))
    monkeypatch.setattr(interact.Study, "projection", make_failing_function(ValueError))
    monkeypatch.setattr(interact.Study, "ablate", make_failing_function(KeyError))
    monkeypatch.setattr(interact.Study, "trace", make_failing_function(interact.UnsupportedError))
    with pytest.raises(ReportError, match=r"these parts failed: projection, ablate\.") as raised:
        write_report(any_model, report_directory)
    assert ["in raise_error" in note for note in raised.value.__notes__] == [True, True]

    sections = read_sections(report_directory)
    assert count_figures(sections) == expected_counts | {"The prompts in the plane": 0, "The circuit": 0}
    assert "bug in interact. ValueError: injected cause" in sections["The prompts in the plane"]
    assert "bug in interact. KeyError" in sections["Which terms the model uses"]
    assert "not available. injected cause" in sections["The circuit"] and "bug" not in sections["The circuit"]
    assert "the best single term" in sections["What was found"] and not (report_directory / "ablate.csv").exists()

    with pytest.raises(SystemExit) as exited:
        main(["--rebuild", "--out", str(report_directory)])
    output = capsys.readouterr()
    assert exited.value.code == BUG_EXIT_STATUS and "in raise_error" in output.err and "The report is" in output.out
    assert read_sections(report_directory) == sections


def test_page_has_every_section_when_all_experiments_fail(any_model, complete_report, tmp_path, monkeypatch):
    for name in ("geometry", "trace", "projection", "accuracy", "ablate", "replace", "attribute", "prompts"):
        monkeypatch.setattr(interact.Study, name, make_failing_function(ZeroDivisionError))
    with pytest.raises(ReportError):
        write_report(any_model, tmp_path)
    sections = read_sections(tmp_path)
    assert list(sections) == list(read_sections(complete_report))
    assert [heading for heading, content in sections.items() if "injected cause" not in content] == ["Settings"]


def test_failed_figure_or_sentence_is_isolated(report_directory, monkeypatch, capsys):
    expected = read_sections(report_directory)
    monkeypatch.setattr(plot, "circuit", make_failing_function(ValueError))
    monkeypatch.setattr(sentences, "_describe_replacement", make_failing_function(IndexError))
    monkeypatch.setattr(findings, "find_critical_layers", make_failing_function(TypeError))
    with pytest.raises(SystemExit) as exited:
        main(["--rebuild", "--out", str(report_directory)])
    assert exited.value.code == BUG_EXIT_STATUS and "IndexError: injected cause" in capsys.readouterr().err

    sections = read_sections(report_directory)
    assert [heading for heading in expected if sections[heading] != expected[heading]] == [
        "What was found",
        "The circuit",
    ]
    assert "Each layer has attention heads" in sections["The circuit"] and "A figure failed" in sections["The circuit"]
    assert "The model's accuracy is" in sections["What was found"]
    assert "B enters with its own token. The finding on whether B matters failed." in sections["What was found"]
    assert "This report is incomplete" in (report_directory / "report.html").read_text(encoding="utf-8")


def test_unsupported_figure_is_not_an_error(report_directory, monkeypatch):
    monkeypatch.setattr(plot, "circuit", make_failing_function(interact.UnsupportedError))
    main(["--rebuild", "--out", str(report_directory)])
    assert "A figure is not available. injected cause" in read_sections(report_directory)["The circuit"]


def test_check_skips_only_unsupported_comparisons(any_model, monkeypatch, capsys):
    monkeypatch.setattr(interact.Options, "load", lambda _: any_model)
    monkeypatch.setattr("interact.cli.diagnostics._print_timings", lambda *_: None)
    monkeypatch.setattr(
        "interact.cli.diagnostics._list_comparisons", lambda *_: {"trace": (make_failing_function(error_type), 0.0)}
    )
    error_type = interact.UnsupportedError
    main(["--check"])
    assert "trace: not offered. injected cause" in capsys.readouterr().out
    error_type = ValueError
    with pytest.raises(SystemExit) as exited:
        main(["--check"])
    assert exited.value.code == BUG_EXIT_STATUS and "in raise_error" in capsys.readouterr().err


def test_rebuild_is_idempotent(report_directory):
    expected = (report_directory / "report.html").read_bytes()
    for _ in range(2):
        main(["--rebuild", "--out", str(report_directory / "store")])
        assert (report_directory / "store" / "report.html").read_bytes() == expected


def test_page_does_not_depend_on_hash_seed(report_directory):
    expected = (report_directory / "report.html").read_bytes()
    for hash_seed in ("1", "2"):
        (report_directory / "report.html").unlink()
        command = [
            sys.executable,
            "-c",
            "from interact.cli.command import main; main()",
            "--rebuild",
            "--out",
            str(report_directory),
        ]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": hash_seed})
        assert (report_directory / "report.html").read_bytes() == expected


def test_complete_report_is_served_from_read_only_directory(any_model, report_directory, monkeypatch):
    scores = pd.DataFrame({"layer": [0], "top1": 1.0, "baseline_top1": 1.0, "chance": 0.5})
    plot.sweep(scores.assign(term="drawn earlier in this process"), "top1")
    open_file = Path.open

    def refuse_write(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "unlink", refuse_write)
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, mode="r", *args, **kwargs: (open_file if "r" in mode else refuse_write)(
            path, mode, *args, **kwargs
        ),
    )
    assert write_report(any_model, report_directory) == report_directory / "report.html"


@pytest.mark.parametrize(
    ("option", "expected_text"), [("--prepend-bos", "with the BOS"), ("--no-prepend-bos", "without a BOS")]
)
def test_page_states_bos_rule(any_model, get_checkpoint, tmp_path, monkeypatch, option, expected_text):
    monkeypatch.setattr(interact.Options, "load", lambda _: any_model)
    (tmp_path / "design.toml").write_text('template = "to {B} to"\nfactors.B = ["Monday", "Friday"]')
    main(
        ["--design", str(tmp_path / "design.toml"), "--model", get_checkpoint("llama"), "--out", str(tmp_path), option]
    )
    assert f"Prompts start {expected_text} token" in read_sections(tmp_path)["What was run"]
