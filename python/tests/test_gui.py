"""`ti.GUI`: what it draws, where frames go without a display, and its window."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import run_on_x, run_python

import pullback
import pullback.taichi as ti
from pullback.taichi._display._frames import MOST_FRAMES

RED, GREEN, BLUE = 0xFF0000, 0x00FF00, 0x0000FF


@pytest.fixture(autouse=True)
def _no_display(monkeypatch, tmp_path):
    for name in ("DISPLAY", "PULLBACK_GUI_DIR", "PULLBACK_GUI_FRAMES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gui():
    return ti.GUI("test", (200, 100), show_gui=False)


def colour_at(gui, x, y):
    return ti.rgb_to_hex(gui.get_image()[x, y] + 1e-3)


SCENE = """\
import sys
import numpy as np
import taichi as ti

ti.init()
random = np.random.default_rng(0)
points = random.uniform(-0.1, 1.1, (700, 2))
x, y = np.meshgrid(np.linspace(-1, 1, 6), np.linspace(-1, 1, 4), indexing="ij")
gui = ti.GUI("scene", (240, 160), background_color=0x102030, show_gui=False)
pictures = {}
for name, draw in {
    "circle": lambda: gui.circle((0.3, 0.6), 0xFF8000, 25),
    "crowd": lambda: gui.circles(points, 3, 0x20FF80),
    "radii": lambda: gui.circles(points[:20], np.arange(20.0) + 2, random.integers(1 << 24, size=20)),
    "palette": lambda: gui.circles(points[:9], 9, palette=[0xFF0000, 0xFF], palette_indices=np.arange(9) % 2),
    "lines": lambda: gui.lines(points[:5], points[5:10], 4, 0xFFFF00),
    "triangles": lambda: gui.triangles(points[:2], points[2:4], points[4:6], np.array([0xFF00FF, 0x00FFFF])),
    "rect": lambda: gui.rect((0.2, 0.9), (0.7, 0.3), 3),
    "arrow": lambda: gui.arrow((0.1, 0.2), (0.6, 0.5), 3, tip_scale=0.4, angle=30),
    "arrow_field": lambda: gui.arrow_field(0.1 * np.dstack([-y, x]), 3),
    "point_field": lambda: gui.point_field(8 + 3 * x + y),
    "image": lambda: gui.set_image(random.integers(256, size=(240, 160, 3), dtype=np.uint8)),
}.items():
    draw()
    pictures[name] = gui.get_image()[..., :3].copy()
    gui.show(f"{sys.argv[1]}-{name}.png")
