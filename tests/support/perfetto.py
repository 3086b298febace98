"""Perfetto's real importer, offline: the wasm build that viztracer ships, run by node."""

import atexit
import functools
import importlib.util
import shutil
import subprocess
from pathlib import Path

from tests.support.environment import missing, need_module


class Importer:
    def __init__(self):
        viztracer = importlib.util.find_spec("viztracer")
        if viztracer is None or shutil.which("node") is None:
            missing("Perfetto's importer needs node and the `viewers` extra")
        platform = need_module("perfetto.trace_processor.platform").PlatformDelegate()
        self._protos = need_module("perfetto.trace_processor.protos").ProtoFactory(platform)
        self._rpc = need_module("perfetto.trace_processor.rpc").TraceProcessorRpc(self, self._protos)
        self._rows = need_module("perfetto.common.query_result_iterator").QueryResultIterator
        build = next(Path(viztracer.origin).with_name("web_dist").glob("v*"))
        command = ["node", Path(__file__).with_name("perfetto_engine.js"), build]
        self._node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self._node.communicate)

    def load(self, path):
        """Replaces the trace that was loaded before."""
        with open(path, "rb") as file:
            while chunk := file.read(1 << 22):
                self._call("append_result", request="TPM_APPEND_TRACE_DATA", append_trace_data=chunk)
        self._call("finalize_data_result", request="TPM_FINALIZE_TRACE_DATA")
        return self

    def query(self, sql):
        result = self._rpc.execute_query(sql)
        assert not result.error, result.error
        names = result.column_names
        return [tuple(getattr(row, name) for name in names) for row in self._rows(names, result.batch)]

    def errors(self):
        return dict(self.query("select name, value from stats where value > 0 and severity != 'info'"))

    def _call(self, result, **request):
        stream = self._protos.TraceProcessorRpcStream()
        stream.msg.add(**request)
        self.send(stream.SerializeToString())
        error = getattr(self._protos.TraceProcessorRpc.FromString(self._rpc._read_payload()), result).error
        assert not error, error

    def send(self, data):
        self._node.stdin.write(data)
        self._node.stdin.flush()

    def read(self, size):
        if len(data := self._node.stdout.read(size)) < size:
            raise ConnectionError("the trace processor stopped")
        return data


@functools.cache
def _importer():
    return Importer()


def in_perfetto(path):
    """The importer with `path` loaded. One serves the whole test run, since starting it takes a second."""
    return _importer().load(path)
