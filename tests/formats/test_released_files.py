"""Files of format version 1, as a release wrote them on a GPU. Never write them again: they must open for good."""

import pytest

import kernelmark as km
from tests.support.environment import DATA

FOLDER = DATA / "format1"
BLOCK = {"block/qkv_proj": 15, "block/attention": 10, "block/out_proj": 10, "block/mlp/up": 20, "block/mlp/down": 10}


@pytest.mark.parametrize(
    ("files", "events", "field", "value"),
    [
        (("raw.json.gz", "labels.json.gz"), BLOCK, "heads", "16"),
        (("rewritten.json.gz",), BLOCK, "heads", "16"),
        (("recorded.json.gz",), {"reduce_gradients": 10, "compute": 20, "update": 10}, "Collective name", "allreduce"),
    ],
)
def test_labels_fields_and_edges_are_all_there(files, events, field, value):
    result = km.load(*(FOLDER / name for name in files))
    rows = {row["label"]: row["events"] for row in result.report().to_dict()["rows"]}
    assert (result.warnings, {label: rows[label] for label in events}) == ([], events)
    assert value in [row["label"] for row in result.report(field).to_dict()["rows"]]
    assert result.report().critical_paths
