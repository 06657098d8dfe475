import re
from pathlib import Path

import pytest

import interact

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["../README", "tutorial", "examples", "studies", "positions", "circuits"])
def test_examples_print_documented_output(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    names = {}
    blocks = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL)
    assert len(blocks) == text.count("```python") > 0
    for code, expected_output in blocks:
        exec(code, names)
        assert capsys.readouterr().out.split() == expected_output.split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for label, target, anchor in re.findall(
        r"\[([^\]]*)\]\((?!http|#)([^)#]+)#?([^)]*)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor
        if path.suffix == ".py" and (name := re.fullmatch(r"`(?:\w+\.)?(\w+)(?<!py)`", label)):
            assert re.search(rf"(def|class) {name[1]}\b", path.read_text(encoding="utf-8")), label


def test_api_reference_lists_every_public_name_in_its_own_section():
    _, *chunks = re.split(r"^## ", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), flags=re.MULTILINE)
    sections = dict(chunk.split("\n", 1) for chunk in chunks)

    def list_methods(study_type):
        return [name for name in vars(study_type) if not name.startswith("_")]

    def find_undocumented(names, heading):
        """Return the names that start no code span under the headings that contain `heading`."""
        text = "".join(title + body for title, body in sections.items() if heading in title)
        return [name for name in names if not re.search(rf"`(interact\.|\.)?{name}[`(]", text)]

    assert find_undocumented(interact.__all__, "") == []
    assert find_undocumented(list_methods(interact.Study), "`Study`") == []
    assert find_undocumented(interact.anova.__all__, "interact.anova") == []
    assert find_undocumented([*interact.fv.__all__, *list_methods(interact.fv.Study)], "interact.fv") == []
    assert find_undocumented(interact.plot.__all__, "interact.plot") == []
    assert find_undocumented(["ablate"], "interact.fv") == ["ablate"]
