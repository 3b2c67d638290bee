"""A sweep's child process: it lists samples, and checks them."""

import gc
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from ...._core.errors import InputError, describe
from ...._core.importing import require_torch
from ...workers.serving import START_SECONDS, Answer, Parent
from ..plan import SampleId, Target

if TYPE_CHECKING:
    from .system import SystemUnderTest

# Budget: diagnosing a large sample takes some seconds, whatever the kernel was allowed.
_MIN_ANALYSIS_SECONDS = 120


class Server:
    def __init__(self, target: Target, parent: Parent) -> None:
        self._target, self._parent = target, parent

    def step(self, name: str) -> None:
        timeout = self._target.timeout
        limits = {"start": START_SECONDS, "kernel": timeout}
        self._parent.step(name, limits.get(name, max(timeout, _MIN_ANALYSIS_SECONDS)))

    @cached_property
    def _under_test(self) -> "SystemUnderTest":
        gc.disable()  # looking for cycles among new modules takes a quarter of the start
        try:
            require_torch("a sweep")
            from .system import SystemUnderTest
        except ImportError as error:
            raise InputError(
                f"a sweep needs PyTorch's OpInfo, which cannot be imported ({describe(error)})."
                " Install closecall with its extra, as in: pip install '.[sweep]'"
            ) from error
        finally:
            gc.enable()
        return SystemUnderTest.of(self._target)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        self.step("start")
        under_test = self._under_test
        import torch

        from . import samples
        from .checking import SampleCheck

        if request["ask"] == "environment":
            build = f"{version('closecall')} {under_test.loaded.build}"
            return {"torch": torch.__version__, "build": build, "names": samples.names()}
        if request["ask"] == "samples":
            asked = (request[key] for key in ("op", "dtypes", "gradients", "count"))
            return {"samples": samples.listing(under_test.device, *asked)}
        check = SampleCheck(under_test, self._parent.send, self.step)
        return {"is_spent": not check.run(SampleId(*request["sample"]))}


def start(settings: dict[str, Any], parent: Parent) -> Answer:
    return Server(Target(**settings), parent).answer
