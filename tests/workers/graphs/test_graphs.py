"""A replay computes what torch does, for every kernel and on any shape."""

import functools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gymwire.workers.graphs.attributes import Untraceable
from gymwire.workers.graphs.large import LARGE_KERNELS, LARGE_TANH, LargeLinears
from gymwire.workers.graphs.record import record

FUNCTIONS = {
    "arithmetic": lambda x, y: (2 - x) * y / (y.abs() + 1) + torch.add(x, y, alpha=0.5) - x.neg().exp().log1p(),
    "powers": lambda x, y: x**2 + x**3 + 2**y + (x.abs() + 1).sqrt().reciprocal() + (y.abs() + 1).log() + x.expm1(),
    "activations": lambda x, y: x.tanh() + y.relu() + torch.nn.functional.hardtanh(x, -0.5, 0.3) + y.sigmoid(),
    "selection": lambda x, y: (
        torch.where(x > y, x, y.clamp(-0.2, 0.4)) + x.minimum(y) + x.maximum(y).masked_fill(y <= 0, 2)
    ),
    "products": lambda x, y: (
        torch.addmm(y[0, :1], x, y.T).sum() + torch.bmm(x[None], y.T[None]).mean() + x[0].dot(y[0])
    ),
    "reductions": lambda x, y: (
        x.sum(0) * y.mean(1, keepdim=True) + x.amax(-1, keepdim=True) + y.sum((0, 1)) + x.sum(0, True)
    ),
    "softmax": lambda x, y: x.softmax(1) * y + x.softmax(0) + y.logsumexp(-1, True) + x.logsumexp(0),
    "indexing": lambda x, y: x.gather(1, y.argmax(1, True)) + x.gather(0, y.argmax(0, True).expand_as(x)),
    "one-hot": lambda x, y: torch.nn.functional.one_hot(y.argmax(1), y.shape[1]) * x,
    "layout": lambda x, y: torch.cat([x.T, y.T.flip(0)], 1).reshape(-1)[::2].sum() * torch.stack([x, y], -1)[..., 1],
    "in place": lambda x, y: x.clone().add_(y).mul_(torch.tensor([2.0]).add_(1)).T.clamp_(max=1),
    "dtypes": lambda x, y: (x.double() / 3).float() + (x > 0).long() * y + (y * 3).long() / 2,
    "moments": lambda x, y: torch.cat([x, y]).std() * x,
    "random": lambda x, y: torch.nn.functional.dropout(x, 0.5) + torch.randn_like(y),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=6, derandomize=True, deadline=None)
@given(rows=st.sampled_from([1, 2, 9, 33]), columns=st.sampled_from([1, 3, 12]))
def test_replay_matches_torch_in_value_and_gradient(name, rows, columns):
    torch.manual_seed(0)
    x, y = (torch.randn(rows, columns, requires_grad=True) for _ in range(2))

    def compute():
        value = FUNCTIONS[name](x, y)
        return [value.detach(), *torch.autograd.grad(value.square().sum(), [x, y], materialize_grads=True)]

    outputs = [torch.zeros(part.shape) for part in compute()]
    replay = record(
        lambda: [out.copy_(new) for out, new in zip(outputs, compute(), strict=True)], lambda: None, outputs
    ).bind()
    for seed in (1, 2):
        for tensor in (x, y):
            tensor.data.normal_()
        torch.manual_seed(seed)
        expected = compute()
        torch.manual_seed(seed)
        replay()
        torch.testing.assert_close(outputs, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("has_avx512", [False, True])
def test_large_layers_match_torch_in_a_replay_and_without_one(bias, has_avx512, monkeypatch, request):
    # Either choice of kernels runs on any CPU.
    monkeypatch.setattr("gymwire.workers.graphs.large.HAS_AVX512", has_avx512)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    torch.manual_seed(0)
    x, layer = torch.randn(300, 200, requires_grad=True), torch.nn.Linear(200, 250, bias)
    # Away from zero, where rounding would tip a ReLU over.
    signs = 10 * torch.randn(300, 250).sign()

    def compute():
        value = (layer(x).tanh() + signs).relu()
        return [value.detach(), *torch.autograd.grad(value.square().mean(), [x, *layer.parameters()])]

    expected = compute()
    outputs = [torch.zeros(part.shape) for part in expected]
    graph = record(lambda: [out.copy_(new) for out, new in zip(outputs, compute(), strict=True)], lambda: None, outputs)
    graph.bind(kernels=LARGE_KERNELS)()
    torch.testing.assert_close(outputs, expected)
    with LargeLinears():
        assert ("Dense" in layer(x).grad_fn.name()) == has_avx512
        torch.testing.assert_close(compute(), expected)


def test_recording_leaves_tensors_and_the_generator_as_they_were():
    total, state = torch.ones(3), torch.get_rng_state()
    record(lambda: total.add_(torch.rand(3)), lambda: total.mul_(2), [total])
    assert total.tolist() == [1, 1, 1]
    assert torch.equal(torch.get_rng_state(), state)


def test_python_may_look_at_what_the_function_made_from_nothing_but_not_once_data_has_entered_it():
    inputs, out = torch.ones(3), torch.zeros(3)
    record(lambda: out.copy_(inputs * (2 if torch.zeros(3).eq(0).all() else 3)), inputs.normal_, [out]).bind()()
    assert out.tolist() == [2, 2, 2]
    for made in (lambda: torch.zeros(3).add_(inputs), lambda: torch.rand(3), lambda: torch.zeros(3) + inputs):
        with pytest.raises(Untraceable, match="looks at its data"):
            record(lambda made=made: out.fill_(float(made().sum() > -9)), inputs.normal_, [out])


def test_a_pickled_graph_runs_on_other_buffers():
    weights, inputs, out = torch.tensor([1.0, 2.0]), torch.zeros(2), torch.zeros(2)
    named = {"weights": weights, "in": inputs, "out": out, "unused": torch.zeros(1)}
    graph = pickle.loads(pickle.dumps(record(lambda: out.copy_(weights * inputs), inputs.normal_, [out], named)))
    buffers = {"in": np.float32([3, 4]), "out": np.zeros(2, np.float32)}
    graph.array("weights")[0] = 10
    graph.bind(buffers)()
    assert buffers["out"].tolist() == [30, 8]
    assert "unused" not in graph.named


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x[x > 0].sum(), lambda x: x * x.tolist()[0]]
)
def test_a_function_that_looks_at_its_data_is_not_replayed(function):
    inputs, out = torch.ones(3), torch.zeros(3)
    with pytest.raises(Untraceable):
        record(lambda: out.copy_(function(inputs)), lambda: inputs.add_(1), [out])


@pytest.mark.parametrize("scale", [1e-6, 1, 100])
def test_a_large_tanh_without_avx512_is_off_by_no_more_than_rounding(scale, monkeypatch):
    monkeypatch.setattr("gymwire.workers.graphs.large.HAS_AVX512", False)
    x, (out, slope) = torch.linspace(-scale, scale, LARGE_TANH, requires_grad=True), torch.zeros(2, LARGE_TANH)

    def compute():
        result = x.tanh()
        out.copy_(result.detach())
        slope.copy_(*torch.autograd.grad(result.sum(), x))

    record(compute, lambda: None, [out, slope], kernels=LARGE_KERNELS).bind(kernels=LARGE_KERNELS)()
    exact = x.detach().double().tanh()
    assert (out - exact).abs().max() <= 2e-7 and out.abs().max() <= 1
    assert ((out - exact).abs()[exact.abs() > 0.99] <= 3.5e-8).all()
    assert (slope - (1 - exact**2)).abs().max() <= 5e-7
