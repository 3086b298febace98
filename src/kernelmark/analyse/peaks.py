"""The most that a GPU can do, by its maker's figures: dense, at its boost clock, accumulating in 32 bits."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from kernelmark.model.errors import KernelmarkError

MEMORY = "memory"
TF32 = "tf32"
PEAK_NAMES = MEMORY, "float64", "float32", TF32, "float16", "bfloat16", "float8", "int8"

Peaks = Mapping[str, float]
"""Bytes per second for MEMORY, and operations per second for the others. What is not known is absent."""

# A pattern for the end of the device's name, so that slices (MIG) and laptop parts get nothing; then GB/s; then
# TFLOP/s of float64, float32, TF32, 16-bit floats, float8 and int8, with 0 for none.
_PUBLISHED = {
    r"A[18]00-SXM4-80GB": (2039, 19.5, 19.5, 156, 312, 0, 624),
    r"A[18]00 80GB PCIe": (1935, 19.5, 19.5, 156, 312, 0, 624),
    r"A100-(SXM4|PCIE)-40GB": (1555, 19.5, 19.5, 156, 312, 0, 624),
    r"A10": (600, 0, 31.2, 62.5, 125, 0, 250),
    r"A40": (696, 0, 37.4, 74.8, 149.7, 0, 299.3),
    r"RTX 3090": (936, 0, 35.6, 35.6, 71, 0, 284),
    r"L4": (300, 0, 30.3, 60, 121, 242, 242),
    r"L40S": (864, 0, 91.6, 183, 362, 733, 733),
    r"RTX 4090": (1008, 0, 82.6, 82.6, 165.2, 330.3, 660.6),
    r"H100 80GB HBM3": (3350, 67, 67, 494.5, 989, 1979, 1979),
    r"H100 PCIe": (2000, 51, 51, 378, 756, 1513, 1513),
    r"H100 NVL": (3900, 60, 60, 417.5, 835.5, 1670, 1670),
    r"H800": (3350, 0, 67, 494.5, 989, 1979, 1979),
    r"H200": (4800, 67, 67, 494.5, 989, 1979, 1979),
    r"H200 NVL": (4800, 60, 60, 417.5, 835.5, 1670, 1670),
    r"GH200 (120|480)GB": (4000, 67, 67, 494.5, 989, 1979, 1979),
    r"B200": (8000, 37, 75, 1125, 2250, 4500, 4500),
    r"GB200": (8000, 40, 80, 1250, 2500, 5000, 5000),
    r"RTX 5080": (960, 0, 56.3, 56.3, 112.6, 225.1, 450.2),
    r"RTX 5090": (1792, 0, 104.8, 104.8, 209.5, 419, 838),
    r"MI300A": (5300, 122.6, 122.6, 490.3, 980.6, 1961.2, 1961.2),
    r"MI300X": (5300, 163.4, 163.4, 653.7, 1307.4, 2614.9, 2614.9),
    r"MI325X": (6000, 163.4, 163.4, 653.7, 1307.4, 2614.9, 2614.9),
}


def published_peaks(device_name: str | None) -> Peaks:
    for pattern, (memory, double, single, tf32, half, *bytewide) in _PUBLISHED.items():
        if re.search(rf"\b{pattern}$", device_name or ""):
            figures = memory / 1000, double, single, tf32, half, half, *bytewide
            return {name: figure * 1e12 for name, figure in zip(PEAK_NAMES, figures, strict=True) if figure}
    return {}


def check_peaks(peaks: Peaks) -> None:
    for name, value in peaks.items():
        if name not in PEAK_NAMES:
            raise KernelmarkError(f"There is no peak named {name!r}. Use one of: {', '.join(PEAK_NAMES)}.")
        if not isinstance(value, int | float) or not 1e9 <= value < math.inf:
            raise KernelmarkError(f"The peak {name} is {value!r}. Give bytes or FLOPs per second, such as 4.8e12.")
