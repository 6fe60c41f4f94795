"""Pages of hostile names and of large graphs, and what a browser makes of them."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings, strategies as some

import stepper as st
from stepper.page.document import page_of
from stepper.page.heat_map import map_of_nonfinite
from tests.page.reading import LOG, feeds, having, parsed, part, save, text

NAMES = [
    '/<img src=x onerror="document.title=1">/</title></svg><script>alert(1)</script>',
    "/</style><a href='x'>{{ 7 * 7 }}&amp;\u202e/\"><iframe>",
]
TAGS = {"html", "head", "meta", "title", "style", "body", "header", "main", "footer", "section"}
TAGS |= {"h1", "h2", "p", "b", "i", "code", "small", "span", "div", "dl", "dt", "dd", "ol", "li"}
TAGS |= {"details", "summary", "svg", "g", "path", "polygon", "rect", "text"}


def assert_inert(page):
    assert {each.tag for each in page.iter()} <= TAGS
    attributes = {name for each in page.iter() for name in each.attrib}
    assert not [name for name in attributes if name.startswith("on") or name in ("src", "href")]
    assert text(page.find(".//h1")).count("</style><a href='x'>{{ 7 * 7 }}&amp;\\u202e") == 1
    assert '<img src=x onerror="document' in text(part(page, "modules"))


@pytest.fixture
def hostile(run):
    return run("check", save(LOG, "<b>.onnx", NAMES), "--feeds", feeds(x=[1, 2, -1, 4]))


def test_names_stay_text_and_nothing_may_be_loaded(hostile):
    assert_inert(hostile.page)
    policy = hostile.page.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    assert policy.startswith("default-src 'none';") and "script" not in policy
    assert "url(" not in text(hostile.page.find(".//style"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_shows_names_as_text_and_draws_in_light_and_dark(hostile, tmp_path):
    image = pytest.importorskip("PIL.Image")
    from docs.write_picture import chromium

    shot = tmp_path / "shot.png"
    # Each scheme's paper, and its colour for a NaN.
    schemes = {1: [(255, 255, 255), (242, 96, 111)], 0: [(18, 21, 27), (217, 57, 77)]}
    for scheme, colours in schemes.items():
        flags = f"--blink-settings=preferredColorScheme={scheme}", "--enable-logging=stderr"
        done = chromium(
            hostile.path, *flags, "--window-size=900,900", "--dump-dom", f"--screenshot={shot}"
        )
        assert_inert(parsed(done.stdout))
        # That is where it tells of a refused load, and of a malformed drawing.
        assert "CONSOLE" not in done.stderr
        counts = {colour: count for count, colour in image.open(shot).getcolors(1 << 20)}
        assert all(counts.get(colour, 0) > 1000 for colour in colours)


def test_ten_thousand_nodes_in_as_many_modules_stay_under_two_megabytes(sess):
    value = st.log(st.constant(np.full((320, 960), -1, np.float32)), name="origin")
    value = st.reduce_sum(value)
    for _ in range(10_000):
        value = st.negative(value)
    run = sess.start(value)
    for number, node in enumerate(reversed(run.closure.order)):
        node.module = f"block_{number // 100}.{'long_name_' * 8}{number}"
    html = page_of(st.check(sess, value), run, "large")
    assert len(html.encode()) < 2_000_000
    page = parsed(html)
    assert len(having(part(page, "elements"), "nan")) > 3000
    (mark,) = having(part(page, "modules"), "mark")
    assert mark.text == "the node is here" and "more modules" in text(part(page, "modules"))
    assert "10,002 nodes" in text(part(page, "graph"))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(some.lists(some.sampled_from([1, 2, 5, 33, 97]), max_size=3), some.integers(0, 999))
def test_a_cell_is_marked_exactly_if_it_has_a_bad_element(shape, seed):
    array = np.zeros(shape, np.float16)
    places = np.random.default_rng(seed).integers(array.size, size=3)
    array.flat[places] = np.nan
    found = map_of_nonfinite("t", array, np.argwhere(np.isnan(array))[0].tolist())
    across = next((size for size in reversed(shape) if size > 1), 1)
    steps = found.grid.row_step, found.grid.column_step
    expected = {(place // across // steps[0], place % across // steps[1]) for place in places}
    assert {(cell.row, cell.column) for cell in found.cells} == expected
    assert found.grid.cell_of(found.index) == (
        min(places) // across // steps[0],
        min(places) % across // steps[1],
    )


def test_there_is_no_heat_map_if_the_reported_element_is_finite_in_the_replay():
    assert map_of_nonfinite("t", np.array([1, np.nan]), [0]) is None