np.savez(sys.argv[1], **pictures)
"""


def test_pictures_look_like_taichis(tmp_path):
    (tmp_path / "scene.py").write_text(SCENE)
    for done in (
        run_python("scene.py", "theirs", folder=tmp_path, TI_SKIP_VERSION_CHECK="ON"),
        run_python("-m", "pullback.taichi", "scene.py", "ours", folder=tmp_path),
    ):
        assert done.returncode == 0, done.stderr
    with np.load("theirs.npz") as theirs, np.load("ours.npz") as ours:
        for name, expected in theirs.items():
            # Ours are rounded to bytes.
            assert (np.abs(ours[name] - expected).max(2) > 0.01).sum() <= 2, name
            np.testing.assert_allclose(ti.tools.imread(f"ours-{name}.png", 3) / 255, ours[name], atol=1e-6)
    assert np.array_equal(ti.tools.imread("ours-image.png", 3), ti.tools.imread("theirs-image.png", 3))


def test_shapes_cover_earlier_ones_and_show_clears(gui):
    gui.set_image(np.full((200, 100, 2), [0, 1.0]))
    gui.circle(ti.Vector([0.25, 0.8]), RED, 10)
    assert colour_at(gui, 50, 80) == RED
    gui.line(np.array([[0.0], [0.8]]), [1, 0.8], 2, BLUE)
    assert [colour_at(gui, 50, y) for y in (80, 85, 20)] == [BLUE, RED, GREEN]
    gui.show()
    assert gui.frame == 1 and not gui.get_image()[..., :3].any()
    assert not os.listdir()


def test_shapes_cover_what_their_distances_say(gui):
    random = np.random.default_rng(0)
    pixels = np.stack(np.meshgrid(np.arange(200), np.arange(100), indexing="ij"), -1)
    ends = [*random.uniform(-0.3, 1.3, (30, 2, 2)), [[0.5, 0.5]] * 2, [[0.3, -1], [0.3, 0.7]], [[-1e5, 0.2], [1e5, 1]]]
    for pair, radius in zip(np.float32(ends), 2 ** random.uniform(-1, 6, len(ends)), strict=True):
        a, b = pair * (200, 100) - 0.5
        along = np.clip((pixels - a) @ (b - a) / max((b - a) @ (b - a), 1e-9), 0, 1)
        gui.line(*pair, radius)
        distances = np.linalg.norm(pixels - a - along[..., None] * (b - a), axis=2)
        np.testing.assert_allclose(gui.get_image()[..., 0], np.clip(radius - distances, 0, 1), atol=0.01)
        gui.clear()
        gui.circle(pair[0], radius=radius)
        distances = np.linalg.norm(pixels - (a + 0.5), axis=2)
        np.testing.assert_allclose(gui.get_image()[..., 2], np.clip(radius - distances, 0, 1), atol=0.01)
        gui.clear()


def test_the_triangles_of_a_mesh_leave_no_gaps(gui):
    grid = np.stack(np.meshgrid(*[np.linspace(-0.2, 1.2, 29)] * 2), -1) + np.array([0.0025, 0.005])
    grid[::2] += np.random.default_rng(0).uniform(-0.02, 0.02, grid[::2].shape)
    for corner in (grid[1:, :-1], grid[:-1, 1:]):
        gui.triangles(*(part.reshape(-1, 2) for part in (grid[:-1, :-1], corner, grid[1:, 1:])))
    assert gui.get_image().min() == 1


def test_more_shapes_than_may_wait_keep_their_order(gui):
    gui.set_image(np.full((200, 100), 1.0))
    gui.circle((0.25, 0.5), GREEN, 9)
    gui.circles(np.full((1 << 20, 2), 0.5), 1, RED)
    gui.circle((0.5, 0.5), BLUE, 1)
    assert [colour_at(gui, x, 50) for x in (0, 50, 100)] == [0xFFFFFF, GREEN, BLUE]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_images_of_every_type_and_layout_are_shown_alike(gui, device, channels):
    values = np.random.default_rng(0).integers(256, size=(200, 100, channels))
    expected = np.dstack([values, *[values if channels == 1 else 0 * values] * 2])[..., :3]
    for dtype, scaled in {
        ti.u8: values.astype("u1"),
        ti.u16: values.astype("u2") * 257,
        ti.u32: values.astype("u4") * 0x01010101,
        ti.f32: np.float32(values + 0.5) / 255,
        ti.f64: (values + 0.5) / 255,
    }.items():
        field = ti.Vector.field(channels, dtype, (200, 100))
        field.from_numpy(scaled)
        for image in (field, scaled, np.asfortranarray(scaled), scaled.astype(scaled.dtype.newbyteorder())):
            gui.set_image(image)
            np.testing.assert_allclose(gui.get_image()[..., :3], expected / 255, atol=0.002)
            gui.circle((9, 9))
            np.testing.assert_array_equal(np.round(gui.get_image()[..., :3] * 255), expected)


def test_a_picture_of_any_size_is_saved_as_it_is():
    for size in [(1, 1), (35, 7), (16, 4), (3, 50)]:
        gui, image = (
            ti.GUI(res=size, show_gui=False),
            np.random.default_rng(0).integers(256, size=(*size, 3), dtype="u1"),
        )
        gui.set_image(image)
        gui.show("frame.png")
        np.testing.assert_array_equal(ti.tools.imread("frame.png"), image)


def test_the_inactive_cells_of_an_image_are_black(gui, device):
    image = ti.Vector.field(3, float)
    ti.root.pointer(ti.ij, (20, 10)).dense(ti.ij, 10).place(image)
    image[5, 6] = 1, 0.5, 0
    for _ in range(3):
        gui.set_image(np.ones((200, 100, 3)))
        gui.clear()
        gui.set_image(image)
        assert gui.get_image()[..., :3].sum() == 1.5


def test_arrays_are_read_at_the_call_and_wild_points_do_no_harm(gui):
    points, image = np.array([[0.5, 0.5], [np.nan, 0], [1e30, -np.inf], [-1e30, 1e30]]), np.zeros((200, 100))
    gui.set_image(image)
    gui.circles(points, np.array([5, 5, np.nan, 1e3]), RED)
    gui.lines(points[1:], points[:0:-1])
    gui.triangles(points[1:], points[1:], points[:0:-1])
    gui.circles(np.zeros((0, 2)))
    points[0], image[:] = 0.1, 1
    assert (colour_at(gui, 100, 50), colour_at(gui, 20, 10)) == (RED, 0)


def test_text_hangs_from_its_top_left_corner(gui):
    gui.text("Hello", (0.5, 0.5), 20, GREEN)
    x, y = np.nonzero(gui.get_image()[..., 1] > 0.3)
    assert 100 <= x.min() < 105 and 130 < x.max() < 160 and 30 < y.min() < y.max() < 50


def test_fields_are_drawn(gui, interpreter):
    heat, flow = ti.field(float, (4, 2)), ti.Vector.field(2, float, (10, 10))
    heat.from_numpy(np.repeat([[5.0], [6], [7], [8]], 2, 1))
    gui.contour(heat, normalize=True)
    (cold_red, _, cold_blue, _), (hot_red, _, hot_blue, _) = gui.get_image()[[0, -1], 50]
    assert cold_blue > 3 * cold_red and hot_red > 3 * hot_blue
    gui.clear()
    flow[5, 5] = [300, 0]
    gui.vector_field(flow, color=BLUE)
    x, y = np.nonzero(gui.get_image()[60:, 20:, 2] > 0.2)
    assert abs(x.min() + 60 - 110) <= 1 and abs(x.max() + 60 - 130) <= 1 and abs(y.mean() + 20 - 55) < 2


REFUSALS = {
    "res is (0, 4) but must be an integer from 1 to 8192": lambda gui: ti.GUI(res=(0, 4)),
    "img is (3, 3) but the GUI is (200, 100)": lambda gui: gui.set_image(np.zeros((3, 3))),
    "img has type int32": lambda gui: gui.set_image(np.zeros((200, 100), np.int32)),
    "pos has shape (5, 3) but must be (n, 2)": lambda gui: gui.circles(np.zeros((5, 3))),
    "radius has shape (2,)": lambda gui: gui.circles(np.zeros((5, 2)), np.ones(2)),
    "color is 'red'": lambda gui: gui.circle((0, 0), "red"),
    "palette_indices is None": lambda gui: gui.circles(np.zeros((1, 2)), palette=[RED]),
    "has 1 but the palette has 1": lambda gui: gui.circles(np.zeros((1, 2)), palette=[RED], palette_indices=[1]),
    "begin, end have [1, 2] points": lambda gui: gui.lines(np.zeros((1, 2)), np.zeros((2, 2))),
    "direction has shape (4, 2) but must be (m, n, 2)": lambda gui: gui.arrow_field(np.zeros((4, 2))),
    "'frame.txt' but must end in .png": lambda gui: gui.show("frame.txt"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_at_the_call_and_spoils_nothing(gui, message):
    gui.circle((0.5, 0.5), RED, 5)
    with pytest.raises(ValueError, match=re.escape(message)):
        REFUSALS[message](gui)
    assert colour_at(gui, 100, 50) == RED


def test_without_a_display_a_bounded_even_sample_of_frames_is_kept():
    folder = Path("pullback-frames/布料-1")
    folder.mkdir(parents=True)
    (folder / "frame-00000003.png").write_text("from an earlier run")
    (folder / "notes.png").write_text("the user's")
    with pytest.warns(pullback.PullbackWarning, match="there is no window") as caught, ti.GUI("../布料 #1", 8) as gui:
        for frame in range(1000):
            assert gui.running and not gui.get_event()
            gui.clear(frame)
            gui.show()
    assert len(caught) == 1 and not gui.running and (folder / "notes.png").exists()
    frames = {int(path.stem[6:]): ti.tools.imread(path)[0, 0] for path in folder.glob("frame-*")}
    assert sorted(frames) == [*range(0, 1000, 8), 999] and len(frames) <= MOST_FRAMES
    assert all(256 * int(green) + int(blue) == frame for frame, (_, green, blue) in frames.items())


@pytest.mark.parametrize("condition", ["gui.running", "not gui.get_event(gui.ESCAPE, gui.EXIT)", "True"])
def test_a_frame_limit_ends_each_kind_of_loop(tmp_path, condition):
    script = f"import pullback.taichi as ti\ngui = ti.GUI('a', 8)\nwhile {condition}: gui.show()"
    done = run_python("-W", "error", "-c", script, folder=tmp_path, PULLBACK_GUI_FRAMES="3", PULLBACK_GUI_DIR="out")
    assert done.returncode == 0, done.stderr
    assert len(os.listdir("out/a")) == (8 if condition == "True" else 3)
    assert ("was closed" in done.stderr) == (condition == "True")


def test_a_folder_that_cannot_be_written_does_not_stop_the_program(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("PULLBACK_GUI_DIR", "file")
    with pytest.warns(pullback.PullbackWarning, match="frames cannot be written") as caught, ti.GUI(res=8) as gui:
        gui.show()
        gui.show()
    assert len(caught) == 1
    monkeypatch.setenv("PULLBACK_GUI_FRAMES", "many")
    with pytest.raises(ValueError, match="PULLBACK_GUI_FRAMES is 'many'"):
        ti.GUI()


def test_imshow_returns_without_a_display(monkeypatch):
    monkeypatch.setenv("PULLBACK_GUI_DIR", "out")
    for shade in (0.0, 1.0):
        ti.tools.imshow(np.full((4, 2), shade))
    pictures = [np.asarray(Image.open(path)) for path in sorted(Path("out/imshow").iterdir())]
    assert [(picture.shape, picture.max()) for picture in pictures] == [((2, 4, 3), 0), ((2, 4, 3), 255)]


WINDOW = """\
import os
from PIL import ImageGrab
import pullback.taichi as ti

