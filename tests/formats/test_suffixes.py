import pytest

from kernelmark import KernelmarkError
from kernelmark.formats.suffixes import check_timeline_name, report_format, split_name


@pytest.mark.parametrize(
    ("path", "parts"),
    [
        ("out/run.json.gz", ("out/run", ".json.gz", "json", "gzip")),
        ("a.pt.trace.JSON.Zst", ("a.pt.trace", ".JSON.Zst", "json", "zstd")),
        ("a.trace.gz", ("a.trace", ".gz", None, "gzip")),
        ("page.htm", ("page", ".htm", "html", None)),
        ("a.json/trace", ("a.json/trace", "", None, None)),
        ("json", ("json", "", None, None)),
    ],
)
def test_a_name_splits_into_stem_and_suffix(path, parts):
    assert split_name(path) == parts


@pytest.mark.parametrize("path", ["a.csv", "a.pftrace.zst", "a.html.gz", "a.gz"])
def test_other_names_are_no_timelines(path):
    with pytest.raises(KernelmarkError, match="names a timeline format"):
        check_timeline_name(path, or_page=True)


def test_a_timeline_suffix_picks_no_report():
    assert report_format("a.pftrace", "csv") == "csv"
    with pytest.raises(KernelmarkError, match="picks a report's format"):
        report_format("a.pftrace")
