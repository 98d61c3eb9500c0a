"""A fused function gives its plain result, or says why it cannot."""

import math
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from sumi_refiner import ops
from sumi_refiner.ops.fusion import average, fused, greatest, row_count, row_numbers, row_of_greatest, total

pytestmark = pytest.mark.filterwarnings("error:some geometry runs as plain torch")
POINTS = torch.randn(2, 11, 3, generator=torch.Generator().manual_seed(0))


def assert_as_plain(signature, function, *given):
    assert_close(fused(signature)(function)(*given), function(*given), equal_nan=True)


@pytest.mark.parametrize(
    ("cause", "function"),
    [
        ("`sum`", lambda x: x - x.sum(1, keepdim=True)),
        ("`sum`", lambda x: x - x.sum()),
        ("`mean`", lambda x: x - x.mT.mean(-1)[:, None]),
        ("`amax`", lambda x: x / x.flatten(1).amax(1)[:, None, None]),
        ("`argmax`", lambda x: x + x.argmax(1, keepdim=True)),
        ("`softmax`", lambda x: x.softmax(1)),
        ("`cumsum`", lambda x: x.cumsum(1)),
        ("`sort`", lambda x: x.mT.sort().values.mT),
        ("`linalg_vector_norm`", lambda x: torch.nn.functional.normalize(x)),
        ("`bmm`", lambda x: x @ (x.mT @ x)),
        ("`slice`", lambda x: x - x[:, :1]),
        ("`select`", lambda x: x - x[:, -1, None]),
        ("`roll`", lambda x: x.roll(1, 1)),
        ("`flip`", lambda x: x.flip(1)),
        ("`cat`", lambda x: torch.cat([x, x], 1)),
        ("`repeat`", lambda x: x.repeat(1, 2, 1)),
        ("`gather`", lambda x: x.gather(1, (x > 0).long())),
        ("`gather`", lambda x: ops.gather_rows(x, (x[..., 0] > 0).long())),
        ("a search", lambda x: x + ops.knn_indices(x + 1, x, 1)),
        ("a view of .*", lambda x: x.view(len(x), 3, -1).mT),
        ("pairing .*", lambda x: average(x[:, None] - x[:, :, None], 1)[:, 0]),
        ("a constant that differs", lambda x: x + torch.arange(x.shape[1])[:, None]),
    ],
)
def test_plain_work_along_the_points_is_refused_by_name(cause, function):
    assert function(POINTS).shape[::2] == (2, 3)
    with pytest.raises(ValueError, match=f"^{cause} along axis n .* `total`"):
        fused("bn. -> bn.")(function)(POINTS)


@pytest.mark.parametrize(
    ("signature", "function", "message"),
    [
        ("bn. -> bn.", lambda x: x - x.mean(0), "`mean` along axis b"),
        ("bn. -> n.", lambda x: x[0], "`select` along axis b"),
        ("bs. -> bs.", lambda x: x.softmax(1), "`softmax` along axis s"),
        ("bm. -> b.", lambda x: x[:, 0], "`select` along axis m"),
        ("bn. -> bn.", lambda x: x / x.shape[1], "size of axis n: use `row_count`"),
        ("bn. -> bn.", lambda x: x * (1 / (x.shape[1] - 1)), "size of axis n: use `row_count`"),
        ("bn. -> bn.", lambda x: x - total(x, 2), r"`total` needs axis n, .* dim 2 of \(., n, 3\)"),
        ("bn. -> b..", lambda x: total(total(x, 1), 1), "`total` needs axis n"),
        ("bs. -> bs.", lambda x: x + row_numbers(x, 1)[:, None], "`row_numbers` needs axis n"),
        ("bn. -> bn.", lambda x: x / row_count(x, 2), "`row_count` needs axis"),
        ("bn. -> bn.", lambda x: total(x, 1), "does not fit its pattern"),
    ],
)
def test_other_misuses_of_an_axis_are_refused(signature, function, message):
    with pytest.raises(ValueError, match=message):
        fused(signature)(function)(POINTS)


def test_what_keeps_points_apart_is_allowed():
    def function(x, shifts, table):
        moved = (x[:, None] + shifts[:, :, None]).flatten(1, 2).tanh().view(*shifts.shape[:2], -1, 3)
        picked = ops.gather_rows(table, row_numbers(x, 1).expand(len(x), -1) % row_count(2 * table, 1))
        same = torch.ones(x.shape) * x[:, :][..., :1].repeat(1, 1, 3).mT.roll(1, 1).mT
        return moved / row_count(shifts, 1), picked / row_count(picked, 1) + same.squeeze(1)

    assert_as_plain("bn., bs., bm. -> bsn., bn.", function, POINTS, POINTS[:, :4], POINTS[:, :5])


