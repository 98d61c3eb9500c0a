import pytest
import torch

from sumi_refiner import ops

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=["torch", "numba"])
def backend(request):
    return request.param


@pytest.fixture
def clouds():
    generator = torch.Generator().manual_seed(0)
    return torch.rand(2, 90, 3, generator=generator), torch.rand(2, 300, 3, generator=generator)


def on_x_axis(*positions):
    return torch.tensor([[[x, 0.0, 0.0] for x in positions]])


def assert_exact(queries, points, backend):
    every_pair = (queries.double()[:, :, None] - points.double()[:, None]).norm(dim=3)
    expected = every_pair.sort(2).values[:, :, :4]
    tolerance = {"rtol": 1e-14 if queries.dtype == torch.float64 else 1e-6, "atol": 0}
    distances, indices = ops.knn(queries, points, 4, backend=backend)
    torch.testing.assert_close(distances.double(), expected, **tolerance)
    torch.testing.assert_close(every_pair.gather(2, indices), expected, **tolerance)
    torch.testing.assert_close(
        ops.nearest(queries, points, backend=backend)[0].double(), expected[:, :, 0], **tolerance
    )


def test_known_answer_with_a_tie(backend):
    distances, indices = ops.knn(on_x_axis(0, 9), on_x_axis(5, 1, -1, 8), 3, backend=backend)
    assert indices.tolist() == [[[1, 2, 0], [3, 0, 1]]]
    assert distances.tolist() == [[[1, 1, 5], [1, 4, 8]]]


@pytest.mark.parametrize("extent", [1e-6, 1, 1e6])
@pytest.mark.parametrize("offset", [0, 1000])
def test_any_extent_and_position(clouds, backend, extent, offset):
    assert_exact(*((cloud + offset) * extent for cloud in clouds), backend)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_floating_dtype(clouds, backend, dtype):
    queries, points = (cloud.to(dtype) for cloud in clouds)
    assert_exact(queries, points, backend)
    assert ops.nearest(queries, points)[0].dtype == torch.promote_types(dtype, torch.float32)


def test_mixed_dtypes_are_searched_in_the_wider():
    points = torch.tensor([[[1 + 2e-12, 0, 0], [1 + 1e-12, 0, 0]]], dtype=torch.float64)
    assert ops.nearest(on_x_axis(1), points)[1].item() == 1


@pytest.mark.parametrize(
    "layout",
    [
        lambda cloud: cloud.mT.contiguous().mT,
        lambda cloud: cloud[:, ::2],
        lambda cloud: cloud[:1].expand(2, -1, -1),
        lambda cloud: cloud.repeat(1, 1, 2)[:, :, 1:4],
    ],
    ids=["channels first", "strided", "expanded", "sliced"],
)
def test_any_memory_layout(clouds, backend, layout):
    assert_exact(*map(layout, clouds), backend)


def test_padding_is_never_read(clouds, backend):
    queries, points = clouds
    queries[1, 40:] = points[1, 100:] = torch.nan
    lengths = {"query_lengths": torch.tensor([90, 40]), "point_lengths": torch.tensor([300, 100])}
    distances, indices = ops.knn(
        queries.requires_grad_(), points.requires_grad_(), 3, backend=backend, **lengths
    )
    alone = ops.knn(queries[1:, :40], points[1:, :100], 3, backend=backend)
    torch.testing.assert_close((distances[1:, :40], indices[1:, :40]), alone)
    assert not distances[1, 40:].any() and not indices[1, 40:].any()
    distances.sum().backward()
    assert not queries.grad[1, 40:].any() and not points.grad[1, 100:].any()
    assert queries.grad.isfinite().all() and points.grad.isfinite().all()


def test_a_short_cloud_repeats_its_farthest_point(backend):
    query, points = on_x_axis(0), on_x_axis(2, 3, 1)
    assert ops.knn_indices(query, points, 5, backend=backend).tolist() == [[[2, 0, 1, 1, 1]]]
    distances, _ = ops.knn(query, points, 3, point_lengths=torch.tensor([2]), backend=backend)
    assert distances.tolist() == [[[2, 3, 3]]]


def test_an_empty_cloud_is_at_no_distance(clouds, backend):
    distances, indices = ops.nearest(*clouds, point_lengths=torch.tensor([0, 300]), backend=backend)
    assert distances[0].isnan().all() and distances[1].isfinite().all()
    assert not indices[0].any()


def test_an_empty_batch(backend):
    assert ops.knn(torch.rand(0, 4, 3), torch.rand(0, 5, 3), 2, backend=backend)[0].shape == (0, 4, 2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_coordinate_shows_in_its_own_cloud(clouds, backend, value):
    queries, points = clouds
    points[0, 7, 1] = queries[1, 5, 0] = value
    finite = ops.nearest(queries, points, backend=backend)[0].isfinite()
    assert not finite[0].any()
    assert (~finite[1]).nonzero().tolist() == [[5]]


def test_gradients_match_finite_differences(clouds):
    queries, points = (cloud[:, :5].double().requires_grad_() for cloud in clouds)
    assert torch.autograd.gradcheck(lambda *pair: ops.knn(*pair, 2)[0], (queries, points))


def test_distances_are_the_same_with_and_without_gradients(clouds):
    queries, points = clouds
    plain = ops.knn(queries, points, 3)[0]
    assert torch.equal(ops.knn(queries.requires_grad_(), points, 3)[0], plain)


def test_gradient_at_zero_distance_is_zero(clouds):
    points = clouds[0].requires_grad_()
    ops.nearest(points, points.detach())[0].sum().backward()
    assert not points.grad.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"queries": torch.rand(5, 3)}, ValueError, r"queries must have shape \(B, N, 3\).*\(5, 3\)"),
        ({"points": torch.rand(2, 3, 9)}, ValueError, r"points must have shape.*\(2, 3, 9\)"),
        ({"points": torch.rand(2, 0, 3)}, ValueError, "at least 1"),
        ({"points": torch.rand(3, 5, 3)}, ValueError, "same batch size"),
        ({"points": torch.rand(2, 5, 3, device="meta")}, ValueError, "on meta"),
        ({"points": torch.ones(2, 5, 3, dtype=torch.int32)}, ValueError, "floating-point"),
        ({"points": torch.rand(2, 5, 3).numpy()}, TypeError, "ndarray"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"point_lengths": torch.tensor([5, 6])}, ValueError, "between 0 and the 5 rows"),
        ({"query_lengths": torch.tensor([-1, 2])}, ValueError, "between 0 and the 4 rows"),
        ({"point_lengths": torch.tensor([5])}, ValueError, r"lengths of points.*\(2,\)"),
        ({"point_lengths": torch.tensor([5.0, 5.0])}, ValueError, "integers"),
        ({"point_lengths": [5, 5]}, TypeError, "list"),
        ({"backend": "faiss"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        ops.knn(**{"queries": torch.rand(2, 4, 3), "points": torch.rand(2, 5, 3), "k": 2} | change)
