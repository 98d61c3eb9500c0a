"""The stand-ins against plain statements of the originals' rules."""

import importlib
import importlib.util
import inspect
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType

import pytest
import torch
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from torch.testing import assert_close

from sumi_refiner.adapters import install_extensions
from sumi_refiner.adapters.launching import extensions

SYMMCOMPLETION_WRAPPER = "extensions.Pointnet2.pointnet2.pointnet2_utils"
CHAMFER_WRAPPER = "extensions.anywhere.dist_chamfer_3D"
EXPANSION_WRAPPER = "extensions.expansion_penalty.expansion_penalty_module"
MM3D = "extensions.mm3d_pn2"


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch, tmp_path):
    """No stand-in is installed or imported, and a host's `extensions` folder is on the path."""
    finders = [finder for finder in sys.meta_path if not isinstance(finder, extensions._StandInFinder)]
    monkeypatch.setattr(sys, "meta_path", finders)
    for wrapper in (
        SYMMCOMPLETION_WRAPPER,
        "extensions.emd.emd_module",
        CHAMFER_WRAPPER,
        EXPANSION_WRAPPER,
        f"{MM3D}.__init__",
    ):
        path = tmp_path / f"{wrapper.replace('.', '/')}.py"
        path.parent.mkdir(parents=True)
        path.write_text("IS_THE_HOSTS = True")
    monkeypatch.syspath_prepend(tmp_path)

    def take_modules():
        owned = {*extensions._STAND_INS, "extensions"}
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in owned}

    earlier = take_modules()
    yield
    take_modules()
    sys.modules.update(earlier)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def random(request):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: (torch.rand(shape, generator=generator) - 0.5).to(request.param)


def stand_in(name):
    install_extensions()
    return importlib.import_module(name)


def squared_distances(a, b):
    return (a[:, :, None] - b[:, None]).square().sum(-1)


def reference_sampling(points, count, skip_origin):
    distances, picks = [1e10] * len(points), [0]
    while len(picks) < count:
        best, best_index = -1, 0
        for index, point in enumerate(points):
            if not (skip_origin and sum(x * x for x in point) <= 1e-3):
                to_last = sum((x - y) ** 2 for x, y in zip(point, points[picks[-1]], strict=True))
                distances[index] = min(distances[index], to_last)
                if distances[index] > best:
                    best, best_index = distances[index], index
        picks.append(best_index)
    return picks


def test_installing_twice_changes_nothing_and_every_module_has_a_spec():
    names, finders = install_extensions(), len(sys.meta_path)
    assert install_extensions() == names and len(sys.meta_path) == finders
    assert {"chamfer", "pointnet2_ops", "pointnet2_cuda", "knn_cuda", "emd", "gridding"} <= set(names)
    for name in names:
        module = importlib.import_module(name)
        assert importlib.util.find_spec(name).name == name
        assert inspect.getmodule(module) is module and not hasattr(module, "__file__")


def test_a_real_extension_and_its_wrapper_are_left_alone_but_a_source_folder_is_not(tmp_path):
    (tmp_path / "pointnet2_cuda.py").write_text("IS_COMPILED = True")
    (tmp_path / "chamfer").mkdir()
    importlib.invalidate_caches()

    assert "pointnet2_cuda" not in install_extensions()
    assert stand_in("pointnet2_cuda").IS_COMPILED and stand_in(SYMMCOMPLETION_WRAPPER).IS_THE_HOSTS
    assert callable(stand_in("chamfer").forward)


@pytest.mark.parametrize("name", ["gridding", "gridding_distance", "cubic_feature_sampling", "mm3d_pn2"])
def test_a_placeholder_refuses_to_be_called(name):
    with pytest.raises(NotImplementedError, match=f"{name}.forward was called.*Compile"):
        stand_in(name).forward(torch.zeros(1))


def test_emd_gives_squared_distances_partners_and_gradients(random):
    target, order = random(2, 8, 3), torch.tensor([3, 0, 7, 1, 6, 2, 5, 4])
    cloud = (target[:, order] + 0.001).requires_grad_()
    distances, assignment = stand_in("extensions.emd.emd_module").emdModule()(cloud, target, 0.005, 100)
    assert_close(assignment, order.int().expand(2, 8))
    assert_close(distances, torch.full_like(distances, 3e-6), rtol=1e-3, atol=0)
    distances.sum().backward()
    assert_close(cloud.grad, torch.full_like(cloud, 0.002))


