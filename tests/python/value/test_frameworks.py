"""torch, TorchScript and JAX: which library a tensor comes out in, and on which device."""

import math
import warnings

import ml_dtypes
import numpy as np
import pytest
from support import PATIENCE, assert_same, echo, results

import tensorferry as ferry

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
jnp = jax.numpy

TYPES = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array}
MAKERS = {"numpy": np.ones, "torch": torch.ones, "jax": jnp.ones}
NARROW = ["bool", "int8", "int16", "int32", "uint8", "uint16", "uint32"]
NARROW += ["float16", "bfloat16", "float32", "complex64"]
WIDE = ["int64", "uint64", "float64", "complex128"]  # JAX makes these only on request.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def library_of(tensor):
    return next(name for name, kind in TYPES.items() if isinstance(tensor, kind))


def assert_same_torch(got, expected):
    assert type(got) is torch.Tensor
    assert got.is_contiguous()
    assert not got.requires_grad
    torch.testing.assert_close(got, expected.detach(), rtol=0, atol=0)


def test_torch_tensors_of_every_dtype_survive(echo_client):
    for name in NARROW + WIDE:
        for shape in [(), (0, 3), (2, 3), (100, 200)]:
            tensor = (torch.arange(math.prod(shape)) % 7).reshape(shape).to(getattr(torch, name))
            assert_same_torch(echo_client.echo(tensor), tensor)


TORCH_VIEWS = {
    "transposed": lambda t: t.T,
    "offset": lambda t: t[1:, 1::2],
    "expanded": lambda t: t[:1].expand(5, 4),
    "requires grad": lambda t: t.requires_grad_(),
    "has a history": lambda t: t.requires_grad_() * 2,
    "parameter": torch.nn.Parameter,
    "lazily conjugated": lambda t: torch.complex(t, t).conj(),
    "lazily negated": lambda t: torch.complex(t, t).conj().imag,
}


@pytest.mark.parametrize("view", TORCH_VIEWS)
def test_torch_views_arrive_equal(local, view):
    _, client = local.serve()
    tensor = TORCH_VIEWS[view](torch.arange(12.0).reshape(3, 4))
    assert_same_torch(client.f(tensor), tensor)


@pytest.mark.parametrize("kind", ["sparse", "meta", "float4"])
def test_torch_tensor_that_cannot_be_sent_is_a_type_error(local, kind):
    _, client = local.serve()
    tensor = {
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "float4": torch.empty(2, dtype=torch.float4_e2m1fn_x2),
    }[kind]
    with pytest.raises(TypeError, match=r"args\[0\]\[1\]"):
        client.f([0, tensor])


def test_torch_result_is_writable_and_outlives_its_client(rig):
    server, client = rig.serve()
    sent = torch.zeros(100_000)
    got = client.f(sent)
    client.close()
    server.stop()
    assert got.add_(1).sum() == 100_000
    assert sent.sum() == 0


def test_jax_arrays_of_every_dtype_survive(echo_client):
    for name in NARROW:
        for shape in [(), (0, 3), (2, 3), (100, 200)]:
            source = (np.arange(math.prod(shape)) % 7).reshape(shape).astype(jnp.dtype(name))
            got = echo_client.echo(jax.device_put(source))
            assert isinstance(got, jax.Array)
            assert_same(np.array(got), source)


@pytest.mark.parametrize("name", WIDE)
def test_wide_tensors_are_not_narrowed_for_jax(local, name):
    client = local.start(local.server(), tensors="jax")
    sent = np.array([2**40 + 1], name)
    assert_same(np.array(client.echo(sent)), sent)


def test_bfloat16_crosses_between_libraries(local):
    _, client = local.serve(lambda x: (x.dtype == ml_dtypes.bfloat16, x))
    is_bfloat16, got = client.f(torch.tensor([1.5, -2.0], dtype=torch.bfloat16))
    assert is_bfloat16
    assert got.tolist() == [1.5, -2.0]


@pytest.mark.parametrize("first", TYPES)
@pytest.mark.parametrize("second", TYPES)
def test_handler_gets_numpy_and_result_follows_the_first_tensor(local, first, second):
    _, client = local.serve(lambda _, a, b: ([library_of(a["x"]), library_of(b)], a["x"], b))
    args = ("text", {"x": MAKERS[first](2)}, MAKERS[second](2))
    for seen, *tensors in (client.f(*args), client.f.submit(*args).result(PATIENCE)):
        assert seen == ["numpy", "numpy"]
        assert [library_of(tensor) for tensor in tensors] == [first, first]


def test_first_tensor_may_be_a_keyword_argument(local):
    _, client = local.serve()
    assert library_of(client.f(value=torch.ones(1))) == "torch"


@pytest.mark.parametrize("library", TYPES)
def test_call_without_a_tensor_returns_numpy(local, library):
    _, client = local.serve(lambda: MAKERS[library](2))
    assert library_of(client.f()) == "numpy"


