"""`ti.ui`: its pictures, against geometry that is worked out here, what becomes of its frames, and its window."""

import os
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from support import field_of, run_on_x, run_python

import pullback
import pullback.taichi as ti
from pullback.taichi.ui import _easel, _surface

WIDTH, HEIGHT = 120, 80
RED, GREEN, BLUE, WHITE, BLACK = (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1), (0, 0, 0)
# The middle of each pixel, in pixels.
PIXELS = np.stack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT), indexing="ij"), -1) + 0.5
EYE, TARGET, FOV = np.array([1.0, 1.5, 3.0]), np.array([0.1, 0.2, 0.0]), 50
AMBIENT, LIGHTS = (0.1, 0.2, 0.1), [((3, 4, 2), (0.8, 0.5, 0.3)), ((-3, 0, 3), (0.1, 0.2, 0.5))]
SQUARE, HALVES = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0.0]]), np.array([0, 1, 2, 0, 2, 3])


@pytest.fixture(autouse=True)
def _no_display(monkeypatch, tmp_path):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "PULLBACK_GUI_DIR", "PULLBACK_GUI_FRAMES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def window():
    return ti.ui.Window("test", (WIDTH, HEIGHT), show_window=False)


def picture(window):
    return window.get_image_buffer_as_numpy()[..., :3]


def painted(mask, colour):
    return mask[..., None] * np.asarray(colour, float)


def assert_looks_like(actual, expected, most_wrong=6):
    """A few pixels lie so nearly on an edge that they may fall either way."""
    assert (expected != expected[0, 0]).any(-1).sum() > 20 * most_wrong
    assert (np.abs(actual - expected.clip(0, 1)).max(-1) > 0.012).sum() <= most_wrong


def lit_scene(window):
    scene, camera = window.get_scene(), ti.ui.make_camera()
    camera.position(*EYE)
    camera.lookat(*TARGET)
    camera.fov(FOV)
    scene.set_camera(camera)
    scene.ambient_light(AMBIENT)
    for place, colour in LIGHTS:
        scene.point_light(place, colour)
    return scene


def render(window, draw):
    scene = lit_scene(window)
    draw(scene)
    window.get_canvas().scene(scene)
    return picture(window)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def rays():
    """Through each pixel, of such a length that they go one unit ahead."""
    ahead = unit(TARGET - EYE)
    right = unit(np.cross(ahead, [0, 1, 0]))
    slopes = (PIXELS - (WIDTH / 2, HEIGHT / 2)) * np.tan(np.radians(FOV / 2)) / (HEIGHT / 2)
    return ahead + slopes @ [right, np.cross(right, ahead)]


def light_at(points, normals, two_sided=False):
    facing = [(unit(place - points) * normals).sum(-1, keepdims=True) for place, _ in LIGHTS]
    shares = np.abs(facing) if two_sided else np.maximum(facing, 0)
    return AMBIENT + sum(share * colour for share, (_, colour) in zip(shares, LIGHTS, strict=True))


def test_spheres_are_those_that_rays_meet(window):
    centres, radii = np.array([[0, 0, 0], [0.6, 0.3, 0.2], [-1.5, 0.9, 0.5]]), np.array([0.7, 0.5, 0.4])
    colours = np.array([[1, 1, 1], [1, 0.5, 0], [0.2, 0.9, 1]])
    expected, nearest, along = np.zeros((WIDTH, HEIGHT, 3)), np.full((WIDTH, HEIGHT), np.inf), rays()
    for centre, radius, colour in zip(centres, radii, colours, strict=True):
        a, b, c = (along**2).sum(-1), along @ (centre - EYE), ((centre - EYE) ** 2).sum() - radius**2
        distance = (b - np.sqrt(np.abs(b * b - a * c))) / a
        is_hit = (b * b > a * c) & (distance < nearest)
        points = EYE + distance[is_hit, None] * along[is_hit]
        expected[is_hit], nearest[is_hit] = colour * light_at(points, (points - centre) / radius), distance[is_hit]
    assert_looks_like(render(window, lambda scene: scene.particles(centres, 9, RED, colours, radii)), expected)
    depths = np.maximum(0.1 * (1000 / nearest - 1) / (1000 - 0.1), 0)
    assert (np.abs(window.get_depth_buffer_as_numpy() - depths) > 1e-5).sum() <= 6


