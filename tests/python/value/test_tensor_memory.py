"""Tensors whose memory is missing, or is not their value."""

import numpy as np
import pytest
from support import Child

import tensorferry as ferry

torch = pytest.importorskip("torch")

# Far enough that a null pointer plus the offset is past the first pages.
LENGTH, START = 1 << 16, 1 << 15


class Exporter:
    """Another library's tensor, which passes on torch's capsule."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return torch.utils.dlpack.to_dlpack(self.tensor)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def wrapper():
    return torch.Tensor._make_wrapper_subclass(Wrapper, (4,), (1,), START)


def resized(size_bytes, view):
    tensor = view(torch.ones(LENGTH))
    tensor.untyped_storage().resize_(size_bytes)
    return tensor


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(LENGTH)[START:]


REFUSED = {
    "wrapper": (wrapper, "plain torch.Tensor"),
    "fake": (fake, "outside FakeTensorMode"),
    "meta": (lambda: torch.ones(LENGTH, device="meta")[START:], "to_empty"),
    "freed": (lambda: resized(0, lambda x: x), "freed"),
    "freed slice": (lambda: resized(0, lambda x: x[START:]), "freed"),
    "shrunk": (lambda: resized(4 * LENGTH - 4, lambda x: x[START:]), "shrunk"),
    "shrunk strides": (lambda: resized(4 * START, lambda x: x[::START]), "shrunk"),
    "sparse": (lambda: torch.eye(2).to_sparse(), "to_dense"),
    "nested": (lambda: torch.nested.as_nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
    "lazy": (torch.nn.UninitializedParameter, "lazy module"),
    "null exporter": (lambda: Exporter(resized(0, lambda x: x)), "no memory"),
    "offset exporter": (lambda: Exporter(resized(0, lambda x: x[START:])), "no memory"),
    "masked": (lambda: np.ma.array([1, 2], mask=[0, 1]), "filled"),
}


@pytest.fixture
def send(local):
    return local.serve()[1].f


@pytest.mark.filterwarnings("ignore:.*(prototype|FakeTensor)")
@pytest.mark.parametrize("kind", REFUSED)
def test_tensor_without_plain_memory_is_refused_with_what_to_call(send, kind):
    make, advice = REFUSED[kind]
    with pytest.raises(TypeError, match=rf"args\[0\]\[1\].*{advice}"):
        send([0, make()])


DTENSOR = """
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
import tensorferry as ferry

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
whole = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (1,)), [Replicate()])
with ferry.Session() as session:
    try:
        session.put(whole[2:])
    except TypeError as error:
        print(error)
    print(session.put(whole[2:].full_tensor()).get().tolist())
dist.destroy_process_group()
"""


def test_slice_of_a_dtensor_is_refused_and_its_full_tensor_is_sent():
    with Child.python(DTENSOR) as child:
        refusal, sent = child.finish().splitlines()
    assert "DTensor, which has no plain memory of its own; call full_tensor()" in refusal
    assert sent == "[2.0, 3.0]"


@pytest.mark.parametrize("transform", ["vmap", "grad", "functionalize"])
def test_tensor_inside_a_transform_is_refused(send, transform):
    with pytest.raises(TypeError, match=r"torch\.func transform"):
        getattr(torch.func, transform)(lambda x: send(x[1:]))(torch.ones(2, 3))


def test_tensor_whose_memory_is_not_its_value_arrives_as_its_value(send):
    pair = torch.tensor([1 + 2j, 3 + 4j], requires_grad=True)
    assert send(pair.conj()).tolist() == [1 - 2j, 3 - 4j]
    assert send(pair.conj().imag).tolist() == [-2, -4]
    assert send(torch._efficientzerotensor(3)[1:]).tolist() == [0, 0]


def test_view_that_ends_with_its_storage_is_sent(send):
    assert send(resized(4 * START + 4, lambda x: x[::START])).tolist() == [1, 1]
    assert send(resized(0, lambda x: x[LENGTH:])).tolist() == []
    assert send(Exporter(torch.arange(4)[2:])).tolist() == [2, 3]


def test_masked_array_in_a_list_does_not_lose_its_mask():
    rows = [np.ma.array([1.0, 2.0], mask=[0, 1])]
    negate = ferry.computation(ferry.Spec((1, 2), "float64"))(lambda x: -x)
    for use in (ferry.ops.sum, negate, ferry.meters.Mean().update):
        with pytest.raises(TypeError, match="masked array"):
            use(rows)


def test_deleted_jax_array_is_refused(send):
    array = pytest.importorskip("jax.numpy").ones(2)
    array.delete()
    with pytest.raises(TypeError, match="deleted JAX array"):
        send(array)
