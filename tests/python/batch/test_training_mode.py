"""torch layers that give a caller another answer in training mode."""

import asyncio
import collections
import functools
import math
import threading
import types
import warnings
import weakref

import pytest
import torch
from support import eventually, results
from torch import nn

import tensorferry as ferry
from tensorferry.compat import postman


class Policy(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.body = nn.Sequential(nn.Identity(), layer)

    def forward(self, x):
        return self.body(x)

    def act(self, x):
        return self(torch.as_tensor(x))


class Functional(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout

    def forward(self, x):
        return nn.functional.dropout(x, self.dropout, self.training)


class Encoder(nn.Module):
    def encode(self, x):
        return nn.functional.dropout(x, 0.5, self.training)

    def forward(self, x):
        return self.encode(x)


def trace(module):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(module, torch.ones(2, 1), check_trace=False).eval()


def export(module):
    with warnings.catch_warnings(action="ignore"):
        return torch.export.export(module, (torch.ones(2, 1),)).module()


def script(module):
    with warnings.catch_warnings(action="ignore"):  # torch deprecates it.
        return torch.jit.script(module)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(1),
        nn.LazyBatchNorm2d(),
        nn.SyncBatchNorm(1),
        nn.InstanceNorm1d(1, track_running_stats=True),
        nn.Dropout(),
        nn.AlphaDropout(),
        nn.RReLU(),
        nn.LSTM(1, 1, num_layers=2, dropout=0.1),
        nn.MultiheadAttention(1, 1, dropout=0.1),
        Functional(0.5),
        Encoder(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_layer_in_training_mode_is_refused_by_name(local, layer):
    server = local.server()
    with pytest.raises(
        ferry.InvalidArgument, match=rf"'body.1' \({type(layer).__name__}.*eval\(\)"
    ):
        server.bind("f", Policy(layer).train(), 8)
    server.bind("f", Policy(layer).eval(), 8)


@pytest.mark.parametrize(
    "wrap", [script, lambda net: net.act, lambda net: functools.partial(net.forward)]
)
def test_module_is_found_behind_what_is_bound(local, wrap):
    with pytest.raises(ferry.InvalidArgument, match="BatchNorm1d"):
        local.server().bind("f", wrap(Policy(nn.BatchNorm1d(1))), 8)


@pytest.mark.parametrize("record", [trace, export])
def test_graph_that_was_recorded_in_training_mode_is_refused(local, record):
    server = local.server()
    for layer in (nn.BatchNorm1d(1), nn.Dropout()):
        with pytest.raises(ferry.InvalidArgument, match=r"eval\(\) before tracing or exporting"):
            server.bind("f", nn.Sequential(record(Policy(layer))), 2)
    server.bind("same in both modes", record(nn.Sequential(Functional(0.0), nn.GRU(1, 1))), 2)
    server.bind("scripted", script(Policy(nn.BatchNorm1d(1))).eval(), 2)
    server.bind("f", record(Policy(nn.BatchNorm1d(1)).eval()), 2, max_wait=math.inf)
    client = local.start(server)
    got = results([client.f.submit(torch.tensor([x])) for x in (5.0, 100.0)])
    assert [row.item() for row in got] == pytest.approx([5, 100], rel=1e-4)


@pytest.mark.parametrize(
    "layer", [nn.Dropout(0), Functional(0.0), nn.InstanceNorm1d(1), nn.LayerNorm(2)], ids=repr
)
def test_layer_that_is_the_same_in_both_modes_is_served(local, layer):
    _, client = local.serve(Policy(layer), 8)
    x = torch.tensor([[1.0, 3.0]])
    assert torch.allclose(client.f(x), layer(x[None])[0])


def test_batch_norm_without_running_statistics_is_refused_in_either_mode(local):
    with pytest.raises(ferry.InvalidArgument, match="mixes the callers' rows"):
        local.server().bind("f", nn.BatchNorm1d(1, track_running_stats=False).eval(), 8)


def test_module_that_is_put_back_into_training_mode_fails_its_calls(local):
    norm = nn.BatchNorm1d(1).eval()
    _, client = local.serve(norm, 2, max_wait=math.inf)

    def call():
        return [
            got.item()
            for got in results([client.f.submit(torch.tensor([x])) for x in (5.0, 100.0)])
        ]

    assert call() == pytest.approx([5, 100], rel=1e-4)
    norm.train()
    with pytest.raises(ferry.Error, match=r"eval\(\)"):
        call()
    assert norm.running_mean.item() == 0


class Agent:
    __slots__ = ("nets", "spare")

    def __init__(self, net):
        self.nets = {"actor": [net]}

    @property
    def actor(self):
        return self.nets["actor"][0]

    def __call__(self, x):
        return self.actor(x)


class Settings(dict):
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x)


def in_closure(net):
    return lambda x: net(x)


def in_global(net):
    source = "def f(x): return [helper(x) for _ in 'a'][0]\ndef helper(x): return config.net(x)"
    variables = {"config": types.SimpleNamespace(net=net)}
    exec(source, variables)
    return variables["f"]


def in_coroutine(net):
    async def f(x):
        await asyncio.sleep(0)
        return net(x)

    return f


@pytest.mark.parametrize(
    "wrap",
    [
        in_closure,
        in_global,
        in_coroutine,
        Agent,
        Settings,
        lambda net: Agent(net).__call__,
        lambda net: torch.no_grad()(in_closure(net)),
        lambda net: functools.partial(lambda net, x: net.act(x), net),
        lambda net: lambda x, net=net: net(x),
    ],
)
@pytest.mark.parametrize("prepare", [lambda net: net, lambda net: Policy(script(net))])
def test_function_fails_while_it_calls_a_layer_in_training_mode(local, wrap, prepare):
    norm = nn.BatchNorm1d(1)
    net = prepare(Policy(norm)).requires_grad_(False)
    _, client = local.serve(wrap(net), 2, max_wait=math.inf, tensors="torch")

    def call():
        return results([client.f.submit(torch.tensor([x])) for x in (5.0, 100.0)])

    for _ in range(2):
        with pytest.raises(ferry.FailedPrecondition, match=r"body.1' \(BatchNorm1d.*eval\(\)"):
            call()
        net.eval()
        assert [row.item() for row in call()] == pytest.approx([5, 100], rel=1e-4)
        net.train()
    assert norm.running_mean.item() == 0
    assert not norm._forward_pre_hooks


def test_function_may_set_the_mode_itself_or_leave_the_layer_out(local):
    net = nn.ModuleDict({"used": nn.BatchNorm1d(1), "unused": nn.Dropout()})

    def f(x):
        learner = threading.Thread(target=lambda: learned.append(net["unused"](x)))
        learner.start()
        learner.join()
        net["used"].eval()
        try:
            return net["used"](x)
        finally:
            net.train()

    learned = []
    _, client = local.serve(f, 2, tensors="torch")
    assert client.f(torch.tensor([5.0])).item() == pytest.approx(5, rel=1e-4)
    assert len(learned) == 1


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(1)])
def test_function_that_loads_its_module_at_the_first_call_fails_from_the_second(local, cache):
    load = cache(lambda: collections.deque([nn.Dropout()]))
    _, client = local.serve(lambda x: load()[-1](x), 2, tensors="torch")
    client.f(torch.ones(1))
    with pytest.raises(ferry.FailedPrecondition, match="Dropout is in training mode"):
        client.f(torch.ones(1))