with ti.GUI("window", (200, 100), background_color=0x0000FF) as gui:
    slider, label, okay = gui.slider("size", 1, 9, 2), gui.label("speed"), gui.button("OK")
    root = gui._window._root
    panel, view = root.winfo_children()
    scale, caption, button = panel.winfo_children()
    label.value = 2.5
    for _ in range(5):
        gui.circle((0.25, 0.75), 0xFF0000, 10)
        gui.show()
    screen = ImageGrab.grab(xdisplay=os.environ["DISPLAY"])
    print([screen.getpixel((view.winfo_rootx() + 50, view.winfo_rooty() + y))[:3] for y in (25, 75)], caption["text"])

    view.focus_force()
    root.update()
    for name in ("<KeyPress-Shift_L>", "<KeyPress-A>", "<KeyPress-space>", "<KeyRelease-space>"):
        view.event_generate(name)
    print([(e.key, e.modifier) for e in gui.get_events(gui.PRESS)][1:], gui.is_pressed("a"), gui.is_pressed(gui.SPACE))
    for name in ("<Motion>", "<ButtonPress-1>", "<ButtonPress-3>", "<ButtonPress-5>"):
        view.event_generate(name, x=50, y=24)
    print(gui.get_event((gui.PRESS, gui.RMB)), gui.event.pos, gui.is_pressed(gui.LMB), gui.get_cursor_pos())
    print(gui.get_event(gui.WHEEL), gui.event.delta, gui.get_event())

    scale.set(7)
    button.invoke()
    gui.show()
    print(slider.value, gui.get_event(okay))
    slider.value = 2.9
    gui.show()
    gui.show()
    print(slider.value, scale.get())
    root.tk.call(root.protocol("WM_DELETE_WINDOW"))
    print(gui.running, gui.get_event(gui.EXIT), os.listdir())

