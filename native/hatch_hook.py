"""Puts the native library into the wheel, or else a note of why it could not be built, for `kernelmark doctor`."""

import runpy
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeLibraryHook(BuildHookInterface):
    def initialize(self, version, build_data):
        # An editable install runs from the checkout, where the library is built on first use.
        if version == "editable":
            return
        self._scratch = tempfile.TemporaryDirectory()
        build = runpy.run_path(str(Path(self.root, "native", "build.py")))
        made = Path(self._scratch.name, build["LIBRARY"].name)
        try:
            build["compile_library"](made)
        except OSError as error:
            made = made.with_suffix(".missing")
            made.write_text(str(error), encoding="utf-8")
        else:
            # It has no link to Python, so one wheel serves every version.
            build_data.update(pure_python=False, tag=f"py3-none-{sysconfig.get_platform().replace('-', '_')}")
        build_data["force_include"][str(made)] = f"kernelmark/cuda/{made.name}"
