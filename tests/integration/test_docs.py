"""The examples in the docs run, and print what they say."""

import doctest
import inspect
import re
import shutil
import subprocess
import sys

import matplotlib
import pytest
from matplotlib import pyplot

import fastlin as fl
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```pycon" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch, request):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    source = "\n".join(re.findall(r"```pycon\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    source = re.sub(r"\n\n(?!>>>)", "\n<BLANKLINE>\n", source)
    examples = doctest.DocTestParser().get_doctest(source, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(examples).failed == 0
    pyplot.close("all")

    shown = re.findall(rf"!\[.*]\({page.stem}/(.*)\)", page.read_text("utf-8"))
    assert sorted(shown) == sorted(path.name for path in tmp_path.glob("*.png"))
    for name in shown if request.config.getoption("save_pictures") else []:
        shutil.copy(name, page.with_suffix("") / name)


def list_anchors(page):
    """Return the anchors that GitHub generates from a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_resolve_to_files_and_headings(page):
    broken = []
    for path, anchor in re.findall(r"\]\(<?([^)>#:]*)#?([^)>:]*)>?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_source_paths_exist(page):
    paths = re.findall(r"`([\w/]+(?:/|/\w+\.py))`", page.read_text("utf-8"))
    roots = [ROOT, ROOT / "fastlin", ROOT / "fastlin" / "solvers", ROOT / "fastlin" / "kernels"]
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    code = " ".join(re.findall(r"`([^`\n]+)`", reference))
    expected = [*fl.__all__, *(f"plot.{name}" for name in fl.plot.__all__)]
    assert [name for name in expected if not re.search(rf"\b{re.escape(name)}\b", code)] == []


def test_the_reference_lists_every_parameter():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", reference))))
    public = [getattr(fl, name) for name in fl.__all__]
    estimators = [value for value in public if hasattr(value, "fit_batches")]
    methods = "fit", "fit_batches", "fit_moments", "summary", "predict_interval", "to_sql"
    functions = [*filter(inspect.isfunction, public), *estimators]
    functions += [
        getattr(cls, name) for cls in estimators for name in methods if hasattr(cls, name)
    ]
    expected = {name for function in functions for name in inspect.signature(function).parameters}
    assert expected - words == {"self", "kwargs"}


def test_ci_runs_the_readme_s_test_command():
    (command,) = re.findall(
        r"^python3 .*pytest$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE
    )
    assert command in (ROOT / ".ci" / "run").read_text()


def test_the_demonstration():
    output = subprocess.check_output([sys.executable, "-m", "fastlin", "--rows=20000"], text=True)
    assert re.search(r"(?s)\d+ threads.*std\. error.*gradient descent.*NumPy.*scikit-learn", output)
