import pytest

from kernelmark.model.units import percent


@pytest.mark.parametrize(
    ("part", "decimals", "text"),
    [(0, 0, "0%"), (4, 0, "<1%"), (5, 0, "<1%"), (6, 0, "1%"), (0.5, 1, "<0.1%"), (999, 0, "99%"), (1000, 0, "100%")],
)
def test_a_share_is_never_rounded_to_nothing_or_to_everything(part, decimals, text):
    assert percent(part, 1000, decimals) == text
