import pytest
import torch

from tests.ops.formulas import FORMULAS, check

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("function", FORMULAS)
@pytest.mark.parametrize("count", [13, 1301])
def test_a_kernel_equals_its_function(function, count):
    check(function, count, "cuda")
