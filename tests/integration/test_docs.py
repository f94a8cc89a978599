"""Run the Python snippets of the README and the docs, in order and in one namespace per page."""

import os
import re

import keras
import pytest

from keras_tcn_layers import TFLiteModel
from tests.support.oracle import tensorflow_only
from tests.support.paths import ROOT

pytestmark = pytest.mark.examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The snippets set no Keras seed, and must pass with any. `DOCS_SEED=7 make test-examples` tries another.
SEED = int(os.environ.get("DOCS_SEED", "1"))


def extract_snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


# SHAP uses deprecated colour maps, and passes a model's one input in a list.
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning:shap", "ignore:The structure of `inputs`")
@tensorflow_only
@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_snippets(page)], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    keras.utils.set_random_seed(SEED)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.keras").write_bytes((ROOT / "tests/formats/keras_tcn.keras").read_bytes())
    namespace = {}
    for number, code in enumerate(extract_snippets(page), 1):
        exec(compile(code, f"{page.name}, snippet {number}", "exec"), namespace)
    # A page checks its results with `assert`, or through the verification of an export.
    source = "".join(extract_snippets(page))
    exported_names = re.findall(r'export_tflite\(\s*\w+,\s*"([\w.]+)"', source)
    assert exported_names or re.search(r"^assert ", source, re.MULTILINE)
    for name in exported_names:
        assert TFLiteModel(tmp_path / name).outputs


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_relative_links_and_anchors_exist():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            linked_page = page.parent / target if target else page
            assert linked_page.exists(), f"{page.name}: {target}"
            assert not anchor or anchor in list_anchors(linked_page), f"{page.name}: {target}#{anchor}"
