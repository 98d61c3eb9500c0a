from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """Third-party meshes, scans and golden values, which are kept beside the checkout and not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the third-party data in ../shared/data")
    return folder
