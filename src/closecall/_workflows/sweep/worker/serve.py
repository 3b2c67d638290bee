"""Answer one request a line, and send each fact at once, in case the next step crashes."""

import faulthandler
import gc
import json
import os
import sys
import warnings
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TextIO

from ...._core.errors import InputError, describe
from ..plan import SampleId, Target

if TYPE_CHECKING:
    from .system import SystemUnderTest

# Budget: importing PyTorch, OpInfo and a compiler takes 10 s, and far longer from a network disk.
_START_SECONDS = 600
# Budget: a child whose sweep was killed must not hold a team's accelerator for good.
_IDLE_SECONDS = 600
# Budget: diagnosing a large sample takes some seconds, whatever the kernel was allowed.
_MIN_ANALYSIS_SECONDS = 120


class Server:
    def __init__(self, target: Target, channel: TextIO) -> None:
        self._target, self._channel = target, channel

    def send(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self._channel, flush=True)

    def step(self, name: str) -> None:
        """A crash or a timeout is put down to the last step that was announced."""
        timeout = self._target.timeout
        limits = {"start": _START_SECONDS, "kernel": timeout}
        seconds = limits.get(name, max(timeout, _MIN_ANALYSIS_SECONDS))
        self.send(step=name, seconds=seconds)
        faulthandler.dump_traceback_later(seconds, exit=True)

    @cached_property
    def _under_test(self) -> "SystemUnderTest":
        gc.disable()  # looking for cycles among new modules takes a quarter of the start
        try:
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
        is_usable = SampleCheck(under_test, self.send, self.step).run(SampleId(*request["sample"]))
        return {"device_lost": not is_usable}


def main() -> None:
    # Kernels and compilers print, so the replies get a descriptor of their own.
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    faulthandler.enable()
    warnings.simplefilter("ignore")  # many samples use deprecated forms
    server = Server(Target(**json.loads(sys.argv.pop())), channel)
    for line in sys.stdin:
        try:
            server.send(**server.answer(json.loads(line)), done=True)
        except InputError as error:
            server.send(input_error=str(error), done=True)
        faulthandler.dump_traceback_later(_IDLE_SECONDS, exit=True)


if __name__ == "__main__":
    main()
