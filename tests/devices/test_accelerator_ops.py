"""Ops that only accelerators run. A replay must give what the op's stand-in gives."""

from functools import partial

import pytest
import stand_ins
import torch
import torch.nn.attention.bias
import torch.nn.functional as F
from stand_ins import attend, visible

from closecall import judge
from closecall._analysis.error_model.rules import is_primitive
from closecall._program.capture.isolation import Call
from closecall._program.capture.trace import record
from closecall._program.execute import evaluate
from closecall._program.lower import lower

aten = torch.ops.aten
QUERIES, KEYS, WIDTH = 6, 11, 8
ENDS_Q, ENDS_K = (torch.tensor(each, dtype=torch.int32) for each in ([0, 2, 6, 6], [0, 5, 11, 11]))
ENDS = ENDS_Q, ENDS_K, 4, 6
UNPACKED = None, None, QUERIES, KEYS


@pytest.fixture(autouse=True, scope="module")
def kernels():
    with stand_ins.on_the_cpu(**stand_ins.KERNELS):
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def needs(name):
    if not stand_ins.exists(name):
        pytest.skip(f"this PyTorch has no {name}")
    return torch._library.utils.lookup_op(f"aten::{name}")


def with_gradients(function):
    def both(*args):
        args = [each.detach().requires_grad_() for each in args]
        results = function(*args)
        results = [results] if isinstance(results, torch.Tensor) else results
        loss = sum(each.sin().sum() for each in results)
        return *results, *torch.autograd.grad(loss, args)

    return both


def assert_replayed(function, *args):
    verdict = judge(function, function, args)
    assert verdict.kind == "rounding", verdict
    assert "reference_error" not in verdict.evidence


