"""One way to run any back end, so that what comes out really was compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..._core.errors import InputError, describe

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class CompileError(InputError):
    """A back end could not export, compile or run what it was given."""


@dataclass(frozen=True)
class Backend:
    name: str
    compile: Compiler
    advice: str = "Check that it takes any Module, and returns a callable with the same outputs."

    @contextmanager
    def running(self) -> Iterator[None]:
        """Compile and call within this. Whatever goes wrong becomes a CompileError."""
        # Dynamo counts compiles for each code object, and past its limit silently runs eager.
        # It would also take the next program for this one with other shapes.
        torch.compiler.reset()
        try:
            yield
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise CompileError(
                f"the back end {self.name} failed on the reference ({describe(cause)})."
                f" {self.advice}"
            ) from error
        finally:
            torch.compiler.reset()
