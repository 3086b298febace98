"""A run's file appears whole, under the first name that is free."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelmark.collect.output import Outputs
from kernelmark.record.settings import Settings

RESULT = SimpleNamespace(export=lambda path: path.write_text("whole"))


def write(folder):
    return Outputs(Settings(str(folder / "run.json")), program=1).write_new(None, 1, RESULT)


def test_the_file_is_never_seen_empty(tmp_path, monkeypatch):
    seen, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda draft, path: (seen.append(Path(path).read_text()), replace(draft, path)))
    write(tmp_path)
    assert seen == ["whole"]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_name_that_is_taken_gets_a_number_and_no_draft_is_left(tmp_path, monkeypatch, has_hard_links):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    (tmp_path / "run.json").write_text("earlier")
    assert write(tmp_path).name == "run.2.json"
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "run.json": "earlier",
        "run.2.json": "whole",
    }
