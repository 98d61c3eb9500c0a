"""Fused functions that between them use every kind of node, and a check against their plain selves."""

import torch

from sumi_refiner import ops
from sumi_refiner.ops import fusion
from sumi_refiner.ops.fusion import (
    average,
    fused,
    greatest,
    row_count,
    row_numbers,
    row_of_greatest,
    total,
    within,
)


@fused("bn., b.n, b -> bn., b.n, bn")
def arithmetic(rows, columns, scale):
    soft = rows.softmax(dim=2) * scale[:, None, None] + rows.tanh().clamp(max=0.5)
    bent = (columns.square() + 0.1).log() * columns.exp().rsqrt() + (
        columns.abs() + 1
    ).sqrt() / columns.sigmoid()
    return (
        torch.cat([soft, columns.mT], dim=2),
        bent.where(columns > 0, columns.amax(1, True)),
        rows.argmax(dim=2),
    )


@fused("bn, bn -> b.n, bn")
def integers(values, mask):
    mixed = [values // 7, values % row_count(values, 1), (values << 3) ^ (values >> 1), (values / 3).long()]
    return torch.stack(mixed, dim=1), ~mask | ((values & 1) == 1)


@fused("bn., b -> bn., b., b., b.")
def reductions(points, lengths):
    centred = points - average(points, 1)
    real = within(points, lengths)
    sums = total(centred.double().where(real[..., None], 0), 1)[:, 0].float()
    return centred, sums, greatest(centred, 1)[:, 0], row_of_greatest(centred[..., 0] - 5, 1) + total(real, 1)


@fused("bs., bn., bm., b -> bsn., bsn")
def tables(shifts, queries, table, lengths):
    moved = queries[:, None] + shifts[:, :, None]
    rows = ops.knn_indices(moved.flatten(1, 2), table[..., :3], 1, point_lengths=lengths).view(
        moved.shape[:3]
    )
    return ops.gather_rows(2 * table, rows), rows + row_numbers(shifts, 1, "s")[:, None]


def arguments(function, count):
    generator = torch.Generator().manual_seed(count)

    def normal(*shape):
        return torch.randn(2, *shape, generator=generator)

    table = normal(43, 9)
    table[0, 3], table[1, 30:34] = torch.nan, table[1, 5]
    return {
        arithmetic: (normal(count, 5), normal(3, count), normal()[:1]),
        integers: ((100 * normal(count)).long(), normal(count) > 0),
        reductions: (normal(count, 3), torch.tensor([5, count])),
        tables: (normal(3, 3), normal(count, 3), table, torch.tensor([43, 5])),
    }[function]


FORMULAS = arithmetic, integers, reductions, tables


def model_calls(monkeypatch):
    """A call of each kernel that the bundled models launch in either pass, and its result on the CPU."""
    from sumi_refiner import SUMICompletion, SUMIRefiner
    from sumi_refiner.weights import BUNDLED
    from tests.networks import blurred_box

    calls, run = {}, fusion._run

    def record(formula, tensors):
        given = [each.detach() for each in tensors]
        with torch.no_grad():
            calls[formula] = formula, given, [each.clone() for each in run(formula, given)]
        return run(formula, tensors)

    prediction, scan, truth = (cloud[None] for cloud in blurred_box(300))
    with monkeypatch.context() as patches:
        patches.setattr(fusion, "_run", record)
        refiner = SUMIRefiner.from_pretrained()
        refiner.loss(refiner(prediction, partial=scan, details=True), truth).backward()
        SUMICompletion.from_pretrained(BUNDLED)(scan)[-1].sum().backward()
    return calls.values()


def assert_mostly_close(results, expected, formula):
    """A near tie may be settled the other way."""
    for found, wanted in zip(results, expected, strict=True):
        assert found.shape == wanted.shape, formula
        assert found.double().isclose(wanted.double(), atol=1e-4, rtol=1e-3).double().mean() > 0.99, formula


def check(function, count, device="cpu"):
    given = [each.to(device) for each in arguments(function, count)]
    torch.testing.assert_close(function(*given), function.__wrapped__(*given), atol=1e-4, rtol=1e-5)
