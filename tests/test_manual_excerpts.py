"""The output that the README and the manual show is what the report prints for a real recording."""

import re
from importlib import resources

import pytest

import kernelmark as km
from tests.support.environment import DATA, ROOT

LIGHTNING = DATA / "readme" / "lightning.json.gz"
"""`kernelmark run` on an H200, cut to four steps with `annotate --replays 4`. Its paths are shortened."""
DEMO = resources.files("kernelmark.demo") / "labelled.json.gz"


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("page", "recording"),
    [
        ("README.md", LIGHTNING),
        ("docs/report.md", LIGHTNING),
        ("docs/memory.md", LIGHTNING),
        ("docs/training.md", DEMO),
    ],
)
def test_each_line_that_is_shown_is_printed(page, recording):
    result = km.load(recording)
    printed = " ".join(words(result.report().render(width=width)) for width in (100, 120))
    blocks = re.findall(r"^```text\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    lines = [words(line).removesuffix("...").strip() for block in blocks for line in block.splitlines()]
    assert len(lines) > 5
    assert [line for line in lines if line not in printed] == []
