from tests.support.live import cuda, fake, torch

__all__ = ["cuda", "fake", "torch"]