@pytest.mark.parametrize(("order", "two_sided"), [(1, False), (-1, False), (-1, True)])
def test_a_mesh_is_lit_from_its_front_or_from_both_sides(window, order, two_sided):
    points = EYE - rays() * EYE[2] / rays()[..., 2:]
    colours = (points + 1) / 2 * (np.abs(points) < 1).all(-1, keepdims=True)
    actual = render(window, lambda scene: scene.mesh(SQUARE, HALVES[::order], None, RED, (SQUARE + 1) / 2, two_sided))
    assert_looks_like(actual, colours * light_at(points, [0, 0, order], two_sided))


def test_given_normals_and_opacity_are_used(window):
    points = EYE - rays() * EYE[2] / rays()[..., 2:]
    expected = painted((np.abs(points) < 1).all(-1), [0.5] * 3) * light_at(points, [0, 1, 0])
    normals, colours = np.tile([0, 2, 0], (4, 1)), np.tile([1, 1, 1, 0.5], (4, 1))
    assert_looks_like(render(window, lambda scene: scene.mesh(SQUARE, HALVES, normals, RED, colours)), expected)


def test_instances_offsets_and_counts_choose_what_plain_calls_would_draw(window):
    random = np.random.default_rng(0)
    points, transforms = random.uniform(-1, 1, (12, 3)), np.tile(np.eye(4), (4, 1, 1))
    transforms[:, :3] = np.eye(3, 4) * 0.5 + random.uniform(-0.3, 0.3, (4, 3, 4))
    indices = random.permutation(9)
    placed = np.concatenate([SQUARE[HALVES] @ matrix[:3, :3].T + matrix[:3, 3] for matrix in transforms[1:3]])
    for chosen, plain in [
        (
            lambda s: s.mesh_instance(SQUARE, HALVES, transforms=transforms, instance_offset=1, instance_count=2),
            lambda s: s.mesh(placed),
        ),
        (lambda s: s.mesh(points, vertex_offset=2, vertex_count=7), lambda s: s.mesh(points[2:8])),
        (
            lambda s: s.mesh(points, indices.reshape(3, 3), vertex_offset=2, index_offset=3, index_count=99),
            lambda s: s.mesh(points[indices[3:] + 2]),
        ),
        (
            lambda s: s.lines(points, 4, indices, vertex_offset=1, index_offset=2, index_count=4),
            lambda s: s.lines(points[indices[2:6] + 1], 4),
        ),
        (lambda s: s.particles(points, 0.2, index_offset=3, index_count=5), lambda s: s.particles(points[3:8], 0.2)),
    ]:
        assert_looks_like(render(window, chosen), render(window, plain), 3)


def test_a_wireframe_has_only_edges_and_a_line_may_pass_the_eye(window):
    full = render(window, lambda scene: scene.mesh(SQUARE, HALVES)).any(-1)
    wires = render(window, lambda scene: scene.mesh(SQUARE, HALVES, show_wireframe=True)).any(-1)
    assert 150 < wires.sum() < full.sum() / 6
    # It runs under the camera, and so straight down the picture.
    ends = np.array([TARGET, 3 * EYE - 2 * TARGET - (0, 1, 0)])
    expected = painted((np.abs(PIXELS[..., 0] - WIDTH / 2) < 3) & (PIXELS[..., 1] < HEIGHT / 2), GREEN)
    assert_looks_like(render(window, lambda scene: scene.lines(ends, 6, color=GREEN)), expected)


def test_an_orthogonal_camera_keeps_sizes(window):
    scene, camera = ti.ui.Scene(), ti.ui.Camera()
    camera.position(0, 9, 0)
    camera.lookat(0, 0, 0)
    camera.up(0, 0, -1)
    camera.projection_mode(ti.ui.ProjectionMode.Orthogonal)
    camera.left(-3), camera.right(3), camera.top(-2), camera.bottom(2)
    scene.set_camera(camera)
    scene.ambient_light(WHITE)
    scene.particles(np.array([[1, -50, -0.5]]), 1, BLUE)
    window.get_canvas().scene(scene)
    assert_looks_like(picture(window), painted(np.linalg.norm(PIXELS - (80, 50), axis=-1) < 20, BLUE))


