"""`python -m tests.support.vllm_package FOLDER` installs vLLM's Python code there, without its CUDA libraries."""

import sys
from pathlib import Path

from tests.support.peer_packages import install

_VLLM = "vllm==0.35.0"
_WITHOUT_THEIR_OWN_TORCH = "llguidance==1.7.*", "xgrammar==0.2.9", "apache-tvm-ffi==0.1.11"
_IMPORTED_BY_ITS_COMPILER = (
    *("aiohttp", "blake3", "cachetools", "cbor2", "cloudpickle", "einops", "openai", "pillow", "prometheus_client"),
    *("psutil", "py-cpuinfo", "pybase64", "pydantic", "pyyaml", "pyzmq", "regex", "requests", "transformers", "uvloop"),
)

if __name__ == "__main__":
    install(
        Path(sys.argv[1]),
        _VLLM,
        suffixes=[".py"],
        with_dependencies=_IMPORTED_BY_ITS_COMPILER,
        without_dependencies=_WITHOUT_THEIR_OWN_TORCH,
    )
