"""The public API, the flags, the exit codes and the JSON only grow."""

from tests import surface


def test_nothing_that_users_build_on_has_changed(examples):
    pinned, present = set(surface.PINNED.read_text().splitlines()), surface.facts()
    assert sorted(pinned - present) == [], "these were promised, and no longer hold"
    assert sorted(present - pinned) == [], "these are new; `python -m tests.surface` pins them"