def test_the_matrices_take_a_point_to_its_pixel():
    camera = ti.ui.Camera()
    camera.position(*EYE), camera.lookat(*TARGET), camera.fov(FOV), camera.z_near(2), camera.z_far(6)
    for distance, depth in [(2, 1), (3, 0.5), (6, 0)]:
        point = [*(EYE + distance * rays()[100, 10]), 1]
        clip = point @ camera.get_view_matrix() @ camera.get_projection_matrix(WIDTH / HEIGHT)
        np.testing.assert_allclose(clip[:3] / clip[3], [100.5 / 60 - 1, 10.5 / 40 - 1, depth], atol=1e-5)


def test_flat_shapes_cover_their_pixels_in_the_order_of_the_calls(window):
    canvas, (x, y) = window.get_canvas(), np.moveaxis(PIXELS, -1, 0)
    canvas.set_background_color((0.2, 0.2, 0.4))
    canvas.triangles(np.array([[0, 0], [0, 1], [1, 0.0]]), indices=[2, 1, 0], per_vertex_color=np.eye(3))
    canvas.circles(np.array([[0.5, 0.5], [1, 1], [np.nan, 0]]), 9, WHITE, per_vertex_radius=np.array([0.2, 0.1, 1]))
    canvas.lines(np.array([[0.25, 0.1], [0.75, 0.85]]), 0.1, color=RED)
    u, v = x / WIDTH, y / HEIGHT
    expected = np.where((u + v < 1)[..., None], np.dstack([1 - u - v, v, u]), (0.2, 0.2, 0.4))
    expected[(np.hypot(x - 60, y - 40) < 16) | (np.hypot(x - 120, y - 80) < 8)] = WHITE
    expected[(np.abs(x - 30 - (y - 8)) < 4 * 2**0.5) & (np.abs(x + y - 98) < 60)] = RED
    # The ends of the line pass through the middles of some pixels.
    assert_looks_like(picture(window), expected, 14)
    np.testing.assert_allclose(picture(window), np.broadcast_to((0.2, 0.2, 0.4), expected.shape), atol=1e-6)


def test_images_contours_and_arrows(window):
    canvas, image = window.get_canvas(), np.random.default_rng(0).integers(256, size=(WIDTH, HEIGHT, 3), dtype="u1")
    canvas.set_image(image)
    window.save_image("frame.png")
    np.testing.assert_array_equal(ti.tools.imread("frame.png"), image)
    canvas.set_image(np.array([[0.0], [1.0]]))
    assert_looks_like(picture(window), painted(2 * PIXELS[..., 0] / WIDTH - 0.5, WHITE))
    canvas.contour(PIXELS[..., 1] + 7, "viridis", normalize=True)
    assert_looks_like(picture(window), matplotlib.colormaps["viridis"]((PIXELS[..., 1] - 0.5) / 79)[..., :3])
    vectors = np.zeros((10, 10, 2))
    vectors[5, 5], vectors[1, 1] = (3, 0), (0, 6)
    canvas.vector_field(vectors, scale=0.5, width=0.025, color=WHITE)
    x, y = np.nonzero(picture(window).any(-1))
    assert (x.min(), y.mean()) == (60, pytest.approx(39.5, abs=0.5)) and 89 <= x.max() <= 91


def test_every_kind_of_array_is_read_at_the_call(window, device):
    centres = np.array([[0.25, 0.5], [0.75, 0.5]])
    expected = painted(np.hypot(np.abs(PIXELS[..., 0] - 60) - 30, PIXELS[..., 1] - 40) < 16, GREEN)
    field, ndarray = ti.Vector.field(2, ti.f32, 2), ti.Vector.ndarray(2, ti.f64, 2)
    field.from_numpy(centres)
    ndarray.from_numpy(centres)
    tensor = torch.tensor(centres, dtype=torch.bfloat16, requires_grad=True)
    for given, spoil in [(field, field.fill), (ndarray, ndarray.fill), (tensor, tensor.data.fill_), (centres, None)]:
        window.get_canvas().circles(given, 0.2, ti.Vector(GREEN))
        (spoil or centres.fill)(0)
        assert_looks_like(picture(window), expected)
    render(window, lambda scene: scene.mesh(SQUARE, HALVES))
    depths = ti.field(ti.f32, (WIDTH, HEIGHT))
    window.get_depth_buffer(depths)
    assert depths[60, 40] > 0
    np.testing.assert_array_equal(depths.to_numpy(), window.get_depth_buffer_as_numpy())


