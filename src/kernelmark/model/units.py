"""Numbers as people read them."""

from __future__ import annotations


def _scaled(value: float, units: tuple[str, ...]) -> str:
    """Spell a value to three digits, in the unit that suits it. Each of `units` is a thousand times the one before."""
    step = 0
    while abs(value) >= 999.5 and step < len(units) - 1:
        value, step = value / 1000, step + 1
    decimals = 0 if step == 0 or abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{decimals}f} {units[step]}"


def time(ns: float) -> str:
    """Spell nanoseconds, as in `24.6 ms`."""
    return _scaled(ns, ("ns", "µs", "ms", "s"))


def size(count: float) -> str:
    """Spell bytes in decimal units, as in `1.50 GB`."""
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def rate(per_s: float, unit: float) -> str:
    """Spell a rate as a multiple of `unit`, such as 1e9 for GB/s, without the unit's name."""
    return f"{per_s / unit:,.{0 if per_s >= 100 * unit else 1 if per_s >= unit else 3}f}"


def percent(part: float, whole: float, decimals: int = 0) -> str:
    """Spell a share, as in `42%`. It is never rounded to nothing or to everything."""
    share, least = 100 * part / whole if whole else 0.0, 10.0**-decimals
    if 0 < share <= least / 2:
        return f"<{least:.{decimals}f}%"
    return f"{min(share, 100 - least) if share < 100 else share:.{decimals}f}%"


def count(value: float) -> str:
    """Spell a mean count, with a decimal only if it is small and not whole."""
    return f"{value:,.0f}" if value == int(value) or value >= 100 else f"{value:,.1f}"


def long_time(ns: float) -> str:
    """Like `time`, but from two minutes on in minutes, hours and days, as in `3 h 12 min`."""
    seconds = round(ns / 1e9)
    if seconds < 120:
        return time(ns)
    if seconds < 3600:
        return f"{seconds // 60} min {seconds % 60} s"
    minutes = round(seconds / 60)
    if minutes < 48 * 60:
        return f"{minutes // 60} h {minutes % 60} min"
    hours = round(minutes / 60)
    return f"{hours // 24:,} days {hours % 24} h"
