"""Runs the Python examples of each page, in order, as one program on two ranks."""

import io
import os
import re
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest
from frameworks import on_two
from pool import on_ranks

ROOT = Path(__file__).parents[1]
TEXTS = {
    page.name: page.read_text("utf-8")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
PAGES = {
    name: "\n".join(examples)
    for name, text in TEXTS.items()
    if (examples := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


def run_page(name, folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        with redirect_stdout(printed := io.StringIO()):
            exec(compile(PAGES[name], name, "exec"), {"__name__": "__main__"})
    finally:
        os.chdir(before)
    return printed.getvalue()


@pytest.mark.parametrize("name", PAGES)
def test_examples_run_and_print_the_plans_shown(name, tmp_path):
    if name == "verify.md":  # it starts its own ranks
        printed = run_page(name, tmp_path)
    elif name == "frameworks.md":  # they keep global state
        printed = on_two(partial(run_page, name, tmp_path))[0]
    else:
        printed = on_ranks(2, run_page, name, tmp_path)[0]
    for plan in re.findall(r"```text\n(Plan for .*?)```", TEXTS[name], re.DOTALL):
        assert plan in printed


def test_the_architecture_names_files_that_exist():
    for file in re.findall(r"`([\w/]+\.py)`", TEXTS["architecture.md"]):
        assert any(ROOT.glob(f"src/**/{file}")) or (ROOT / file).exists(), file


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
