"""A pytest plugin for `gpu_check`: it starts no test after `--seconds`, and exits 75 if any is left."""

import os
import time

import pytest

STARTED = time.monotonic()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--seconds", type=float, required=True)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if time.monotonic() - STARTED > item.config.getoption("seconds"):
        left = len(item.session.items) - item.session.items.index(item)
        pytest.exit(f"no time for the last {left} tests", 1 if item.session.testsfailed else os.EX_TEMPFAIL)