def test_callers_of_one_batch_each_get_their_own_library(local):
    _, client = local.serve(echo, 3, max_wait=math.inf)
    futures = [client.f.submit(make(2, dtype=None) > 0) for make in MAKERS.values()]
    assert [library_of(tensor) for tensor in results(futures)] == list(MAKERS)


@pytest.mark.parametrize("library", TYPES)
def test_tensors_option_overrides_the_library(local, library):
    other = "torch" if library == "numpy" else "numpy"
    server = local.server(tensors=library)
    server.bind("from_server", library_of)
    server.bind("from_bind", library_of, tensors=other)
    queue = ferry.BatchQueue(1, tensors=library)
    server.bind_queue("queued", queue)
    client = local.start(server, tensors=library)
    tensor = MAKERS[other](2)
    assert client.from_server(tensor) == library
    assert client.from_bind(tensor) == other
    future = client.queued.submit(tensor)
    with queue.get(timeout=PATIENCE) as batch:
        assert library_of(batch.inputs[0]) == library
        batch.reply(batch.inputs[0])
    assert library_of(future.result(PATIENCE)) == library


def test_unknown_library_is_refused(local):
    makers = [
        lambda **options: ferry.Server("127.0.0.1:0", **options),
        lambda **options: local.server().bind("f", echo, **options),
        lambda **options: ferry.Client(local.vacant_address(), **options),
        lambda **options: ferry.BatchQueue(1, **options),
    ]
    for make in makers:
        with pytest.raises(ValueError, match="abacus"):
            make(tensors="abacus")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x), torch.is_grad_enabled()


@pytest.mark.parametrize("script", [False, True], ids=["eager", "torchscript"])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_module_gets_torch_tensors_and_runs_without_autograd(rig, script, batch_size):
    model = Model()
    with warnings.catch_warnings(action="ignore"):  # torch deprecates TorchScript.
        handler = torch.jit.script(model) if script else model
    _, client = rig.serve(handler, batch_size)
    x = torch.arange(4.0)
    expected = model.layer(x).detach()
    for got, grad_enabled in (client.f(x), client.f(x=x)):
        torch.testing.assert_close(got, expected)
        assert grad_enabled is False
    np.testing.assert_allclose(client.f(x.numpy())[0], expected.numpy(), atol=1e-5)


def test_jitted_jax_handler_serves_batches(rig):
    _, client = rig.serve(jax.jit(lambda x: x * 2), 3, max_wait=math.inf, tensors="jax")
    futures = [client.f.submit(np.full(2, tag, np.float32)) for tag in range(3)]
    assert_same(results(futures), [np.full(2, 2 * tag, np.float32) for tag in range(3)])


@pytest.mark.parametrize("library", TYPES)
@pytest.mark.parametrize("numbers", [[1, 2], [0.5, 1.5], [True, False]], ids=str)
def test_numbers_are_stacked_as_the_library_would(local, library, numbers):
    _, client = local.serve(
        lambda x: f"{x.dtype} {x.tolist()}", 2, max_wait=math.inf, tensors=library
    )
    own = {"numpy": np.array, "torch": torch.tensor, "jax": jnp.array}[library](numbers)
    got = results([client.f.submit(number) for number in numbers])
    assert got == [f"{own.dtype} {own.tolist()}"] * 2


@needs_gpu
def test_cuda_tensor_can_be_sent(echo_client):
    tensor = torch.arange(60_000.0, device="cuda").reshape(200, 300).T
    assert_same_torch(echo_client.echo(tensor).cpu(), tensor.cpu())


@needs_gpu
def test_device_option_puts_tensors_on_the_gpu(rig):
    model = Model().cuda()
    server = rig.server()
    server.bind("model", model, batch_size=4, device="cuda")
    queue = ferry.BatchQueue(1, tensors="torch", device="cuda")
    server.bind_queue("queued", queue)
    client = rig.start(server, tensors="torch", device="cuda")
    x = torch.arange(4.0)
    torch.testing.assert_close(client.model(x)[0], model.layer(x.cuda()).detach())
    future = client.queued.submit(x)
    with queue.get(timeout=PATIENCE) as batch:
        assert batch.inputs[0].is_cuda
        batch.reply(batch.inputs[0] + 1)
    assert_same_torch(future.result(PATIENCE), x.cuda() + 1)


def test_missing_gpu_is_refused_before_any_call(local):
    device = f"cuda:{torch.cuda.device_count()}"
    with pytest.raises(ferry.InvalidArgument, match=r"it sees \d+ CUDA devices"):
        local.server().bind("f", Model(), device=device)


def test_torch_device_object_means_torch_on_the_cpu_too(local):
    server, _ = local.serve()
    for device, kind in ((torch.device("cpu"), torch.Tensor), ("cpu", np.ndarray)):
        assert type(local.client(server.address, device=device).f(np.ones(2))) is kind
