"""Python 3.10's unittest reports failed subtests only once their test is over.

By then only the last one's comparison is at hand, and an earlier one would get its verdict.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import TestCase

from .patching import Function, patch


def install(stack: ExitStack) -> None:
    if sys.version_info < (3, 11):
        patch(stack, TestCase, "subTest", _reported_at_once)


def _reported_at_once(sub_test: Function) -> Function:
    @contextmanager
    def wrapper(case: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with sub_test(case, *args, **kwargs):
            yield
        if outcome := case._outcome:  # noqa: SLF001
            errors, outcome.errors = outcome.errors, []
            case._feedErrorsToResult(outcome.result, errors)  # noqa: SLF001

    return wrapper