def test_drawing_leaves_gradients_alone_and_a_picture_cannot_feed_a_loss(window, device):
    x, loss, seen = ti.Vector.field(3, float, 2, needs_grad=True), field_of(0.0), field_of(np.zeros((WIDTH, HEIGHT)))
    x.fill(0.25)

    @ti.kernel
    def add(weight: float):
        for i in x:
            loss[None] += weight * x[i].norm_sqr() + seen[60, 40]

    def draw():
        scene, camera = lit_scene(window), ti.ui.Camera()
        camera.position(x[0].x, x[0].y, 3)
        camera.lookat(*x[1])
        scene.set_camera(camera)
        scene.particles(x, x[0].z, x[1])
        return window.get_canvas().scene(scene)

    with ti.ad.Tape(loss):
        draw()
        window.save_image("frame.png")
        add(window.get_gui().slider_float("weight", 4 * x[0].x, 0, 2))
    np.testing.assert_allclose(x.grad.to_numpy(), [[0.5 + 4 * 6 / 16, 0.5, 0.5], [0.5] * 3])
    assert ti.tools.imread("frame.png")[60, 40].any()
    with pytest.raises(pullback.GradientError, match="get_image_buffer_as_numpy"), ti.ad.Tape(loss):
        draw()
        seen.from_numpy(window.get_image_buffer_as_numpy()[..., 0])
        add(1)
    with pytest.raises(pullback.GradientError, match="get_depth_buffer"), ti.ad.Tape(loss):
        draw()
        window.get_depth_buffer(seen)
        add(1)


def test_widgets_are_drawn_and_keep_their_values(window):
    def with_widgets(ticked):
        with window.GUI.sub_window("100%s \ud800\0", 0.25, 0.125, 0.75, 0.875) as gui:
            assert gui.checkbox("", ticked) is ticked
            gui.text("%n%s", RED)
            values = gui.slider_int("", 2**40, 0, 2**31), gui.slider_float("", 0.1, 0, np.inf)
            assert (*values, gui.color_edit_3("", RED), gui.button("")) == (2**40, 0.1, RED, False)
        return picture(window)

    ticked, plain = with_widgets(True), with_widgets(False)
    x, y = np.nonzero(plain.any(-1))
    assert (x.min(), x.max(), y.min(), y.max()) == (30, 119, 0, 69)
    assert 10 < (ticked != plain).any(-1).sum() <= 19 * 19 and (plain[..., 0] - plain[..., 1] > 0.5).sum() > 20


def test_a_frame_that_never_ends_takes_bounded_memory(window, monkeypatch):
    def draw():
        for k in range(9):
            scene = lit_scene(window)
            scene.particles(np.array([[k / 4 - 1, 0, -k / 8]]), 0.5)
            window.get_canvas().scene(scene)
        return len(window._easel.current.layers), picture(window)

    _, whole = draw()
    monkeypatch.setattr(_easel, "_MOST_PENDING", 5000)
    layers, in_parts = draw()
    assert layers < 5
    assert_looks_like(in_parts, whole)


def test_frames_that_nobody_sees_are_not_rendered(window, monkeypatch):
    rendered, rendering = [], _surface.Surface.rendered
    monkeypatch.setattr(_surface.Surface, "rendered", lambda *args: rendered.append(1) or rendering(*args))
    monkeypatch.setenv("PULLBACK_GUI_FRAMES", "1000")
    recorded = ti.ui.Window("a/b", (8, 8))
    with pytest.warns(pullback.PullbackWarning, match="there is no window"):
        while recorded.running:
            recorded.get_canvas().set_background_color(RED)
            assert not recorded.get_events() and not recorded.get_event(ti.ui.PRESS) and not recorded.is_pressed("a")
            recorded.show()
            window.show()
    recorded.destroy()
    assert len(rendered) < 350 and len(os.listdir("pullback-frames/a-b")) == 126
    assert ti.tools.imread("pullback-frames/a-b/frame-00000999.png")[0, 0].tolist() == [255, 0, 0]


