from tests.training.conftest import boxes, no_pictures

__all__ = ["boxes", "no_pictures"]