root = ti.GUI("dropped")._window._root
print(root.tk.call("info", "commands", ".") or "destroyed")
"""


WITHOUT_XLIB = """\
import ctypes
from pullback.taichi._display import _views
_views._xlib = lambda: ctypes.CDLL("a library that is not there")
"""


@pytest.mark.parametrize("preamble", ["", WITHOUT_XLIB], ids=["xlib", "tk"])
def test_a_window_shows_the_picture_and_reports_its_user(preamble):
    done = run_on_x("-c", preamble + WINDOW)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "[(255, 0, 0), (0, 0, 255)] speed: 2.5",
        "[('a', ['Shift']), (' ', ['Shift'])] True False",
        "True (0.25, 0.75) True (0.25, 0.75)",
        "True (0, -120) False",
        "7.0 True",
        "2.9 3",
        "False True []",
        "destroyed",
    ]


def test_a_loss_cannot_depend_on_the_picture(interpreter):
    drawn, seen = (ti.field(float, (4, 4), needs_grad=True) for _ in range(2))
    loss, gui = ti.field(float, (), needs_grad=True), ti.GUI("Hidden", (4, 4), show_gui=False)
    with pytest.raises(pullback.GradientError, match="get_image"), ti.ad.Tape(loss):
        gui.set_image(drawn)
        seen.from_numpy(gui.get_image()[..., 0])
        loss[None] = seen[1, 1]
