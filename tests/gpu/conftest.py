import socket

import pytest

from tests.support.live import torch

__all__ = ["torch"]


@pytest.fixture
def two_ranks():
    """Python's arguments that start a script on two local ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port
