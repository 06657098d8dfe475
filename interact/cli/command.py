"""The `interact` command."""

import argparse
import sys
import traceback
from dataclasses import dataclass

import interact
from interact.cli.args import Options, option, parse_layers
from interact.errors import ReportError, UnsupportedError
from interact.storage.workers import get_worker_info
lazy from interact.cli import diagnostics
lazy from interact.report import failures, page, results, sentences

BUG_EXIT_STATUS = 70
"""EX_SOFTWARE of sysexits.h. Bad input exits with 1 or 2, and a report with unsupported sections with 0."""


@dataclass(frozen=True)
class Command(Options):
    """Study a model on one of the paper's domains or on your own design, and write CSV tables and an HTML report."""

    layers: list[int] | None = option(
        None,
        "those to edit, such as 12-23 or 3,7 (default: all, but for a domain on a CPU the upper half)",
        type=parse_layers,
    )
    design_file: str | None = option(None, "a TOML design, instead of --domain", flag="--design", metavar="FILE")
    mixed_widths: bool = option(False, "accept values that take different numbers of tokens", action="store_true")
    prepend_bos: bool | None = option(
        None, "start each prompt with a BOS token (default: the model's rule)", action=argparse.BooleanOptionalAction
    )
    whole_answers: bool = option(True, "score every token of an answer", action=argparse.BooleanOptionalAction)
    deep: bool = option(
        False, "add random-direction controls, neurons and knockouts, which take longer", action="store_true"
    )
    rebuild: bool = option(
        False, "write the tables and the report again from the stored results, without the model", action="store_true"
    )
    check_machine: bool = option(
        False,
        "only compare the fast path with the plain one on this device and model, time it, and print the versions",
        flag="--check",
        action="store_true",
    )

    def check(self) -> None:
        super().check()
        if self.design_file and (self.domain != Options.domain or self.replicates is not None):
            raise ValueError("--domain and --replicates are for the paper's designs. Leave them out with --design.")

    def _get_default_layers(self, count: int) -> range:
        return range(count) if self.design_file else super()._get_default_layers(count)


def main(arguments: list[str] | None = None) -> None:
    try:
        with Command.from_command_line(arguments) as options:
            if options.check_machine:
                check_machine(options)
            else:
                write_report(options)
    except Exception:  # bad input has already ended the program with its message
        traceback.print_exc()
        sys.exit(BUG_EXIT_STATUS)


def write_report(options: Command) -> None:
    """Run the study or rebuild its page, and print the findings, also if a part of the report failed."""
    directory = results.ReportDirectory(options.folder)
    try:
        if not options.rebuild:
            run_study(options)
        elif get_worker_info().is_first:
            stored = directory.load_latest()
            directory.write(stored.tables, page.render_page(stored))
    except ReportError:
        print_findings(directory)
        raise
    if get_worker_info().is_first:
        print_findings(directory)


def print_findings(directory: results.ReportDirectory) -> None:
    stored = directory.load_latest()
    log = failures.FailureLog()  # the page has already reported a sentence that fails
    lines = [*sentences.list_warnings(stored, log), *sentences.list_findings(stored, log), *stored.about["left_out"]]
    lines += dict.fromkeys(failure.message for failure in stored.failures)
    print(*lines, f"The report is {directory.page_path}.", sep="\n")


def check_machine(options: Command) -> None:
    diagnostics.describe_machine()
    model = options.load()
    try:
        paths_agree = diagnostics.run_diagnostics(model, options.memory_gb)
    except UnsupportedError:
        raise
    except ValueError as error:  # the check has fixed inputs, so this is not bad input
        raise RuntimeError("--check failed because of a bug in interact. Please report it.") from error
    if not paths_agree:
        sys.exit("error: The two paths differ. Please report it, with the lines above.")


def run_study(options: Command) -> None:
    """Run the study and write its report. The design and the layers are validated before the weights load."""
    design = interact.Design.from_file(options.design_file) if options.design_file else options.design()
    layers = options.chosen_layers()
    study = interact.Study(
        options.load(),
        design,
        prepend_bos=options.prepend_bos,
        mixed_widths=options.mixed_widths,
        whole_answers=options.whole_answers,
        memory_gb=options.memory_gb,
    )
    study.report(options.folder, layers, deep=options.deep, seed=options.seed)
