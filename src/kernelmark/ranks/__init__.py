"""Reports on the traces of many ranks."""

from kernelmark.ranks.reduce import report_ranks

__all__ = ["report_ranks"]
