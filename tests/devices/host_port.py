"""A vendor's package, which PyTorch loads as it is imported. One backward kernel has a fault."""

from contextlib import ExitStack

_kernels = ExitStack()


def register():
    from host_device import faulty

    _kernels.enter_context(faulty("tanh_backward"))
