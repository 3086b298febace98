"""Whole programs that know nothing of kernelmark. Each prints what its own clock says, as one line of JSON."""
