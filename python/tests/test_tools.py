"""`ti.tools` and colours."""

import os
import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageSequence

import pullback
import pullback.taichi as ti


def test_colours_are_truncated_and_clipped():
    assert ti.rgb_to_hex((0.5, 2, -1)) == 0x7FFF00
    assert ti.rgb_to_hex([np.array([1.0, 0.0]), 0.25, np.array([np.nan, 1])]).tolist() == [0xFF3F00, 0x003FFF]
    assert ti.hex_to_rgb(0x3300FF) == (0.2, 0, 1)


def test_an_image_has_its_origin_at_the_bottom_left(tmp_path, interpreter):
    field = ti.Vector.field(3, float, (3, 2))
    field[2, 0], field[0, 1] = [2, 0.5, -1], [np.nan, 0, 1]
    ti.tools.imwrite(field, tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as picture:
        assert (picture.size, picture.getpixel((2, 1)), picture.getpixel((0, 0))) == (
            (3, 2),
            (255, 127, 0),
            (0, 0, 255),
        )


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_bytes_come_back_as_they_were_written(tmp_path, channels):
    pixels = np.random.default_rng(0).integers(256, size=(5, 3, channels), dtype=np.uint8)
    for written in (pixels, pixels.astype(np.uint16) * 257):
        ti.tools.imwrite(written, tmp_path / "a.png")
        np.testing.assert_array_equal(ti.tools.imread(tmp_path / "a.png"), pixels)
    ti.tools.imwrite(pixels, str(tmp_path / "a.JPG"))
    assert ti.tools.imread(tmp_path / "a.JPG", 4).shape == (5, 3, 4)


def test_a_refused_image_leaves_the_old_file(tmp_path):
    (tmp_path / "a.png").write_text("old")
    with pytest.raises(ValueError, match=r"imwrite: img has shape \(2, 2, 5\)"):
        ti.tools.imwrite(np.zeros((2, 2, 5)), tmp_path / "a.png")
    assert (tmp_path / "a.png").read_text() == "old"


def test_resizing_repeats_or_drops_pixels():
    pixels = np.arange(15).reshape(5, 3)
    assert ti.tools.imresize(pixels, 3, 4).tolist() == [[0, 0, 1, 2], [3, 3, 4, 5], [9, 9, 10, 11]]
    assert ti.tools.imresize(pixels, 2).tolist() == [[0, 1], [6, 7]]
    with pytest.raises(ValueError, match="w is 0 but must be a positive integer"):
        ti.tools.imresize(pixels, 0)


def test_a_film_becomes_a_gif_also_without_ffmpeg(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    video = ti.tools.VideoManager(tmp_path / "film", "waves.mp4", post_processor=lambda img: 1 - img, framerate=20)
    with pytest.raises(pullback.Error, match="there are no frames"):
        video.make_video()
    video.write_frames(np.full((6 + k, 4), k / 4) for k in range(5))
    with pytest.warns(pullback.PullbackWarning, match="ffmpeg is not installed"):
        video.make_video()
    with Image.open(tmp_path / "film/waves.gif") as gif:
        assert (gif.size, gif.info["duration"]) == ((6, 4), 50)
        assert [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(gif)] == [255, 191, 127, 63, 0]
    video.clean_frames()
    assert not os.listdir(video.get_frame_directory())


def test_ffmpeg_gets_names_as_they_are_and_its_failure_is_reported(tmp_path, monkeypatch):
    stand_in = tmp_path / "ffmpeg"
    stand_in.write_text(
        f"#!{sys.executable}\nimport os, sys\n"
        "open(sys.argv[-1], 'w').write(str(len(os.listdir())))\n"
        "sys.exit('no codec' if len(os.listdir()) == 5 else 0)"
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = tmp_path / "50%d; $HOME 'x'"
    video = ti.tools.VideoManager(folder)
    video.write_frames([np.zeros((4, 4))] * 5)
    assert (folder / "video.mp4").read_text() == "4"
    with pytest.raises(pullback.Error, match=r"ffmpeg could not make .* no codec"):
        video.make_video(gif=False)


def test_a_mesh_is_written_as_text_and_as_bytes(tmp_path):
    writer = ti.tools.PLYWriter(3, 1, comment="a\nb")
    with pytest.raises(ValueError, match="call add_vertex_pos"):
        writer.export(tmp_path / "none.ply")
    with pytest.raises(ValueError, match="x has 2 values"):
        writer.add_vertex_pos(*np.zeros((3, 2)))
    writer.add_vertex_pos(*np.eye(3) / 2)
    writer.add_vertex_channel("uv", "uchar", np.arange(6))
    writer.add_faces([2, 0, 1])
    writer.add_face_piece([7])
    writer.export_frame_ascii(4, tmp_path / "mesh.ply")
    writer.export(tmp_path / "mesh.ply")
    header, text = (tmp_path / "mesh_000004.ply").read_text().split("end_header\n")
    assert header.splitlines() == [
        *("ply", "format ascii 1.0", "comment a", "comment b", "element vertex 3"),
        *(f"property {name}" for name in ("float x", "float y", "float z", "uchar uv_1", "uchar uv_2")),
        *("element face 1", "property list uchar int vertex_indices", "property int piece"),
    ]
    assert text.splitlines() == ["0.5 0.0 0.0 0 1", "0.0 0.5 0.0 2 3", "0.0 0.0 0.5 4 5", "3 2 0 1 7"]
    data = (tmp_path / "mesh.ply").read_bytes().split(b"end_header\n")[1]
    assert list(struct.unpack("<" + 3 * "3f2B" + "B4i", data)) == list(map(float, text.split()))
    assert not (tmp_path / "none.ply").exists()
