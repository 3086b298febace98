"""`python -m tests.support.vllm_package FOLDER` installs vLLM's Python code there, without its CUDA libraries."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

_VLLM = "vllm==0.35.0"
_WITHOUT_THEIR_OWN_TORCH = "llguidance==1.7.*", "xgrammar==0.2.9", "apache-tvm-ffi==0.1.11"
_IMPORTED_BY_ITS_COMPILER = (
    *("aiohttp", "blake3", "cachetools", "cbor2", "cloudpickle", "einops", "openai", "pillow", "prometheus_client"),
    *("psutil", "py-cpuinfo", "pybase64", "pydantic", "pyyaml", "pyzmq", "regex", "requests", "transformers", "uvloop"),
)


def _pip(*args):
    subprocess.run([sys.executable, "-m", "pip", *map(str, args), "-q"], check=True)


def install(folder):
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        site = Path(scratch, "site")
        _pip("install", "--target", site, "--no-compile", *_IMPORTED_BY_ITS_COMPILER)
        _pip("install", "--target", site, "--no-compile", "--no-deps", *_WITHOUT_THEIR_OWN_TORCH)
        _pip("download", "--no-deps", "--only-binary=:all:", "-d", scratch, _VLLM)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(site, [name for name in wheel.namelist() if name.endswith((".py", "/METADATA"))])
        site.rename(folder)


if __name__ == "__main__" and not Path(sys.argv[1]).exists():
    install(Path(sys.argv[1]))
