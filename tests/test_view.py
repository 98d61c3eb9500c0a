import shutil
from io import BytesIO

import numpy as np
import pytest
from matplotlib.image import imread

from sumi_refiner import view

BLOCK = np.random.default_rng(0).random((1500, 3))
# The generated block stands on the measured one, at survey coordinates.
MEASURED = BLOCK + np.array([665_187, 5_648_349, 241])
GENERATED = MEASURED[:1000] + np.array([0, 1.2, 0])
AWKWARD_NAME = '</title></script><img src=x onerror="window.ran=1"><b>$x^$ &amp; 点.ply'


def blue_and_orange(image):
    """The pixel rows in which each colour is found."""
    red, _, blue = np.moveaxis(image[..., :3], -1, 0)
    return np.nonzero(blue > red + 0.2)[0], np.nonzero(red > blue + 0.2)[0]


@pytest.mark.parametrize(("up", "axes"), [("y", [0, 1, 2]), ("z", [2, 0, 1])])
def test_the_figure_shows_the_scan_above_its_completion_the_right_way_up(up, axes):
    panels = view.figure(MEASURED[:, axes], GENERATED[:, axes], up=up).axes
    before, after = (blue_and_orange(np.asarray(panels[i].images[0].get_array())) for i in (0, 4))
    assert len(before[0]) > 5000 and len(before[1]) == 0
    assert len(after[1]) > 5000 and after[1].mean() < after[0].mean() - 100


@pytest.mark.filterwarnings("error")
def test_a_png_takes_any_name_as_its_title(tmp_path):
    view.show(MEASURED, GENERATED, tmp_path / "a.PNG", title=AWKWARD_NAME + "\udcff")
    assert min(map(len, blue_and_orange(imread(tmp_path / "a.PNG")))) > 5000


def test_without_a_path_a_notebook_gets_a_figure_of_bounded_size():
    picture = view.show(np.tile(MEASURED, (40, 1)), GENERATED)
    assert hasattr(picture, "_repr_mimebundle_")
    drawn = {trace.name: len(trace.x) for trace in picture.data if trace.showlegend is False}
    assert drawn == {"measured (60,000 points)": 50_000, "generated (1,000 points)": 1000}


def test_the_page_works_offline_in_a_browser(tmp_path):
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("needs chromium on the PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    path = tmp_path / "a.html"
    view.show(MEASURED, GENERATED, path, title=AWKWARD_NAME)

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--enable-unsafe-swiftshader"])
        page = browser.new_context(offline=True, viewport={"width": 800, "height": 600}).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        page.wait_for_selector(".legend")

        def scene():
            page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
            return imread(BytesIO(page.screenshot()))[120:]  # below the legend

        first = scene()
        blue, orange = blue_and_orange(first)
        assert min(len(blue), len(orange)) > 1000 and orange.mean() < blue.mean()
        assert page.title() == page.text_content(".gtitle") == AWKWARD_NAME
        assert page.evaluate("window.ran") is None

        page.mouse.move(400, 300)
        page.mouse.down()
        page.mouse.move(500, 330, steps=3)
        page.mouse.up()
        assert (scene() != first).any(axis=2).sum() > 2000

        page.locator(".legendtoggle").nth(1).click()
        page.wait_for_function("document.querySelector('.plotly-graph-div').data[2].visible == 'legendonly'")
        blue, orange = blue_and_orange(scene())
        assert len(blue) > 1000 and len(orange) == 0
        browser.close()
    assert errors == [] and requests == [path.as_uri()]


def test_a_grid_draws_a_row_under_one_camera_and_its_names_as_text(tmp_path):
    methods = {AWKWARD_NAME: [MEASURED], "higher": [GENERATED]}
    picture = view.grid(methods, tmp_path / "grid.png", scans=[MEASURED], names=[AWKWARD_NAME], elevation=0)
    scan, same, higher = ((axis.images[0].get_array() < 1).any(axis=2) for axis in picture.axes)
    assert (scan == same).all() and np.nonzero(higher)[0].max() < np.nonzero(same)[0].min()
    assert picture.axes[1].get_title() == AWKWARD_NAME and all(
        map(len, blue_and_orange(imread(tmp_path / "grid.png")))
    )
    with pytest.raises(ValueError, match="2 in Input, 1 in"):
        view.grid(methods, scans=[MEASURED] * 2)
