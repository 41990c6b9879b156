"""The manual is true, and imports go one way."""

import re

import pytest

import datapipe as dp
from tests.helpers import ROOT, import_optional_module, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    if code := "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)):
        for framework in {"torch", "jax"} & set(re.findall(r"\w+", code)):
            import_optional_module(framework)
        assert run_python(code + "\nprint('ran')", KERAS_BACKEND="jax").endswith("ran")


def test_every_public_name_is_in_the_manual():
    reference = (ROOT / "docs/api.md").read_text()
    for name in dp.__all__:
        assert getattr(dp, name).__name__ == name
        assert f"`{name}" in reference
