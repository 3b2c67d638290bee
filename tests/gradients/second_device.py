"""A second device, written in Python, whose sigmoid backward is off by a factor.

A process can register only one such back end, so this runs as a script. It prints JSON.
"""

import json

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

import closecall


class Backend(backend_registration._DummyBackendModule):
    def manual_seed(self, seed):
        pass

    def get_rng_state(self, device=0):
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state, device=0):
        pass


backend_registration._setup_privateuseone_for_python_backend("toy", Backend())
DEVICE = torch.device("toy", 0)


class Toy(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        plain, options = tree_map_only(Toy, lambda each: each.host, (args, dict(kwargs or {})))
        target = options.pop("device", None) or DEVICE
        result = op(*plain, **options)
        if op is torch.ops.aten.sigmoid_backward.default:
            result = 2 * result
        if op._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, Toy, result) if target.type == "toy" else result


def empty_strided(size, stride, dtype=None, **_):
    return Toy(torch.empty_strided(size, stride, dtype=dtype))


def empty(size, dtype=None, **_):
    return Toy(torch.empty(size, dtype=dtype))


library = torch.library.Library("aten", "IMPL")
library.impl("empty_strided", empty_strided, "PrivateUse1")
library.impl("empty.memory_format", empty, "PrivateUse1")


def device_only(x):
    if x.device != DEVICE:
        raise RuntimeError("no CPU kernel")
    return x.sigmoid()


torch.manual_seed(0)
x = torch.randn(6, dtype=torch.float64).to(DEVICE).requires_grad_()
verdicts = {
    "right": closecall.judge_gradients(torch.sin, x),
    "device": closecall.judge_gradients(torch.sigmoid, x),
    "shared": closecall.judge_gradients(lambda x: x * x.detach(), x),
    "judged": closecall.judge(torch.sin, torch.sin, x.detach()),
    "misjudged": closecall.judge(lambda x: x.sin() * 1.001, torch.sin, x.detach()),
    "device only": closecall.judge_gradients(device_only, x),
}
print(json.dumps({name: each.to_dict() | {"report": str(each)} for name, each in verdicts.items()}))
