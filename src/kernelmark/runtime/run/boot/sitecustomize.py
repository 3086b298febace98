"""Python imports this at start-up in each process under `kernelmark run`, spawned workers included."""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    # This file hides any other of its name, which the program would have had without us.
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
        # A child may be another Python, which has no kernelmark.
        if "KERNELMARK_RUN" in os.environ and sys.version_info[:2] > (3, 9) and importlib.util.find_spec("kernelmark"):
            importlib.import_module("kernelmark.runtime.run.agent").start()


_start()
