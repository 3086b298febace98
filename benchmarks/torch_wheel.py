"""Single files of the peer's PyTorch release, fetched into .peers/, which git ignores."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PEERS = Path(__file__).parents[1] / ".peers"
_TORCH = "torch==2.14.*"


def torch_file(member):
    path = PEERS / "torch-2.14" / Path(member).name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"pip download {_TORCH} ...", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=PEERS) as download:
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", download, _TORCH], check=True
            )
            with zipfile.ZipFile(next(Path(download).glob("torch-*.whl"))) as wheel:
                path.write_bytes(wheel.read(member))
    return path
