"""A damaged file gives a sound cloud or a `ValueError` in our own words, and never a library's warning."""

import random
import re

import numpy as np
import pytest

from sumi_refiner import io
from tests.io.samples import FILES, saved

ROUNDS = 200
WORDS = [
    b"",
    b"0",
    b"-1",
    b"3",
    b"9" * 18,
    b"9" * 400,
    b"1e999",
    b"nan",
    b"\xc2\xb2",
    b"list",
    b"float",
    b'"',
    b"x",
]


def mutated(data, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        match rng.randrange(5):
            case 0:
                data = data[:start]
            case 1:
                data = data[:start] + rng.randbytes(rng.randint(0, 4)) + data[start + rng.randint(0, 4) :]
            case 2:
                data = data[:start] + rng.randbytes(1) + data[start + 1 :]
            case 3:
                words = re.split(rb"([\s;]+)", data)
                words[rng.randrange(0, len(words), 2)] = rng.choice([rng.choice(WORDS), rng.choice(words)])
                data = b"".join(words)
            case 4:
                lines = data.split(b"\n")
                lines[rng.randrange(len(lines))] = rng.choice([b"", rng.choice(lines)])
                data = b"\n".join(lines)
    return data


@pytest.mark.filterwarnings("error", "ignore:.*left out what is no point")
@pytest.mark.parametrize("name", FILES)
def test_mutated_files(tmp_path, name):
    rng, refused = random.Random(name), 0
    for _ in range(ROUNDS):
        try:
            cloud = io.read_cloud(saved(tmp_path, name, mutated(FILES[name], rng)))
        except ValueError as error:
            assert re.match(r"cannot read .*?: (its? |line \d)", str(error))
            refused += 1
            continue
        assert cloud.points.dtype == np.float64 and cloud.points.shape[1:] == (3,)
        assert len(cloud.finite().points) > 0
        assert cloud.colours is None or cloud.colours.shape == cloud.points.shape
        assert cloud.triangles is None or 0 <= cloud.triangles.min() <= cloud.triangles.max() < len(
            cloud.points
        )
    assert 0 < refused < ROUNDS
