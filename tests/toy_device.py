"""A second device, "toy", written in Python. Importing this registers it.

A process can register only one such back end, so what uses it runs as a script of its own.
"""

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

FACTORS = {}  # by which the results of faulty kernels are off, by the op's name


class Backend(backend_registration._DummyBackendModule):
    def manual_seed(self, seed):
        pass

    def get_rng_state(self, device=0):
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state, device=0):
        pass


backend_registration._setup_privateuseone_for_python_backend("toy", Backend())


class Toy(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device="toy:0")
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        plain, options = tree_map_only(Toy, lambda each: each.host, (args, dict(kwargs or {})))
        stays = (options.pop("device", None) or torch.device("toy")).type == "toy"
        result = op(*plain, **options)
        if factor := FACTORS.get(op.overloadpacket.__name__):
            result = result * factor
        if op._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, Toy, result) if stays else result


def empty_strided(size, stride, dtype=None, **_):
    return Toy(torch.empty_strided(size, stride, dtype=dtype))


def empty(size, dtype=None, **_):
    return Toy(torch.empty(size, dtype=dtype))


library = torch.library.Library("aten", "IMPL")
library.impl("empty_strided", empty_strided, "PrivateUse1")
library.impl("empty.memory_format", empty, "PrivateUse1")
