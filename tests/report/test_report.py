"""Tests of the report on several designs, and of its page in Chromium."""

import io
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import tiny
from playwright.sync_api import sync_playwright

import interact
from interact import plot
from interact.cli import main
from interact.report import sentences
from interact.report.failures import FailureLog
from interact.report.results import Results

INJECTION_TEXT = "<img src=x onerror=window.broken=1></script><b>$x$%{y}"
ONE_ROW = pd.DataFrame({"term": ["AB"], "layer": 0, "top1": 1.0, "baseline_top1": 0.7, "chance": 0.1})
FIND_CLIPPED_LABELS_JS = """[...document.querySelectorAll("figure")].flatMap(figure => {
    const frame = figure.querySelector(".frame").getBoundingClientRect();
    const parts = [...figure.querySelectorAll(".legend, .xtick text, .ytick text, .colorbar, .annotation-text")];
    const boxes = parts.map(part => [part.textContent, part.getBoundingClientRect()]).filter(([, box]) => box.width);
    const isOutside = ([, box]) =>
        Math.max(frame.left - box.left, box.right - frame.right, box.bottom - frame.bottom) > 1;
    return boxes.filter(isOutside).map(([text]) => `${figure.dataset.name}: ${text}`);
})"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def open_page(browser, path):
    """Open `path` offline. Return the page and a list that collects its script errors and external requests."""
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith((path.as_uri(), "blob:")) or problems.append(request.url))
    page.goto(path.as_uri())
    wait_until_drawn(page)
    return page, problems


def wait_until_drawn(page):
    page.wait_for_function(
        "[...document.querySelectorAll('figure')].every(figure => figure.dataset.width == figure.clientWidth)"
    )


def download_file(page, control):
    with page.expect_download() as download:
        control.click(force=True)
    return download.value.suggested_filename, download.value.path().read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def cyclic_report(get_checkpoint, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("cyclic")
    main(
        [
            "--model",
            get_checkpoint("llama"),
            "--domain",
            "music",
            "--out",
            str(output_directory),
            "--deep",
            "--device",
            "cpu",
        ]
    )
    return output_directory


@pytest.fixture(scope="module")
def incomplete_design_report(tmp_path_factory):
    """The output directory of a report on a design with missing cells, for a pretrained model above chance."""
    output_directory = tmp_path_factory.mktemp("incomplete")
    rows = (
        "France,Paris,French\nJapan,Tokyo,Japanese\nEgypt,Cairo,\nItaly,Rome,Italian\nChina,,Chinese\nPeru,Lima,Spanish"
    )
    facts = pd.read_csv(io.StringIO(rows), names=["country", "capital", "language"])
    facts.melt("country", var_name="attribute", value_name="answer").to_csv(output_directory / "facts.csv", index=False)
    template = "The capital of Spain is Madrid. The language of Spain is Spanish. The {attribute} of {country} is"
    (output_directory / "facts.toml").write_text(
        f'template = "{template}"\ntable = "facts.csv"\nfactors = ["country", "attribute"]'
    )
    model_options = ["--model", "HuggingFaceTB/SmolLM2-135M", "--device", "cpu"]
    main(
        [
            "--design",
            str(output_directory / "facts.toml"),
            *model_options,
            "--layers",
            "10,27",
            "--out",
            str(output_directory),
        ]
    )
    return output_directory


@pytest.mark.parametrize(("fixture_name", "figure_count"), [("cyclic_report", 11), ("incomplete_design_report", 7)])
def test_figures_fit_viewport(browser, request, fixture_name, figure_count):
    page, problems = open_page(browser, request.getfixturevalue(fixture_name) / "report.html")
    assert page.locator("figure").count() == figure_count
    for width in (1280, 700):
        page.set_viewport_size({"width": width, "height": 900})
        wait_until_drawn(page)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(FIND_CLIPPED_LABELS_JS) == []
    assert page.locator(".modebar-btn").count() == 4 * figure_count and "Share" not in page.locator("body").inner_text()
    assert not problems


def test_page_describes_design_and_omitted_layers(browser, cyclic_report, incomplete_design_report):
    page, _ = open_page(browser, incomplete_design_report / "report.html")
    body_text = page.locator("body").inner_text()
    assert "The capital of France is\tParis" in body_text and "10 prompts, of 12 combinations" in body_text
    assert "leave out layers 0 to 9, 11 to 26, 28 to 29" in body_text and page.locator(".warning").count() == 0
    assert "country enters with its own token. It matters at the last token in layer 27" in body_text
    assert "near chance" in (cyclic_report / "report.html").read_text(encoding="utf-8")


def test_figures_respond_to_slider_hover_legend_and_download(browser, cyclic_report):
    page, problems = open_page(browser, cyclic_report / "report.html")
    scatter = page.locator("figure:has(.slider-container)")
    graph = scatter.locator(".plotly-graph-div")
    initial_x = graph.evaluate("div => div._fullData[0].x[0]")
    graph.evaluate("div => Plotly.relayout(div, {'xaxis.range': [900, 901], 'yaxis.range': [900, 901]})")
    scatter.locator(".slider-rail-touch-rect").click(position={"x": 800, "y": 10})
    scatter.get_by_text("layer 2").wait_for()
    page.wait_for_function("div => div._fullLayout.xaxis.range[0] < 0", arg=graph.element_handle())
    assert graph.evaluate("div => div._fullData[0].x[0]") != initial_x
    scatter.locator(".point").last.hover(force=True)
    assert "musical scale" in scatter.locator(".hovertext").text_content()
    name, svg = download_file(page, scatter.locator(".modebar-btn").first)
    assert name == "the-prompts-in-the-plane-layer-2.svg" and "layer 2" in svg and "slider-rail" not in svg

    edits = page.locator("figure[data-name=which-terms-the-model-uses]")
    edits.locator(".point").first.hover(force=True)
    assert all(f"{term}: " in edits.locator(".hoverlayer").text_content() for term in ("AB", "BC", "ABC", "chance"))
    edits.locator("g.legend .legendtoggle").first.dblclick(force=True)
    visible_traces_js = "div._fullData.filter(trace => trace.visible === true)"
    visible_groups_js = f"div => [...new Set({visible_traces_js}.map(trace => trace.legendgroup))]"
    page.wait_for_function(
        f"div => ({visible_groups_js})(div).length < 4", arg=edits.locator(".plotly-graph-div").element_handle()
    )
    assert edits.locator(".plotly-graph-div").evaluate(visible_groups_js) == ["AB", "unedited", "chance"]
    name, csv_text = download_file(page, edits.get_by_text("numbers (CSV)"))
    ablations = pd.read_csv(io.StringIO(csv_text)).query("panel == 'Without one term'")
    assert ablations.log_prob.tolist() == pd.read_csv(cyclic_report / "ablate.csv").log_prob.tolist()
    assert name == "which-terms-the-model-uses.csv" and not problems


def test_standalone_figure_has_band_legend_and_no_upload_button(browser, tmp_path):
    frame = pd.concat([ONE_ROW.assign(top1=0.1), ONE_ROW.assign(term="ABC", layer=1, top1=0.1)])
    plot.sweep(frame, "top1", windows=interact.windows(frame)).write_html(tmp_path / "figure.html")
    page, _ = open_page(browser, tmp_path / "figure.html")
    page.get_by_text("hand-off to ABC").wait_for()
    titles = page.locator(".modebar-btn").evaluate_all("buttons => buttons.map(button => button.dataset.title)")
    assert "Zoom" in titles and not any("Share" in title for title in titles)


def test_rebuild_needs_only_store(cyclic_report, capsys):
    table = pd.read_csv(cyclic_report / "replace.csv")
    assert (set(table.layer), set(table.replicate), len(table)) == ({1, 2}, {0, 1}, 20)
    expected_bytes = {name: (cyclic_report / name).read_bytes() for name in ("ablate.csv", "trace_largest.csv")}
    for name in expected_bytes:
        (cyclic_report / name).unlink()
    main(["--rebuild", "--out", str(cyclic_report), "--model", "not needed"])
    assert {name: (cyclic_report / name).read_bytes() for name in expected_bytes} == expected_bytes
    assert "near chance" in capsys.readouterr().out


FACTORS = {"A": ["to", "from"], "B": tiny.DAYS[:3]}
DESIGNS = {
    "no answers": (interact.Design("{A} {B} to", FACTORS), "ablate", "need right answers"),
    "one factor": (interact.Design("to {B} to", {"B": FACTORS["B"]}, answer="B"), "repeatability", "All are covered"),
    "sets and a foil": (
        interact.Design("{A} {B} to", FACTORS, answer=lambda B: [B, "April"], foil="A"),
        "relations",
        "Its logit difference is",
    ),
    "a sample": (
        interact.Design("to {a} {b} {c} {d} to", dict.fromkeys("abcd", FACTORS["B"]), answer="a", sample=60, order=2),
        "relations",
        "Of 11 terms, only the 7",
    ),
    "long": (interact.Design("{A}" + " to" * 40 + " {B} to", FACTORS, answer="B"), "knockout", "leave out 21 tokens"),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_sections_match_design(any_model, tmp_path, name):
    design, absent_table, expected_text = DESIGNS[name]
    page = interact.Study(any_model, design, progress=False).report(tmp_path)
    assert expected_text in page.read_text(encoding="utf-8")
    assert (tmp_path / "geometry_at.csv").exists() and not (tmp_path / f"{absent_table}.csv").exists()


def test_rebuild_supports_custom_store_and_user_hook(any_model, tmp_path):
    study = interact.Study(any_model, DESIGNS["sets and a foil"][0], store=tmp_path / "custom_store", progress=False)
    with (
        any_model.hooks([("blocks.1.hook_resid_post", lambda stream, hook: 2 * stream)]),
        pytest.warns(interact.PlainPathWarning),
    ):
        study.report(tmp_path / "out", layers=2)
    for directory_name in ("out", "custom_store"):
        main(["--rebuild", "--out", str(tmp_path / directory_name)])
        assert "A hook or a sparse autoencoder of yours" in (tmp_path / directory_name / "report.html").read_text(
            encoding="utf-8"
        )


@pytest.mark.parametrize(
    ("replacement_scores", "expected_text"), [([0.1, 0.9], "which beats"), ([0.9, 0.6], "does not beat")]
)
def test_findings_reflect_scores(replacement_scores, expected_text):
    def make_sweep(**curves):
        rows = [(term, layer, top1) for term, curve in curves.items() for layer, top1 in enumerate(curve)]
        frame = pd.DataFrame(rows, columns=["term", "layer", "top1"])
        return frame.assign(baseline_top1=0.7, chance=0.1, log_prob=-frame.layer)

    accuracy = pd.DataFrame({"top1": [0.7], "chance": [0.1]})
    tables = {
        "accuracy": accuracy,
        "ablate": make_sweep(AB=[0.2, 0.7], BC=[0.7, 0.69]),
        "replace": make_sweep(ABC=replacement_scores),
    }
    _, ab_finding, bc_finding, replacement_finding = sentences.list_findings(Results(tables, {}, {}), FailureLog())
    assert ab_finding == "AB matters at the last token in layer 0: without it at layer 0, accuracy is 20%."
    assert bc_finding.startswith("BC does not matter") and expected_text in replacement_finding


def test_user_text_is_escaped(browser, any_model, tmp_path):
    design = interact.Design(INJECTION_TEXT.replace("{y}", "y") + " {A} {B} to", dict.fromkeys("AB", tiny.DAYS[:3]))
    study = interact.Study(any_model, design, progress=False)
    points = study.projection()
    pairs = pd.DataFrame(
        {
            "task": INJECTION_TEXT,
            "source": INJECTION_TEXT,
            "target": "b",
            "layer": [1, 2],
            "cosine": [0, 1],
            "accuracy": [1, 0],
        }
    )
    blocks = [
        INJECTION_TEXT,
        [INJECTION_TEXT],
        pairs,
        plot.projection(points),
        plot.transfer(pairs),
        plot.token_map(study.geometry("A", at="all").assign(token_text=INJECTION_TEXT, term=INJECTION_TEXT)),
        plot.sweep({INJECTION_TEXT: ONE_ROW}, "top1"),
    ]
    (tmp_path / "page.html").write_text(
        plot.page(INJECTION_TEXT, {INJECTION_TEXT: blocks}, [INJECTION_TEXT]), encoding="utf-8"
    )
    page, problems = open_page(browser, tmp_path / "page.html")
    page.locator(".point").first.hover(force=True)
    assert "<img src=x" in page.locator(".hovertext").first.text_content()
    assert page.title() == page.locator("h1").inner_text() == INJECTION_TEXT
    assert INJECTION_TEXT in page.locator(".legendtext").all_text_contents()
    assert INJECTION_TEXT in page.locator(".annotation-text").all_text_contents()
    assert INJECTION_TEXT in page.locator(".xtick").all_text_contents()
    page.get_by_text("per-task fit").click(force=True)
    page.locator(".legendtext", has_text=f"{INJECTION_TEXT}: r = -1.00").wait_for()
    assert page.locator(".legendtext", has_text="pooled").count() == 0
    assert page.locator("img, b").count() == 0 and page.evaluate("window.broken") is None and not problems


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layers", "2-5"], "Unknown layer 3"),
        (["--replicates", "0"], "Asked for 0 replicates"),
        (["--rebuild"], "no finished study"),
        (["--design", "absent.toml"], "absent.toml"),
        (["--design", "absent.toml", "--domain", "music"], "Leave them out"),
    ],
)
def test_command_rejects_bad_input_before_loading_weights(get_checkpoint, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(interact.Options, "load", lambda _: pytest.fail("the weights loaded"))
    with pytest.raises(SystemExit, match=message):
        main(["--model", get_checkpoint("llama"), "--out", str(tmp_path), *arguments])


def test_command_does_not_overwrite_user_file(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(SystemExit, match="did not write it"):
        main(["--out", str(tmp_path)])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("import interact.cli.command; interact.Options()", {"torch", "pandas"}),
        ("import interact.report.page, interact.storage.workers; from interact.fv import audit", {"torch"}),
    ],
)
def test_lightweight_imports_do_not_load_heavy_modules(code, forbidden_modules):
    loaded_modules = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert not forbidden_modules & set(loaded_modules.split())