def test_one_row_is_not_stretched_over_the_points():
    def function(x, one):
        return x + one + total(one, 1)

    assert_as_plain("bn, bn -> bn", function, POINTS[..., 0], torch.tensor([[1.0], [2.0]]))


def test_extremes_follow_torch_at_nan_zeros_and_integers():
    def function(x):
        whole = x.nan_to_num(0).int() - 9
        found = greatest(x, 1), row_of_greatest(x, 1), greatest(whole, 1), row_of_greatest(whole, 1)
        return *found, greatest(x > 9, 1), x.argmax(2), x[..., 0].clamp(min=x[..., 1])

    x = -3 * POINTS.abs()
    x[0, 4, 0], x[0, 6, 0], x[0, 2, 1], x[1, 3, 2], x[1, 5, 2] = -math.nan, math.nan, math.nan, -0.0, 0.0
    assert_as_plain("bn. -> b.., b.., b.., b.., b.., bn, bn", function, x)


def test_masks_and_integers_follow_torch():
    def function(x):
        whole = (3 * x).long()
        masks = (x > 0) + (x > 1), whole.logical_and(whole + 1), whole.any(2, keepdim=True).expand_as(x)
        numbers = whole.abs(), whole.div(2, rounding_mode="floor"), x[..., :1].gather(2, whole * 0)
        return torch.cat(masks, 2), torch.cat([*numbers, x.gather(2, whole[..., :1] % 3), x / 0], 2)

    assert_as_plain("bn. -> bn., bn.", function, POINTS)


def test_series_keep_to_their_functions_range():
    x = torch.tensor([-1, 1, 1e7, 1e10, -1e15, 1e20, 1e30, 3e38])
    sines, inverses = fused("n -> n, n")(lambda x: (x.sin(), x.erfinv()))(x)
    assert (sines.abs() < 1.001).all() and inverses[:2].tolist() == [-math.inf, math.inf]


def added_in_place(x):
    y = 2 * x
    y += 1
    return y


@pytest.mark.parametrize(
    "function",
    [
        added_in_place,
        lambda x: (2 * x).clamp_(0, 1),
        lambda x: x.view(torch.int32),
        lambda x: x.half().float(),
        lambda x: x % 0.5,
        lambda x: 2**x,
        lambda x: x * torch.ones(3, requires_grad=True),
    ],
)
def test_what_has_no_rule_runs_as_it_is(function):
    with pytest.warns(UserWarning, match="plain torch"):
        assert_as_plain("bn. -> bn.", function, POINTS)


def test_a_total_of_a_table_is_not_gathered_inside_its_sum():
    def function(table, rows):
        return total(table, 2)[..., 0].gather(1, rows)

    with pytest.warns(UserWarning, match="own row"):
        assert_as_plain("bmn, bn -> bn", function, POINTS.mT, (POINTS[..., 0] > 0).long())


def test_the_types_of_constants_and_the_default_type_count():
    scaled = fused("n -> n")(lambda x, by: x * by)
    assert [scaled(torch.arange(9), by=by).dtype for by in (2, 2.0)] == [torch.int64, torch.float32]
    torch.set_default_dtype(torch.float64)
    try:
        assert scaled(torch.arange(9), by=2.0).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_gradients_and_zeros_with_no_memory_pass_through():
    doubled, x = fused("bn. -> bn.")(lambda x: 2 * x), POINTS.clone().requires_grad_()
    (doubled(x).sgn() + x).sum().backward()
    assert_close(x.grad, torch.ones_like(x))
    with forward_ad.dual_level():
        assert_close(
            forward_ad.unpack_dual(doubled(forward_ad.make_dual(POINTS, POINTS))).tangent, 2 * POINTS
        )


def test_a_thread_can_compile_after_the_main_one_has_ended():
    script = """
import threading, torch
from sumi_refiner.ops.fusion import cpu, fused
def work():
    threading.main_thread().join()
    print(fused("n -> n")(lambda x: x + 1)(torch.ones(9)).sum().item())
threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "18.0", done.stderr
