"""Check gradients on a device whose sigmoid backward is off by a factor. It prints JSON."""

import json

import torch
import toy_device

import closecall

DEVICE = torch.device("toy", 0)
toy_device.FACTORS["sigmoid_backward"] = 2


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