WITHOUT_THE_EXTRA = """\
import sys
sys.modules["moderngl"] = None
import numpy as np
import taichi as ti
from taichi.ui.scene import SceneV2

window = ti.ui.Window("plain", (8, 8))
while window.running:
    window.get_canvas().circles(np.zeros((1, 2)), window.get_gui().slider_float("radius", 0.1, 0, 1))
    window.show()
print("ran")
window.save_image("frame.png")
"""


def test_without_the_extra_a_program_runs_until_it_asks_for_a_frame(tmp_path):
    Path("program.py").write_text(WITHOUT_THE_EXTRA)
    done = run_python("-m", "pullback.taichi", "program.py", folder=tmp_path, PULLBACK_GUI_FRAMES="3")
    assert done.stdout == "ran\n" and done.stderr.count("nothing is shown") == 1
    assert done.stderr.endswith("ti.ui needs moderngl to draw; pip install 'pullback[ui]'\n")


def test_a_forked_process_is_refused_rather_than_left_waiting(tmp_path):
    script = "import os, pullback.taichi as ti\nw = ti.ui.Window('', 8)\nw.save_image('a.png')\n"
    done = run_python("-c", script + "os.wait() if os.fork() else w.save_image('b.png')", folder=tmp_path)
    assert "cannot draw in a fork" in done.stderr and os.listdir() == ["a.png"]


def scene_without_a_camera(window):
    scene = ti.ui.Scene()
    scene.particles(SQUARE, 1)
    window.get_canvas().scene(scene)


REFUSALS = {
    "res is (8, 0) but must be": lambda w: ti.ui.Window("", (8, 0)),
    "centers has shape (4,) but must be (n, 2) or (n, 3)": lambda w: w.get_canvas().circles(np.zeros(4), 1),
    "centers is of type str": lambda w: w.get_canvas().circles("x", 1),
    "radius is '1' but must be a number": lambda w: w.get_canvas().circles(SQUARE, "1"),
    "color is 255 but must be 3 or 4 numbers": lambda w: w.get_canvas().set_background_color(255),
    "per_vertex_color has 3 entries": lambda w: w.get_canvas().lines(SQUARE, 1, per_vertex_color=np.eye(3)),
    "indices has -1 but there are 4 vertices": lambda w: w.get_canvas().triangles(SQUARE, indices=[0, 1, -1]),
    "indices has 3, to which vertex_offset adds 1,": lambda w: w.get_scene().mesh(SQUARE, HALVES, vertex_offset=1),
    "indices has type float64": lambda w: w.get_scene().lines(SQUARE, 1, [0, 0.5]),
    "index_count is -1": lambda w: w.get_scene().particles(SQUARE, 1, index_count=-1),
    "transforms has shape (4, 3)": lambda w: w.get_scene().mesh_instance(SQUARE, transforms=SQUARE),
    "img has shape (3,)": lambda w: w.get_canvas().set_image(np.zeros(3)),
    "cmap_name is 'tartan'": lambda w: w.get_canvas().contour(SQUARE, "tartan"),
    "the scene has no camera": scene_without_a_camera,
    "position: y is None": lambda w: ti.ui.Camera().position(0, None, 0),
    "depth is no field or ndarray": lambda w: w.get_depth_buffer(np.zeros((WIDTH, HEIGHT))),
    "tag is 'a'": lambda w: w.get_event("a"),
    "end() has no begin()": lambda w: w.get_gui().end(),
    "maximum is nan": lambda w: w.get_gui().slider_float("", 0, 0, np.nan),
    "'frame.txt' but must end in .png": lambda w: w.save_image("frame.txt"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_at_the_call_and_spoils_nothing(window, message):
    window.get_canvas().circles(np.array([[0.5, 0.5]]), 0.1, RED)
    with pytest.raises(pullback.Error, match=re.escape(message)):
        REFUSALS[message](window)
    window.get_canvas().lines(np.zeros((0, 2)), 1)
    assert picture(window)[[60, 0], 40].tolist() == [list(RED), list(BLACK)]


def test_a_window_shows_the_frame_and_obeys_its_user():
    done = run_on_x(Path(__file__).with_name("ui_session.py"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")
