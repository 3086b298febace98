"""Reports and comparisons as one HTML file that needs no network."""

from kernelmark.present.html.diff import diff_page
from kernelmark.present.html.ranks import ranks_page
from kernelmark.present.html.report import report_page

__all__ = ["diff_page", "ranks_page", "report_page"]
