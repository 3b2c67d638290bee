"""Back ends with a fault planted in the compiled graph, in as many ways as we could think of.

Each fault is chosen by what an op is, or by its place. None knows how closecall cuts a graph.
"""

import copy
import operator

import torch
from torch import fx, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def scale(node, factor, multiply=operator.mul):
    with node.graph.inserting_after(node):
        scaled = node.graph.call_function(multiply, (node, factor))
    scaled.meta = dict(node.meta)
    node.replace_all_uses_with(scaled, lambda user: user is not scaled)


def calls(graph, *targets):
    return [node for node in graph.nodes if node.target in targets]


def torch_pass(edit, then="eager"):
    """`edit` gets Dynamo's graph, and `then` names the compiler that runs the result."""

    def compiler(module, inputs):
        edit(module.graph)
        module.recompile()
        return torch._dynamo.lookup_backend(then)(module, inputs)

    return lambda function: torch.compile(function, backend=compiler)


def aten_pass(forward=None, backward=None):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def editing(edit):
        def compiler(module, inputs):
            if edit:
                edit(module.graph)
                module.recompile()
            return make_boxed_func(module.forward)

        return compiler

    compiler = aot_autograd(fw_compiler=editing(forward), bw_compiler=editing(backward))
    return lambda function: torch.compile(function, backend=compiler)


def onnx_edit(edit):
    """As a user might write it: it needs a Module, and passes tensors by position."""
    import onnxruntime

    def backend(module):
        def run(*tensors):
            model = torch.onnx.export(module, tensors, verbose=False).model_proto
            edit(model.graph)
            session = onnxruntime.InferenceSession(model.SerializeToString())
            feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), tensors, strict=True)}
            return [torch.from_numpy(each) for each in session.run(None, feed)]

        return run

    return backend


def tanh_gelu(graph):
    for node in calls(graph, functional.gelu):
        node.kwargs = {"approximate": "tanh"}


def product_then_sum(factor):
    """A fusion of a linear layer with the residual sum after it."""

    def edit(graph):
        for node in calls(graph, operator.add):
            for source in node.all_input_nodes:
                if source.target is functional.linear and len(source.users) == 1:
                    scale(source, factor)

    return edit


def norm_product_gelu(graph):
    """A fusion of three ops."""
    for node in calls(graph, functional.gelu):
        product = node.args[0]
        if product.target is functional.linear and product.args[0].target is functional.layer_norm:
            scale(node, 1.001)


def halved_cube(graph):
    """The cubic term of GPT-2's GELU, once it is fused with its factor."""
    for node in calls(graph, operator.mul):
        if node.args[0] == 0.044715 and node.args[1].target is torch.pow:
            node.update_arg(0, 0.044)


def conv_then_norm(graph):
    """Folding batch norm into a 3x3 convolution with stride 2 forgets epsilon's true size."""
    for node in calls(graph, aten._native_batch_norm_legit_no_training.default):
        conv = node.args[0]
        if conv.target is aten.convolution.default and conv.args[3:5] == ([2, 2], [1, 1]):
            node.update_arg(6, 1e-3)


def scaled(target, factor, nth=None):
    def edit(graph):
        found = calls(graph, target)
        for node in found if nth is None else found[nth : nth + 1]:
            scale(node, factor, aten.mul.Tensor)

    return edit


def wrong_epsilon(graph):
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "LayerNormalization" and attribute.name == "epsilon":
                attribute.f = 1e-3


def edited_weight(name):
    def edit(graph):
        from onnx import numpy_helper

        for weight in graph.initializer:
            if weight.name.endswith(name):
                values = numpy_helper.to_array(weight)
                weight.CopyFrom(numpy_helper.from_array(values * 1.01, weight.name))

    return edit


class HalfSoftmax(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten._softmax.default:
            return op(args[0].half(), *args[1:]).to(args[0].dtype)
        return op(*args, **(kwargs or {}))


class SigmoidGelu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.gelu:
            return args[0] * torch.sigmoid(1.702 * args[0])
        return function(*args, **(kwargs or {}))


def under(mode):
    def backend(function):
        def run(*args, **kwargs):
            with mode():
                return function(*args, **kwargs)

        return run

    return backend


def swapping(kind, replacement):
    def backend(module):
        module = copy.deepcopy(module)
        for parent in list(module.modules()):
            for name, child in parent.named_children():
                if isinstance(child, kind):
                    setattr(parent, name, replacement())
        return module

    return backend


def traced(module):
    """torch.fx keeps the layers of torch.nn whole."""
    module = fx.symbolic_trace(module)
    for node in list(module.graph.nodes):
        if node.op == "call_module" and isinstance(module.get_submodule(node.target), nn.GELU):
            scale(node, 1.001)
    module.recompile()
    return module


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.act = nn.Linear(width, 2 * width), nn.GELU()
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        scores = (qkv[0] @ qkv[1].mT / 4).softmax(-1)
        x = x + self.out(scores @ qkv[2])
        return x + self.down(self.act(self.up(self.norm2(x))))


def transformer(layers=2, width=16, dtype=torch.float32, requires_grad=False):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(*(Block(width) for _ in range(layers))).eval()
        return model.to(dtype).requires_grad_(requires_grad), torch.randn(2, 8, width).to(dtype)
