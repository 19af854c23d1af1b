"""Makes the public functions speak Python: errors name keywords, and a report prints as its command does."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ckpttool.core.errors import CkpttoolError
from ckpttool.operations.results import Result


def public(value: object) -> object:
    """Returns what `ckpttool` offers under a name. A command calls the operation itself, and so keeps its flags."""
    if not inspect.isfunction(value):
        return value
    function: Callable[..., Any] = value

    def call(*arguments: Any, **keywords: Any) -> Any:
        with _naming_keywords():
            return function(*arguments, **keywords)

    def generate(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        with _naming_keywords():
            yield from function(*arguments, **keywords)

    wrapper = functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call)
    wrapper.__module__ = "ckpttool"  # where pickle finds it
    return wrapper


@contextmanager
def _naming_keywords() -> Iterator[None]:
    try:
        yield
    except CkpttoolError as error:
        from ckpttool.cli.keywords import in_keywords

        error.reworded = in_keywords(str(error))
        raise


def _text_of(report: Result) -> str:
    from ckpttool.cli.reports import text_of

    return text_of(report)


Result.printer = _text_of
