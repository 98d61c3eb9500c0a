"""The library on tensors that claim to be on card 1 and hold no values. `test_fake_card.py` runs this file.

They meet CUDA's autocast and its checks of devices, and reading a value is an error. A backward pass needs a
real card.
"""

import ctypes
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sumi_refiner import SUMICompletion, metrics, ops
from sumi_refiner.adapters import patch
from sumi_refiner.geometry.surface import transform
from sumi_refiner.ops import dispatch
from sumi_refiner.weights import BUNDLED
from tests.adapters.hosts import new_host
from tests.networks import UPSAMPLING, VARIANTS, refiner_inputs, small_model, small_refiner

CPU, CARD = torch.device("cpu"), torch.device("cuda:1")
# In training, the paper's variant calls the scheduler's `add_noise`, which sends its table to the card.
COPIES_IN_TRAINING = {"paper": 1}
_CUDA, _META = 1, 14  # In c10::DeviceType.


@pytest.fixture(scope="module", autouse=True)
def device_guard():
    """Indexing makes its tensor's device the current one. Have that done as for "meta", by doing nothing."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_CUDA] = guards[_META]


@pytest.fixture(autouse=True)
def capturing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


@pytest.fixture(autouse=True)
def attention_with_no_driver(monkeypatch):
    """A CUDA build of torch would ask the card which of its kernels for attention it can run."""

    def attention(*arguments, **options):
        return torch._scaled_dot_product_attention_math(*arguments, **options)[0]

    if torch.backends.cuda.is_built():
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)


class OnTheCardAlone(TorchDispatchMode):
    """Fails at an operation that copies between the host and the card, or that touches another card."""

    def __init__(self, copies_allowed):
        super().__init__()
        self.copies_allowed = copies_allowed

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "prim":  # Asking for a fake tensor's device is itself an operation.
            return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        # A number on the CPU goes to a kernel as an argument, unless it is the thing to copy.
        copies = function.overloadpacket.__name__ in ("_to_copy", "copy_")
        devices = {tensor.device for tensor in tensors if copies or tensor.ndim or tensor.is_cuda}
        if devices == {CPU, CARD} and copies and self.copies_allowed:
            self.copies_allowed -= 1
        else:
            assert devices <= {CARD} or devices == {CPU}, f"{function} has tensors on {devices}"
        return result


@contextmanager
def on_the_card(*modules, precision=None, copies=0):
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        for layer in (layer for module in modules for layer in module.modules()):
            for tensors in (layer._parameters, layer._buffers):
                tensors |= {name: like(tensor) for name, tensor in tensors.items() if tensor is not None}
            if copies and hasattr(layer, "scheduler"):  # torch 2.4 would really send a real table.
                layer.scheduler.alphas_cumprod = fake.from_tensor(layer.scheduler.alphas_cumprod)
        # With no card, `torch.autocast` would turn itself off.
        torch.set_autocast_enabled("cuda", precision is not None)
        torch.set_autocast_dtype("cuda", precision or torch.float16)
        try:
            with OnTheCardAlone(copies):
                yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.clear_autocast_cache()


def like(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=CARD, requires_grad=tensor.requires_grad)


def cloud(count):
    return torch.empty(2, count, 3, device=CARD)


def assert_float32_on_the_card(*tensors):
    assert {(tensor.device, tensor.dtype) for tensor in tensors} == {(CARD, torch.float32)}


@pytest.mark.parametrize(
    "fault",
    [
        lambda points: points.sum().item(),
        lambda points: points[points > 0],
        lambda points: points.cpu(),
        lambda points: points[:, [0, 2]],
        lambda points: torch.tensor([1.0, 2], device=points.device),
        lambda points: torch.zeros(3, device="cuda:0"),
    ],
)
def test_a_read_back_a_copy_and_another_card_are_noticed(fault):
    with on_the_card(), pytest.raises(Exception, match=r"has tensors on|_local_scalar_dense|nonzero"):
        fault(cloud(5))


def test_autocast_is_on_and_spares_coordinates():
    with on_the_card(precision=torch.bfloat16):
        assert (cloud(5) @ cloud(3)).dtype == torch.bfloat16
        assert_float32_on_the_card(transform(cloud(5), cloud(3)))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("training", "precision"), [(False, torch.bfloat16), (True, torch.float16)])
def test_a_refiner(variant, training, precision):
    refiner, inputs = small_refiner(variant).train(training), refiner_inputs()
    copies = COPIES_IN_TRAINING.get(variant, 0) if training else 0
    with on_the_card(refiner, precision=precision, copies=copies), torch.set_grad_enabled(training):
        *inputs, scan = map(like, inputs)
        refinement = refiner(*inputs, partial=scan, target=cloud(100), details=True)
        assert_float32_on_the_card(refinement.points, refiner.loss(refinement, cloud(100)))


@pytest.mark.parametrize("variant", UPSAMPLING)
def test_a_whole_model_in_training(variant):
    model = small_model(variant)
    with on_the_card(model, precision=torch.bfloat16, copies=COPIES_IN_TRAINING.get(variant, 0)):
        assert_float32_on_the_card(model.loss(model(cloud(50), target=cloud(100)), cloud(100)))


def test_the_bundled_model():
    model = SUMICompletion.from_pretrained(BUNDLED)
    with on_the_card(model, precision=torch.float16), torch.no_grad():
        assert_float32_on_the_card(model(cloud(2048)).dense)


def test_a_patched_host_in_float32():
    model = patch(new_host("small SymmCompletion"))
    with on_the_card(model), torch.no_grad():
        assert_float32_on_the_card(model(cloud(64))[-1])


def test_metrics_and_searches_of_ragged_clouds():
    with on_the_card(precision=torch.float16):
        lengths = torch.full((2,), 7, device=CARD)
        for metric in (metrics.chamfer_l1, metrics.chamfer_l2, metrics.f_score, metrics.dcd):
            assert_float32_on_the_card(metric(cloud(9).half(), cloud(8), target_lengths=lengths))
        assert_float32_on_the_card(ops.knn(cloud(9), cloud(8), 3, point_lengths=lengths)[0])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_back_ends_that_a_graph_can_hold(backend, monkeypatch):
    """Fake tensors stop at an operator's declared shape, so this calls what is behind it."""
    current, launched_on = [], []
    if backend == "triton":
        triton = pytest.importorskip("triton")

        @contextmanager
        def device_of(tensor):
            current.append(tensor.device)
            yield
            current.pop()

        monkeypatch.setattr(torch.cuda, "device_of", device_of)
        monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: launched_on.append(current[-1]))
        monkeypatch.setattr("sumi_refiner.ops.triton_backend.PAIRS_WORTH_SORTING", 0)
    with on_the_card():
        lengths = torch.full((2,), 7, device=CARD)
        found = [
            dispatch._knn(cloud(9), None, cloud(8), lengths, 3, backend),
            *dispatch._nearest_both_ways(cloud(9), None, cloud(8), lengths, backend),
            dispatch._farthest_points(cloud(8), lengths, 3, backend),
        ]
    assert {indices.device for indices in found} == {CARD}
    assert set(launched_on) == ({CARD} if backend == "triton" else set())
