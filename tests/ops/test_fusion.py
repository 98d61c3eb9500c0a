import importlib.util
import math
import multiprocessing
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch.testing import assert_close

from sumi_refiner import ops
from sumi_refiner.ops import fusion, team
from sumi_refiner.ops.fusion import fused
from sumi_refiner.ops.searches import Search, knn_together
from tests.networks import random_cloud
from tests.ops.formulas import (
    FORMULAS,
    arguments,
    arithmetic,
    assert_mostly_close,
    check,
    model_calls,
    reductions,
    tables,
)


@pytest.fixture
def launched(monkeypatch):
    """The plans that were run."""
    plans, run = [], fusion._Plan.run
    monkeypatch.setattr(fusion._Plan, "run", lambda plan, tensors: plans.append(plan) or run(plan, tensors))
    return plans


@pytest.fixture(params=["torch's", "our own"])
def two_threads(request, monkeypatch):
    if request.param == "our own":
        monkeypatch.setattr(team, "_openmp", lambda: None)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("function", FORMULAS)
@pytest.mark.parametrize("count", [7, 8, 13, 131])
def test_a_kernel_equals_its_function(function, count, launched):
    check(function, count)
    assert len(launched) == (count >= fusion.FEWEST_POINTS)


@pytest.mark.filterwarnings("error:some geometry runs as plain torch")
def test_every_kernel_of_the_bundled_models_equals_its_function(monkeypatch):
    calls = model_calls(monkeypatch)
    assert len(calls) > 60
    monkeypatch.setattr(fusion, "are_ordinary", lambda tensors: False)
    for formula, given, found in calls:
        with torch.no_grad():
            assert_mostly_close(found, formula(*given), formula)


def test_any_strides_will_do():
    rows, columns, scale = arguments(arithmetic, 40)
    given = rows.mT.contiguous().mT[:, ::2], columns[:1, :, ::2].expand(2, -1, -1), scale
    assert_close(arithmetic(*given), arithmetic.__wrapped__(*given))


def test_exp_and_log_hold_over_their_whole_range():
    both = fused("n -> n, n")(lambda x: (x.exp(), x.log()))
    edges = torch.tensor([0, 1, -200, 200, math.inf, -math.inf, math.nan])
    x = torch.cat([torch.linspace(-86, 88, 999), torch.logspace(-37, 38, 999), edges])
    assert_close(both(x), (x.exp(), x.log()), atol=0, rtol=5e-7, equal_nan=True)


def test_sines_and_cosines_hold_over_many_turns():
    x = torch.linspace(-300, 300, 9999)
    assert_close(fused("n -> n, n")(lambda x: (x.sin(), x.cos()))(x), (x.sin(), x.cos()), atol=3e-7, rtol=0)


def test_gradients_equal_the_functions_own_to_the_second_order(launched):
    rows, columns, scale = arguments(arithmetic, 21)
    inputs, found = (rows.requires_grad_(), columns.requires_grad_()), []
    for function in (arithmetic, arithmetic.__wrapped__):
        first, second, _ = function(rows, columns, scale)
        loss = first.sin().sum() + second.sin().sum()
        once = torch.autograd.grad(loss, inputs, retain_graph=True)
        if function is arithmetic:
            assert len(launched) == 2
        penalty = sum(each.square().sum() for each in torch.autograd.grad(loss, inputs, create_graph=True))
        found.append([*once, *torch.autograd.grad(penalty, inputs)])
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_the_function_itself_runs_where_a_kernel_cannot(launched):
    rows, columns, scale = arguments(arithmetic, 21)
    assert arithmetic(rows.double(), columns.double(), scale)[1].dtype == torch.float64
    assert arithmetic(rows, columns, scale.requires_grad_())[0].requires_grad
    assert torch.func.grad(lambda x: arithmetic(x, columns, scale)[0].sum())(rows).any()
    shifts, queries, table, lengths = arguments(tables, 21)
    assert tables(shifts, queries, table.requires_grad_(), lengths)[0].requires_grad
    assert fused("n -> n")(lambda x: x + 1)(rows).shape == rows.shape
    assert not launched


def test_an_operation_with_no_rule_runs_as_it_is_and_says_so():
    with pytest.warns(UserWarning, match="lgamma"):
        assert fused("n -> n")(lambda x: x.lgamma())(torch.ones(9)).tolist() == [0] * 9


def test_no_index_leads_outside_its_table():
    pick = fused("bm, bn -> bn")(lambda table, rows: table.gather(1, rows))
    rows = torch.tensor([[-(2**40), -1, 0, 1, 2, 3, 4, 2**40]])
    assert pick(torch.tensor([[5.0, 6, 7]]), rows).tolist() == [[5, 5, 5, 6, 7, 7, 7, 7]]


@pytest.mark.parametrize(
    ("signature", "function", "message"),
    [
        ("bn, bm -> bn", lambda x, y: x + y, "only be gathered"),
        ("bn, bm -> b.", lambda x, y: x + 1, r"\(., n\) does not fit its pattern"),
    ],
)
def test_a_wrong_signature_is_refused(signature, function, message):
    with pytest.raises(ValueError, match=message):
        fused(signature)(function)(torch.zeros(2, 9), torch.zeros(2, 10))


def test_threads_share_a_kernel(two_threads):
    check(tables, 3001)
    check(reductions, 3001)


def test_searches_together_equal_each_alone(two_threads):
    one, other, lengths = (
        random_cloud(3000),
        random_cloud(200, 1, channels=5)[..., :3],
        torch.tensor([3000, 4]),
    )
    searches = Search(one, one, 9, lengths), Search(one, other, 1), Search(other, one, 3)
    for (*given, lengths, _), found in zip(searches, knn_together(*searches), strict=True):
        assert torch.equal(found, ops.knn_indices(*given, point_lengths=lengths))


def test_a_jobs_error_reaches_the_caller(two_threads):
    assert team.run_jobs([lambda: 1, lambda: 2, lambda: 3], 2) == [1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        team.run_jobs([lambda: 1, lambda: 1 / 0], 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_use_threads(two_threads):
    given = arguments(tables, 3001)
    tables(*given)
    child = multiprocessing.get_context("fork").Process(target=tables, args=given, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")
@pytest.mark.parametrize("interpret", [True, False], ids=["interpreted", "compiled"])
def test_triton_kernels_without_a_card(interpret):
    if interpret and Version(version("triton")) < Version("3.2") and Version(version("numpy")).major > 1:
        pytest.skip("this Triton's interpreter needs numpy 1")
    file, chosen = Path(__file__).with_name("fused_triton.py"), "interpreted" if interpret else "compiles"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", file, "-k", chosen],
        env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