def attention_inputs(layout="BHSD", queries=QUERIES, shared=1):
    sizes = [{"B": 2, "H": 4, "S": queries, "D": WIDTH}]
    sizes += [sizes[0] | {"H": 4 // shared, "S": KEYS}] * 2
    sizes = [each | {"1": 1} for each in sizes]
    return [torch.randn([each[letter] for letter in layout]) for each in sizes]


def causal_flash(q, k, v):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0]


FLASH, EFFICIENT = "_flash_attention_forward", "_efficient_attention_forward"
BIAS = torch.linspace(-1, 1, QUERIES * KEYS).view(QUERIES, KEYS).expand(2, 4, -1, -1)
ATTENTION = {
    "causal flash": ("_scaled_dot_product_flash_attention", "BHSD", (0.0, True), {"scale": 0.5}),
    "flash": (FLASH, "BSHD", (*UNPACKED, 0.0, False, False), {}),
    "flash window": (
        FLASH,
        "BSHD",
        (*UNPACKED, 0.0, False, False),
        {"window_size_left": 2, "window_size_right": 1},
    ),
    "packed flash": (FLASH, "SHD", (*ENDS, 0.0, True, False), {"window_size_left": 2}),
    "causal efficient": (
        "_scaled_dot_product_efficient_attention",
        "BHSD",
        (BIAS, True, 0.0, True),
        {},
    ),
    "efficient window": (EFFICIENT, "BSHD", (BIAS, *UNPACKED, 0.0, 2, True), {"window_size": 3}),
    "packed efficient": (EFFICIENT, "1SHD", (None, *ENDS, 0.0, 1, True), {}),
    "packed cudnn": ("_cudnn_attention_forward", "SHD", (None, *ENDS, True, 0.0, True), {}),
    "cudnn": ("_scaled_dot_product_cudnn_attention", "BHSD", (BIAS, True, 0.0, True), {}),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    op, layout, args, kwargs = ATTENTION[name]
    op = needs(op)

    def forward(q, k, v):
        return op(q, k, v, *args, **kwargs)[0]

    # PyTorch's formula for efficient attention's backward long left the window out.
    has_backward = name not in ("cudnn", "efficient window")
    has_backward &= name != "packed cudnn" or stand_ins.exists("_cudnn_attention_backward")
    assert_replayed(
        with_gradients(forward) if has_backward else forward, *attention_inputs(layout, shared=2)
    )


@pytest.mark.parametrize("queries", [QUERIES, KEYS + 3])
@pytest.mark.parametrize("name", ["causal flash", "causal efficient", "cudnn"])
def test_all_the_results_of_attention_can_be_returned(name, queries):
    op, layout, args, _ = ATTENTION[name]
    args = [None if each is BIAS else each for each in args]

    def forward(q, k, v):
        return [each for each in needs(op)(q, k, v, *args) if isinstance(each, torch.Tensor)]

    assert_replayed(forward, *attention_inputs(layout, queries))


def test_flash_attention_has_its_causal_mask_in_the_lower_right():
    args = attention_inputs()
    bias = torch.nn.attention.bias.causal_lower_right(QUERIES, KEYS)
    right = F.scaled_dot_product_attention(*args, bias._materialize())
    assert judge(right, causal_flash, args).kind == "rounding"
    wrong = F.scaled_dot_product_attention(*args, is_causal=True)
    assert judge(wrong, causal_flash, args).kind == "bug"


def test_a_paged_cache_and_an_output_in_place():
    op = needs("_flash_attention_forward_no_dropout_inplace")
    pages = torch.tensor([[2, 0], [1, 3]], dtype=torch.int32)

    def decode(q, k, v):
        used = torch.tensor([4, 6], dtype=torch.int32) + 1
        sizes = ENDS_Q[:3], None, 4, 8, 0.0, True, False
        return op(
            out := torch.empty_like(q), q, k, v, *sizes, seqused_k=used, block_table=pages
        ), out

    assert_replayed(decode, torch.randn(QUERIES, 2, WIDTH), *torch.randn(2, 4, 4, 2, WIDTH))


def test_a_backward_pass_uses_the_log_sums_that_it_is_given():
    """As ring attention does, with those of all the keys and a part of the keys."""
    q, k, v = attention_inputs()
    out, total = attend(q, k, v, visible(QUERIES, KEYS, 0))
    grad = torch.randn_like(out)

    def first_keys(grad, q, k, v, out, total):
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(grad, q, k[:, :, :4], v[:, :, :4], out, total, 0.0, False)

    assert_replayed(first_keys, grad, q, k, v, out, total)


def test_float8_attention_has_its_descales():
    op = needs("_scaled_dot_product_flash_attention.quantized")
    args = [each.to(torch.float8_e4m3fn) for each in attention_inputs(shared=2)]
    descales = list(torch.rand(3, 2, 2) * 0.5 + 0.5)

    def reference(*args):
        return op(*args)[0]

    assert_replayed(reference, *args, *descales)
    for forgotten in range(3):
        others = [each ** (index != forgotten) for index, each in enumerate(descales)]
        assert judge(reference(*args, *others), reference, (*args, *descales)).kind == "bug"


def test_an_argument_without_a_replay_is_named():
    def with_slopes(q, k, v):
        options = *UNPACKED, 0.0, False, False
        return aten._flash_attention_forward(q, k, v, *options, alibi_slopes=torch.ones(4))[0]

    verdict = judge(with_slopes, with_slopes, attention_inputs("BSHD"))
    assert verdict.kind == "undecided" and "alibi_slopes" in verdict.summary


def test_a_replay_that_the_reference_contradicts_acquits_nobody(monkeypatch):
    args = attention_inputs()
    like_the_replay = causal_flash(*args)
    monkeypatch.setattr(
        stand_ins, "visible", lambda rows, columns, *_: visible(rows, columns, 0, after=0)
    )
    verdict = judge(like_the_replay, causal_flash, args)
    assert verdict.kind == "undecided" and "flash_attention" in verdict.summary


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(("cell", "gates", "states"), [("lstm", 4, 2), ("gru", 3, 1)])
def test_a_fused_cell(cell, gates, states, has_bias):
    args = [*torch.randn(2, 3, gates * 5), torch.randn(3, 5), *torch.randn(2 * has_bias, gates * 5)]
    op = needs(f"_thnn_fused_{cell}_cell")
    assert_replayed(with_gradients(lambda *args: op(*args)[:states]), *args)


LAYERS = {
    "relu": (0, partial(torch.nn.RNN, nonlinearity="relu", bias=False), []),
    "tanh": (1, partial(torch.nn.RNN, batch_first=True), []),
    "projected lstm": (2, partial(torch.nn.LSTM, proj_size=3, num_layers=2), []),
    "packed gru": (3, partial(torch.nn.GRU, bidirectional=True), [2, 1, 1]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_cudnn_layers_in_training_without_dropout(name):
    mode, make, batch_sizes = LAYERS[name]
    layer = make(4, 5)
    count = layer.num_layers * (1 + layer.bidirectional)
    states = [
        torch.randn(count, 2, layer.proj_size or 5),
        *torch.randn(int(mode == 2), count, 2, 5),
    ]
    shape = mode, 5, layer.proj_size, layer.num_layers, layer.batch_first

    def run(x, hx, *rest):
        cx, weights = (rest[0], rest[1:]) if mode == 2 else (None, rest)
        options = 0.0, True, layer.bidirectional, batch_sizes, None
        given = x, weights, len(weights) // count, None, hx, cx
        return aten._cudnn_rnn(*given, *shape, *options)[: 1 + len(states)]

    x = torch.randn(4, 4) if batch_sizes else torch.randn(2, 2, 4)
    assert_replayed(with_gradients(run), x, *states, *layer.parameters())


@pytest.mark.parametrize("op", ["miopen_rnn", "_lstm_mps"])
def test_other_vendors_lstms(op):
    def run(x, hx, cx, *weights):
        if op == "_lstm_mps":
            return aten._lstm_mps(x, [hx, cx], weights, True, 1, 0.0, True, False, False)[:3]
        return aten.miopen_rnn(x, weights, 4, hx, cx, 2, 5, 1, False, 0.0, True, False, [], None)[
            :3
        ]

    weights = torch.nn.LSTM(4, 5).parameters()
    assert_replayed(with_gradients(run), torch.randn(2, 3, 4), *torch.randn(2, 1, 3, 5), *weights)


def test_a_flat_copy_of_the_weights_has_no_replay_and_says_so():
    def flat(x, hx, *weights):
        options = 1, 5, 0, 1, False, 0.0, False, False, [], None
        return aten._cudnn_rnn(x, weights, 4, None, hx, None, *options)[4]

    args = torch.randn(2, 3, 4), torch.randn(1, 3, 5), *torch.nn.RNN(4, 5).parameters()
    assert judge(flat, flat, args).kind == "undecided"


WINDOW = [1, 2], [2, 1], [1, 2], 2  # padding, stride, dilation and groups
TRANSPOSED = WINDOW[0], [1, 0], *WINDOW[1:]
RECTIFIED = WINDOW[1], WINDOW[0], *WINDOW[2:]
LABELS, LENGTHS = torch.tensor([1, 2, 2, 3, 1], dtype=torch.int32), ([6, 6], [3, 2])
IMAGES, FILTERS, BIASES = (2, 4, 6, 6), (4, 2, 3, 2), (4,)
# An op, the shapes of its tensors, and its other arguments.
LIBRARIES = [
    ("cudnn_convolution", [IMAGES, FILTERS], (*WINDOW, False, False, True)),
    ("cudnn_convolution_transpose", [IMAGES, FILTERS], (*TRANSPOSED, False, False, True)),
    ("miopen_convolution", [IMAGES, FILTERS, BIASES], (*WINDOW, False, False)),
    ("miopen_convolution_transpose", [IMAGES, FILTERS, BIASES], (*TRANSPOSED, False, False)),
    ("_mps_convolution_transpose", [IMAGES, FILTERS], TRANSPOSED),
    ("cudnn_grid_sampler", [IMAGES, (2, 3, 5, 2)], ()),
    ("cudnn_affine_grid_generator", [(2, 2, 3)], IMAGES),
]


@pytest.mark.parametrize(("op", "shapes", "rest"), LIBRARIES, ids=[each[0] for each in LIBRARIES])
def test_a_vendors_op_and_its_gradients(op, shapes, rest):
    assert_replayed(
        with_gradients(lambda *args: needs(op)(*args, *rest)), *map(torch.randn, shapes)
    )


@pytest.mark.parametrize("op", ["_cudnn_ctc_loss", "_cudnn_ctc_loss.Tensor", "miopen_ctc_loss"])
def test_ctc_loss(op):
    call = needs(op)
    lengths = [torch.tensor(each) if op.endswith("Tensor") else each for each in LENGTHS]
    loss = with_gradients(lambda x: call(x.log_softmax(2), LABELS, *lengths, 0, True, False)[0])
    assert_replayed(loss, torch.randn(6, 2, 4))


def test_convolutions_with_a_relu():
    def both(x, weight, bias):
        z = aten.cudnn_convolution_relu(x, weight, bias, *RECTIFIED)
        return aten.cudnn_convolution_add_relu(x, weight, z, -0.5, bias, *RECTIFIED)

    assert_replayed(both, *map(torch.randn, (IMAGES, FILTERS, BIASES)))


def test_the_backward_passes_that_only_mps_runs():
    def both(x, weight):
        pooled = aten.max_pool2d_backward(x[..., :3, :3].sin(), x, [3, 3], [2, 2], [1, 1])
        return pooled, *aten.linear_backward(x, x[..., :5].cos(), weight, [True] * 3)

    assert_replayed(both, torch.randn(IMAGES), torch.randn(5, 6))


def test_the_steps_of_sync_batch_norm_add_up_to_batch_norm():
    """Their kernels here give zeros, so it is the replay alone that meets PyTorch's own op."""

    def in_steps(x, weight, bias, grad):
        running, parts, counts = [torch.zeros(4), torch.ones(4)], x.split([1, 2]), [5, 10]
        each = zip(*(torch.batch_norm_stats(part, 0.01) for part in parts), strict=True)
        given = *map(torch.stack, each), *running, 0.2, 0.01, torch.tensor(counts).float()
        mean, invstd = torch.batch_norm_gather_stats_with_counts(x, *given)
        out = torch.batch_norm_elemt(x, weight, bias, mean, invstd, 0.01)
        given = grad, x, mean, invstd, weight
        *sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*given, True, True, True)
        grad_x = torch.batch_norm_backward_elemt(*given, *sums, torch.tensor(counts).int())
        return out, *running, grad_x, grad_weight, grad_bias

    def vectors(count):
        return lambda **_: tuple(torch.zeros(4) for _ in range(count))

    blank = {
        "batch_norm_stats": vectors(2),
        "batch_norm_gather_stats_with_counts": vectors(2),
        "batch_norm_backward_reduce": vectors(4),
        **dict.fromkeys(("batch_norm_elemt", "batch_norm_backward_elemt"), lambda x, **_: x * 0),
    }
    args = tuple(map(torch.randn, ((3, 4, 5), (4,), (4,), (3, 4, 5))))
    with stand_ins.on_the_cpu(**blank):
        program = record(Call(in_steps, args, {}, 0), set()).program
    *inputs, grad = (each.double().requires_grad_() for each in args)
    running = torch.zeros(4).double(), torch.ones(4).double()
    out = F.batch_norm(inputs[0], *running, *inputs[1:], True, 0.2, 0.01)
    expected = [out, *running, *torch.autograd.grad(out, inputs, grad)]
    torch.testing.assert_close(evaluate(lower(program, is_primitive)), expected)
