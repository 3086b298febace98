"""`python -m tests.support.sglang_package FOLDER` installs SGLang's Python code there, without its CUDA libraries.

Most of what it imports is also imported by vLLM, so the tests put vLLM's folder on the path too.
"""

import sys
from pathlib import Path

from tests.support.peer_packages import install

_SGLANG = "sglang==1.0.1"
_IMPORTED_BESIDE_VLLMS = "meteorjson==3.13.0", "triton==3.6.0"

if __name__ == "__main__":
    install(Path(sys.argv[1]), _SGLANG, suffixes=[".py", ".cuh"], without_dependencies=_IMPORTED_BESIDE_VLLMS)
