"""Float64 gradient checks fail all over a back end, although its gradients are right.

Its addmm multiplies in float64, and then adds the bias in float32.
"""

import torch

import closecall


class Addmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bias, a, b):
        ctx.save_for_backward(a, b)
        return ((a @ b).float() + bias.float()).double()  # the fault

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad, grad @ b.T, a.T @ grad


torch.manual_seed(0)
shapes = (5, 10), (5, 8), (8, 10)
args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

passes = torch.autograd.gradcheck(Addmm.apply, args, raise_exception=False)
print("gradcheck", "passes" if passes else "fails: Jacobian mismatch")
print(closecall.judge(Addmm.apply, torch.addmm, args))
