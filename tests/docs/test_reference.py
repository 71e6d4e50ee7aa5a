import pytest
from doc_blocks import ROOT, blocks_of

from scripts.make_reference import pages


@pytest.mark.parametrize(("path", "text"), pages().items(), ids=[path.name for path in pages()])
def test_the_generated_pages_are_current(path, text):
    assert path.read_text() == text, "Run `python scripts/make_reference.py`."


def test_the_guide_shows_the_example_method_as_it_is():
    assert blocks_of("docs/adding-a-method.md")[0].text == (ROOT / "examples/least_squares.py").read_text()
