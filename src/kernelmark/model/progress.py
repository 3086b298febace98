"""How long work reports its progress without knowing about terminals."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the stage's title, the amount done and the total."""
StageProgress = Callable[[int, int], None]
"""A `Progress` that has been given its title."""


def silent(stage: str, done: int, total: int) -> None:
    """Show no progress. This is the default `Progress`."""