def test_chamfer_values_indices_and_gradients(random):
    a, b = random(2, 30, 3).requires_grad_(), random(2, 3, 45).mT.requires_grad_()
    squared, upstream = squared_distances(a, b), [random(2, 30), random(2, 45)]
    (there, in_b), (back, in_a) = squared.min(2), squared.min(1)
    expected = [there.detach(), back.detach(), in_b.int(), in_a.int()]
    gradients = list(torch.autograd.grad([there, back], [a, b], upstream))

    chamfer = stand_in("chamfer")
    assert_close(chamfer.forward(a, b), expected)
    assert_close(chamfer.backward(a, b, *expected[2:], *upstream), gradients)

    filled = [torch.zeros_like(tensor) for tensor in expected]
    filled_gradients = [torch.zeros_like(tensor) for tensor in gradients]
    stand_in("chamfer_3D").forward(a, b, *filled)
    stand_in("chamfer_3D").backward(a, b, *filled_gradients, *upstream, *expected[2:])
    assert_close([filled, filled_gradients], [expected, gradients])

    wrapped = stand_in(CHAMFER_WRAPPER).chamfer_3DDist()(a, b)
    assert_close(list(wrapped), expected)
    assert_close(list(torch.autograd.grad(wrapped[:2], [a, b], upstream)), gradients)


@pytest.mark.parametrize("count", [1, 12, torch.tensor(25), 40])
@pytest.mark.parametrize("module", ["pointnet2_ops.pointnet2_utils", SYMMCOMPLETION_WRAPPER, MM3D])
def test_sampling_follows_each_hosts_rule(random, module, count):
    points = random(4, 30, 3)
    points[0, 20:] = 0
    points[1, :5] *= 0.03
    points[2] = 0
    picks = stand_in(module).furthest_point_sample(points, count)

    assert picks.dtype == torch.int32
    skip_origin = module.startswith("pointnet2_ops")
    assert picks.tolist() == [reference_sampling(cloud, count, skip_origin) for cloud in points.tolist()]


def test_gathering_and_interpolating_with_their_gradients(random):
    utils, buffers = stand_in("pointnet2_ops.pointnet2_utils"), stand_in("pointnet2_cuda")
    features, weight = random(2, 5, 9).requires_grad_(), random(2, 7, 3).requires_grad_()
    idx = ((random(2, 7, 3) + 0.5) * 9).int()
    grouped = torch.stack([features[cloud][:, idx[cloud].long()] for cloud in range(2)])

    for operator, wrapper, sizes, arguments, expected in [
        (utils.gather_operation, "gather_points", (9, 7), [idx[..., 0]], grouped[..., 0]),
        (stand_in(MM3D).gather_points, "gather_points", (9, 7), [idx[..., 0]], grouped[..., 0]),
        (utils.grouping_operation, "group_points", (9, 7, 3), [idx], grouped),
        (
            utils.three_interpolate,
            "three_interpolate",
            (9, 7),
            [idx, weight],
            (grouped * weight[:, None]).sum(3),
        ),
    ]:
        upstream, result = random(*expected.shape), operator(features, *arguments)
        (gradient,) = torch.autograd.grad(expected, features, upstream, retain_graph=True)
        assert_close(result, expected)
        result -= 1  # SymmCompletion changes a result in place
        assert_close(
            torch.autograd.grad(result, [features, weight], upstream, allow_unused=True), (gradient, None)
        )

        out, out_gradient = torch.empty_like(expected), torch.zeros_like(gradient)
        getattr(buffers, f"{wrapper}_wrapper")(2, 5, *sizes, features, *arguments, out)
        getattr(buffers, f"{wrapper}_grad_wrapper")(2, 5, *sizes, upstream, *arguments, out_gradient)
        assert_close([out, out_gradient], [expected, gradient])


def test_three_nn(random):
    unknown, known = random(2, 7, 3).requires_grad_(), random(2, 20, 3)
    squared, indices = squared_distances(unknown, known).detach().topk(3, largest=False)
    found = stand_in(SYMMCOMPLETION_WRAPPER).three_nn(unknown, known)
    assert_close(found, (squared.sqrt(), indices.int()))
    assert not found[0].requires_grad

    filled = [torch.empty_like(x) for x in found]
    stand_in("pointnet2_cuda").three_nn_wrapper(2, 7, 20, unknown, known, *filled)
    assert_close(filled, [squared, indices.int()])


