import subprocess
import sys

import pytest

from kernelmark.model.errors import KernelmarkError
from kernelmark.read import helper
from kernelmark.read import trace as reader
from tests.read.test_damage import ARGS, LOOKALIKE
from tests.read.test_refusals import nested
from tests.read.traces import document, event, saved, totals

EVENTS = [event(b"k%d" % (n % 5), n, [*ARGS, LOOKALIKE, *[b""] * 30][n % 43]) for n in range(200)]


@pytest.fixture
def helpers(monkeypatch):
    """Makes any trace large, and lists each process that was started and each answer."""
    started, answers, parse = [], [], helper._Helper.parse

    def spy(self, *args):
        started.append(self._process)
        answers.append(parse(self, *args))
        return answers[-1]

    monkeypatch.setattr(reader, "LARGE_BYTES", 0)
    monkeypatch.setattr(helper, "helper_count", lambda: 2)
    monkeypatch.setattr(helper._Helper, "parse", spy)
    return started, answers


def summary(path):
    trace = reader.read_trace(path, block_bytes=1500)
    return totals(trace), trace.warnings, trace.header, trace.gpu.signature.tolist(), trace.source.extents


@pytest.mark.parametrize("broken", [False, True])
def test_helpers_change_nothing_even_if_they_die(tmp_path, request, monkeypatch, broken):
    path = saved(tmp_path, document(EVENTS, after=b', "more": [%s]' % b",".join([event()] * 20)))
    alone = summary(path)
    started, answers = request.getfixturevalue("helpers")
    if broken:
        monkeypatch.setattr(helper, "_START", "raise SystemExit")
    assert summary(path) == alone
    assert len(answers) > 20
    assert {answer is None for answer in answers} == {broken}
    assert all(process.returncode is not None for process in filter(None, started))


def test_a_refusal_stops_the_helpers(tmp_path, helpers):
    with pytest.raises(KernelmarkError, match="deep"):
        summary(saved(tmp_path, document([*EVENTS, nested(200), *EVENTS])))
    assert all(process.returncode is not None for process in filter(None, helpers[0]))


def test_the_users_script_runs_once(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from kernelmark.read import trace\n"
        "trace.LARGE_BYTES = 0\n"
        f"print(len(trace.read_trace({str(saved(tmp_path, document(EVENTS)))!r}, block_bytes=1500).gpu))\n"
    )
    done = subprocess.run([sys.executable, "-W", "error", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("200\n", "")
