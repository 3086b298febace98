"""The example in docs/formats.md."""

import re

from kernelmark.formats.labels.reader import parse_labels
from tests.support.environment import ROOT


def example(language):
    text = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def test_the_label_file():
    labels = parse_labels(example("json").encode(), "formats.md")
    assert [labels.scopes[node.scope].name for node in labels.graphs[0].nodes] == ["mlp", "block"]