def test_ball_query_takes_the_first_hits_and_pads_with_the_first(random):
    points, centres = random(2, 40, 3), 1.5 * random(2, 25, 3)
    found = stand_in("pointnet2_ops.pointnet2_utils").ball_query(0.35, 4, points, centres)
    hits = [
        row.nonzero()[:, 0].tolist() for row in (squared_distances(centres, points) < 0.35**2).flatten(0, 1)
    ]

    assert {0, 2, 5} <= {len(row) for row in hits}
    assert found.dtype == torch.int32
    assert found.flatten(0, 1).tolist() == [(row + (row[:1] or [0]) * 4)[:4] for row in hits]
    filled = torch.zeros_like(found)
    stand_in("pointnet2_cuda").ball_query_wrapper(2, 40, 25, 0.35, 4, centres, points, filled)
    assert_close(filled, found)


@pytest.mark.parametrize("dimensions", [3, 6])
def test_knn_in_both_layouts(random, dimensions):
    reference, query, knn = random(2, 20, dimensions), random(2, 7, dimensions), stand_in("knn_cuda").KNN
    squared, indices = squared_distances(query, reference).topk(4, largest=False)
    assert_close(knn(4, transpose_mode=True)(reference, query), (squared.sqrt(), indices))
    assert_close(knn(4)(reference.mT, query.mT), (squared.sqrt().mT, indices.mT))


def reference_penalties(cloud, size, alpha):
    """{row: (length, neighbour)} and each patch's mean edge. The outer end has the greater eccentricity."""
    found, means = {}, []
    for start in range(0, len(cloud), size):
        patch = cloud[None, start : start + size].double()
        tree = minimum_spanning_tree(squared_distances(patch, patch)[0].sqrt().numpy()).tocoo()
        eccentricity = shortest_path(tree.tocsr(), directed=False, unweighted=True).max(1)
        means.append(tree.data.mean())
        for *ends, length in zip(tree.row, tree.col, tree.data, strict=True):
            inner, outer = sorted(ends, key=lambda row: (eccentricity[row], row))
            if length > alpha * means[-1]:
                found[start + outer] = length, start + inner
    return found, means


@pytest.mark.parametrize(("size", "alpha"), [(2, 0.5), (16, 0), (16, 0.5), (64, 1.2)])
def test_the_expansion_penalty_is_that_of_each_patchs_spanning_tree(random, size, alpha):
    points, upstream = random(2, 128, 3), random(2, 128)
    points[0, :16] = points[0, :16] * points.new_tensor([1, 0, 0])  # A chain takes the most rounds to strip.
    lengths, gradient = torch.zeros_like(upstream), torch.zeros_like(points)
    neighbours, means = torch.full_like(lengths, -1, dtype=torch.int32), points.new_zeros(2)
    for number, cloud in enumerate(points):
        found, patch_means = reference_penalties(cloud.cpu(), size, alpha)
        means[number] = sum(patch_means) / len(patch_means)
        for row, (length, other) in found.items():
            lengths[number, row], neighbours[number, row] = float(length), int(other)
            gradient[number, row] = 2 * upstream[number, row] * (cloud[row] - cloud[other])
    assert 20 < (neighbours >= 0).sum() < neighbours.numel()

    results = stand_in(EXPANSION_WRAPPER).expansionPenaltyModule()(points.requires_grad_(), size, alpha)
    assert_close(results, (lengths, neighbours, means))
    assert_close(torch.autograd.grad(results[0], points, upstream)[0], gradient)

    filled = [torch.zeros_like(tensor) for tensor in (neighbours, lengths, means, gradient)]
    stand_in("expansion_penalty").forward(points, size, *filled[:2], alpha, None, None, filled[2])
    stand_in("expansion_penalty").backward(points, filled[3], upstream, neighbours)
    assert_close(filled, [neighbours, lengths, means * 128 / size, gradient])


def test_patches_must_divide_the_cloud(random):
    with pytest.raises(ValueError, match="divide the 10 points, got 4"):
        stand_in(EXPANSION_WRAPPER).expansionPenaltyModule()(random(1, 10, 3), 4, 1.5)


def test_mm3d_pn2_is_left_alone_once_it_is_built(tmp_path):
    library = tmp_path / f"extensions/mm3d_pn2/ops/knn/knn_ext{EXTENSION_SUFFIXES[0]}"
    library.parent.mkdir(parents=True)
    library.touch()
    assert stand_in(MM3D).IS_THE_HOSTS is True


def test_the_module_that_torchvision_removed_is_back(monkeypatch):
    for package in map(ModuleType, ("torchvision", "torchvision.models")):
        package.__path__ = []
        monkeypatch.setitem(sys.modules, package.__name__, package)
    assert stand_in("torchvision.models.utils").load_state_dict_from_url is torch.hub.load_state_dict_from_url
