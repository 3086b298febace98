"""Reports and comparisons as one HTML file that needs no network."""

from kernelmark.render.html.diff import diff_page
from kernelmark.render.html.ranks import ranks_page
from kernelmark.render.html.report import report_page

__all__ = ["diff_page", "ranks_page", "report_page"]
