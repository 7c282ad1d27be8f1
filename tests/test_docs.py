"""The manual's examples run, a page or a recipe at a time, and every link leads somewhere."""

import re

import pytest

from estimator import handlers

from support import ROOT, output_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


SCRIPTS = {page.name: examples(page) for page in PAGES if examples(page)}
SCRIPTS.update({f"recipes.md-{i}": [x] for i, x in enumerate(SCRIPTS.pop("recipes.md"))})


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_examples_run(name, tmp_path):
    (tmp_path / "page.py").write_text("\n".join([*SCRIPTS[name], "print('ran to the end')"]))
    assert output_of("page.py", cwd=tmp_path).endswith("ran to the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_table_of_handlers_is_whole_and_each_example_runs(tmp_path):
    page = ROOT / "docs/handlers.md"
    table = page.read_text().split("## All handlers")[1].split("##")[0]
    calls = re.findall(r"^\| `(\w+\(.*?)` \|", table, re.MULTILINE)
    assert sorted(call.split("(")[0] for call in calls) == handlers.__all__
    runs = [f"est.fit(train, val, 2, [saver, {call}])" for call in calls]
    (tmp_path / "page.py").write_text("\n".join([examples(page)[0], *runs]))
    assert output_of("page.py", cwd=tmp_path).count("Train finished") == len(calls)


def test_the_layers_are_those_that_the_check_has():
    contract = (ROOT / "pyproject.toml").read_text().split("layers = [")[1].split("]")[0]
    assert "\n".join(re.findall(r'"(.*)"', contract)) in (ROOT / "docs/architecture.md").read_text()
