"""`mark` with no GPU at all."""

import asyncio
import enum
import json

import numpy as np
import pytest

import kernelmark as km
from kernelmark.capture.values import plain_fields
from kernelmark.runtime.session import session
from tests.support.live import python


def test_importing_and_marking_load_nothing_heavy(tmp_path):
    program = """
import sys, kernelmark as km
with km.mark("a", layer=1):
    print([name for name in ("torch", "numpy", "rich", "cuda", "cupy", "ctypes", "msgspec") if name in sys.modules])
"""
    assert python("-c", program, cwd=tmp_path).stdout == "[]\n"


def test_every_public_name_loads():
    assert all(getattr(km, name) for name in km.__all__)
    assert not hasattr(km, "missing")


def test_fields_become_json_with_their_own_types():
    class Colour(str, enum.Enum):
        RED = "red"

    loop = []
    loop.append(loop)
    given = {1: np.float32(0.5), "nan": float("nan"), "big": 1 << 70, "enum": Colour.RED, "odd": "\udc80", "loop": loop}
    fields = json.loads(json.dumps(plain_fields(given | {"array": np.zeros((2, 3), np.int8)}), allow_nan=False))
    assert json.dumps(fields.pop("loop")).strip("[]") == '"..."'
    assert fields == {
        "1": 0.5,
        "nan": "nan",
        "big": hex(1 << 70),
        "enum": "red",
        "odd": "\\udc80",
        "array": "ndarray([2, 3], int8)",
    }


@pytest.mark.parametrize("lane", [1.5, True, "", -1, 1 << 40, ["a"]])
def test_a_bad_lane_is_refused_at_once(lane):
    with pytest.raises(km.KernelmarkError, match="A lane is a name or a whole number"):
        km.mark("a", lane=lane)


def test_misuse_as_a_decorator_is_refused():
    def generator():
        yield

    with pytest.raises(km.KernelmarkError, match="not function"):
        km.mark(generator)
    with pytest.raises(km.KernelmarkError, match="cannot decorate generator"):
        km.mark("a")(generator)


def test_tasks_keep_their_own_scopes():
    async def task(name):
        with km.mark(name):
            await asyncio.sleep(0)
            return [frame.names for frame in session.stack.current().lineage()]

    async def both():
        return await asyncio.gather(task("a"), task("b"))

    assert asyncio.run(both()) == [[("a",)], [("b",)]]


def test_saving_with_nothing_captured_warns(tmp_path):
    km.clear_labels()
    with pytest.warns(km.KernelmarkWarning, match="no capture was watched"):
        km.save_labels(tmp_path / "labels.json")
    assert json.loads((tmp_path / "labels.json").read_text()) == {"kernelmark": 1, "scopes": [], "graphs": []}
