"""A user at a window of `ti.ui`, played by xdotool. test_ui.py runs this on an X server of its own."""

import os
import subprocess
import time

import glfw
import numpy as np
from PIL import ImageGrab

import pullback.taichi as ti

LEFT, TOP, WIDTH, HEIGHT = 20, 30, 400, 300

window = ti.ui.Window("session", (WIDTH, HEIGHT), pos=(LEFT, TOP), fps_limit=200)
canvas, scene, gui, camera = window.get_canvas(), window.get_scene(), window.get_gui(), ti.ui.Camera()
camera.position(0, 0, 5)
camera.lookat(0, 0, 0)
state = {"ticked": False, "twin": False, "size": 0.0, "count": 0, "colour": (0.0, 0.0, 1.0), "clicks": 0}


def draw():
    with gui.sub_window("Panel", 0, 0, 0.6, 0.6):
        state["ticked"] = gui.checkbox("tick", state["ticked"])
        state["twin"] = gui.checkbox("tick", state["twin"])
        state["size"] = gui.slider_float("size", state["size"], 0, 1)
        state["count"] = gui.slider_int("count", state["count"], 0, 4)
        state["colour"] = gui.color_edit_3("colour", state["colour"])
        state["clicks"] += gui.button("go")
    camera.track_user_inputs(window, movement_speed=0.05, hold_key=ti.ui.RMB)
    canvas.set_background_color(state["colour"])
    scene.set_camera(camera)
    scene.ambient_light((1, 1, 1))
    scene.particles(np.array([[1.5, -1, 0]]), 0.3, (1, 0, 0))
    canvas.scene(scene)


def frames(count):
    for _ in range(count):
        draw()
        window.show()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, state
        frames(1)


def do(*words):
    subprocess.run(["xdotool", *map(str, words)], check=True)
    frames(4)


def point(x, y):
    do("mousemove", LEFT + x, TOP + y)
    until(lambda: np.allclose(window.get_cursor_pos(), (x / WIDTH, 1 - y / HEIGHT)))


def row(k):
    """The middle of the kth widget."""
    return 36 + 23 * k


def screen_at(x, y):
    return ImageGrab.grab(xdisplay=os.environ["DISPLAY"]).getpixel((LEFT + x, TOP + y))[:3]


# The sphere is 72.4 pixels from the middle for each unit.
until(lambda: [screen_at(309, y) for y in (222, 78)] == [(255, 0, 0), (0, 0, 255)])
draw()
assert window.get_image_buffer_as_numpy()[309, HEIGHT - 222].tolist() == [1, 0, 0, 1]
hidden = ti.ui.Window("beside it", (4, 4), show_window=False)
hidden.get_canvas().set_background_color((0, 1, 0))
assert hidden.get_image_buffer_as_numpy()[0, 0].tolist() == [0, 1, 0, 1]
window.show()

point(16, row(1))
do("click", 1)
until(lambda: state["twin"])
point(40, row(2))
do("mousedown", 1)
point(86, row(2))
do("mouseup", 1)
until(lambda: abs(state["size"] - 0.5) < 0.02)
point(155, row(3))
do("click", 1)
until(lambda: state["count"] == 4)
point(30, row(4))
do("mousedown", 1)
point(380, row(4))
do("mouseup", 1)
until(lambda: screen_at(390, 10) == (255, 0, 255))
point(16, row(5))
do("click", 1)
until(lambda: state["clicks"])
frames(5)
assert (state["ticked"], state["clicks"]) == (False, 1)

name = subprocess.run(["xdotool", "search", "--name", "^session$"], check=True, capture_output=True, text=True).stdout
do("windowfocus", name.strip())
assert {event.key for event in window.get_events()} == {ti.ui.LMB}
do("keydown", "shift", "key", "space")
until(lambda: window.get_event(ti.ui.RELEASE))
assert window.event.key == ti.ui.SPACE and window.is_pressed("x", ti.ui.SHIFT) and not window.is_pressed(ti.ui.SPACE)
assert [event.key for event in window.get_events(ti.ui.PRESS)] == [ti.ui.SHIFT, ti.ui.SPACE]

assert list(camera.curr_lookat) == [0, 0, 0]
do("keyup", "shift", "keydown", "d")
until(lambda: camera.curr_position.x > 0)
do("keyup", "d")
until(lambda: not window.is_pressed("d"))
point(300, 250)
do("mousedown", 3)
until(lambda: window.is_pressed(ti.ui.RMB))
point(340, 220)
frames(1)
front = (camera.curr_lookat - camera.curr_position) / 5
np.testing.assert_allclose(front.to_numpy(), [np.cos(0.2) * np.sin(0.2), np.sin(0.2), -(np.cos(0.2) ** 2)], atol=1e-6)

do("windowsize", name.strip(), 200, 100)
until(lambda: window.get_window_shape() == (200, 100))
assert window.get_image_buffer_as_numpy().shape == (200, 100, 4)
second = ti.ui.Window("second", (40, 40), pos=(LEFT + 500, TOP))
second.get_canvas().set_background_color((1, 1, 0))
until(lambda: second.show() or [screen_at(520, 20), screen_at(100, 10) != (255, 255, 0)] == [(255, 255, 0), True])
# With no window manager there is no button to close it with.
glfw.set_window_should_close(window._screen._window, True)
until(lambda: not window.running)
window.destroy()
second.show()
assert second.running and not os.listdir()
print("done")