def test_function_may_call_a_module_that_has_no_hash(local):
    class Same(nn.Identity):
        __hash__ = None

    _, client = local.serve(in_closure(Same()), 2, tensors="torch")
    assert client.f(torch.ones(1)).tolist() == [1]


def test_function_is_checked_again_after_it_gets_another_module(local):
    nets = [nn.Dropout().eval()]
    _, client = local.serve(lambda x: nets[0](x), 2, tensors="torch")
    client.f(torch.ones(1))
    old = weakref.ref(nets[0])
    nets[0] = nn.Dropout()
    assert old() is None
    eventually(lambda: isinstance(client.f.submit(torch.ones(1)).exception(), ferry.Error))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: trace(Policy(nn.Dropout())), "recorded in training mode"),
        (lambda: nn.BatchNorm1d(1, track_running_stats=False).eval(), "no running statistics"),
    ],
)
def test_function_fails_with_a_module_that_eval_does_not_mend(local, make, cause):
    _, client = local.serve(in_closure(make()), 2, tensors="torch")
    for _ in range(2):
        with pytest.raises(ferry.FailedPrecondition, match=cause):
            client.f(torch.ones(1))


def test_training_accepts_it(local):
    _, client = local.serve(nn.BatchNorm1d(1), 2, max_wait=math.inf, training=True)
    got = results([client.f.submit(torch.tensor([x])) for x in (5.0, 100.0)])
    assert [row.item() for row in got] == pytest.approx([-1, 1], rel=1e-4)
    assert not got[0].requires_grad


def test_method_without_batches_may_be_a_training_step(local):
    _, client = local.serve(Policy(nn.BatchNorm1d(1)).act)
    assert client.f(torch.tensor([[5.0], [100.0]]))[0].item() == pytest.approx(-1, rel=1e-4)


def test_postman_drop_in_accepts_it(local):
    server = postman.Server("127.0.0.1:0")
    local.callback(server.stop)
    server.bind("f", nn.Dropout(1), batch_size=1)
    server.run()
    assert local.client(f"127.0.0.1:{server.port()}").f(torch.ones(2)).tolist() == [0, 0]
