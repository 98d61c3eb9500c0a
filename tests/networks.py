"""Tiny networks and clouds for the tests of the refiner and the whole model."""

import torch

from sumi_refiner import SUMICompletion, SUMIRefiner

UPSAMPLING = ["local", "paper"]
VARIANTS = [*UPSAMPLING, "universal"]
# Older versions export through the compiler by default.
EXPORT_OPTIONS = {} if torch.__version__ >= "2.13" else {"strict": False}


def disturbed(module):
    """Stand in for training: a new network's last layers are zero, which would hide most faults."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return module


def small_refiner(variant="local", **options):
    torch.manual_seed(0)
    defaults = {"keypoint_dim": 6, "symmetry_dim": 5, "width": 16, "num_inference_steps": 2}
    if options.get("num_train_timesteps") == 0:
        del defaults["num_inference_steps"]
    return SUMIRefiner(variant=variant, **(defaults | options))


def small_model(variant="local", **options):
    torch.manual_seed(0)
    sizes = {"width": 16, "refiner_width": 16, "depth": 1, "num_inference_steps": 2}
    return SUMICompletion(32, 64, 128, variant=variant, **(sizes | options))


def random_cloud(count, seed=0, batch=2, channels=3):
    return torch.rand(batch, count, channels, generator=torch.Generator().manual_seed(seed)) - 0.5


def host_tensors(batch=2):
    """Coarse points, F_k and F_s."""
    return random_cloud(24, 0, batch), random_cloud(7, 1, batch, 6), random_cloud(9, 2, batch, 5)


def refiner_inputs(batch=2):
    """Coarse points of an ellipsoid, F_k, F_s and a scan."""
    coarse, scan = (
        torch.nn.functional.normalize(random_cloud(count, count, batch), dim=2)
        * torch.tensor([0.5, 0.3, 0.15])
        for count in (48, 60)
    )
    return coarse, *host_tensors(batch)[1:], scan


def box_corner(count=900, size=(1.0, 0.6, 0.4), seed=0):
    """(1, count, 3) points on the three faces of a box that are seen from +x, +y and +z."""
    points = random_cloud(count, seed, batch=1)
    points[0, torch.arange(count), torch.arange(count) % 3] = 0.5
    return points * torch.tensor(size)


def turned(axis, angle):
    """The (3, 3) rotation about a coordinate axis."""
    generator = torch.linalg.cross(torch.eye(3)[axis].expand(3, 3), torch.eye(3))
    return torch.linalg.matrix_exp(angle * generator)


def blurred_box(count=2048, seed=0):
    """A prediction of a box that is blurred on its hidden side, a scan of three faces, and the truth."""
    size, generator = torch.tensor([1.0, 0.6, 0.4]), torch.Generator().manual_seed(seed)

    def faces(count):
        points = torch.rand(count, 3, generator=generator) - 0.5
        axis = torch.multinomial(1 / size, count, replacement=True, generator=generator)
        side = torch.randint(2, (count,), generator=generator)
        points[torch.arange(count), axis] = side - 0.5
        return points * size, side == 1

    (right, seen), (measured, visible) = faces(count), faces(2000)
    blur = torch.randn(count, 3, generator=generator) * torch.where(seen, 0.01, 0.04)[:, None]
    return right + blur, measured[visible], faces(max(count, 8192))[0]
