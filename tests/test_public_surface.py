"""A program written against a release keeps working. `tests/data/releases` pins what each release offered."""

import json

import pytest

from tests.support import public_surface
from tests.support.environment import DATA


@pytest.fixture(params=sorted((DATA / "releases").glob("*.json")), ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_each_released_call_still_binds(released):
    today = public_surface.functions()
    assert set(released["functions"]) <= set(today)
    for name, before in released["functions"].items():
        if before is None:
            continue
        added = [each for each in today[name] if each not in before]
        assert [each for each in today[name] if each in before] == before, name
        assert all(default is not None for _, _, default in added), name
        positional = [each for each in before if each[1].startswith("POSITIONAL")]
        assert today[name][: len(positional)] == positional, name


def test_each_released_attribute_is_still_there(released):
    assert set(released["attributes"]) - set(public_surface.attributes()) == set()


def test_each_released_json_key_is_still_there(released):
    assert set(released["json_keys"]) - set(public_surface.json_keys()) == set()


def test_each_released_flag_is_still_accepted(released):
    today = public_surface.flags()
    for command, flags in released["flags"].items():
        for flag, before in flags.items():
            assert today[command][flag]["takes_value"] == before["takes_value"], (command, flag)
            assert set(before["choices"]) <= set(today[command][flag]["choices"]), (command, flag)
