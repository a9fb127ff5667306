"""Films from frames."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Callable, Iterable
from typing import Any

from PIL import Image

from pullback import _warnings
from pullback._core import Error, InvalidArgument
from pullback.taichi._display import _images
from pullback.taichi._display._images import FileName, Pixels


class VideoManager:
    """Collects frames in `output_dir`/frames, and makes a GIF of them, or an MP4 if ffmpeg is installed.

    Frames are resized to `width` and `height`, which default to the first frame's, and passed through `post_processor`.
    With `automatic_build`, the MP4 is brought up to date each time the number of frames has doubled.
    """

    def __init__(
        self,
        output_dir: FileName,
        video_filename: str | None = None,
        width: int | None = None,
        height: int | None = None,
        post_processor: Callable[[Pixels], Any] | None = None,
        framerate: float = 24,
        automatic_build: bool = True,
    ) -> None:
        if not framerate > 0:
            raise InvalidArgument(f"framerate is {framerate!r} but must be positive")
        self.width = None if width is None else _images.require_size("width", width)
        self.height = None if height is None else _images.require_size("height", height)
        self.directory, self.video_filename = os.fspath(output_dir), video_filename
        self.post_processor, self.framerate, self.automatic_build = post_processor, framerate, automatic_build
        self.frame_counter = 0
        os.makedirs(self.get_frame_directory(), exist_ok=True)

    def get_frame_directory(self) -> str:
        return os.path.join(self.directory, "frames")

    def get_output_filename(self, suffix: str) -> str:
        stem = os.path.splitext(self.video_filename or "video")[0]
        return os.path.join(self.directory, stem + suffix)

    def _frame_file(self, frame: int) -> str:
        return os.path.join(self.get_frame_directory(), f"{frame:06}.png")

    def write_frame(self, img: Any) -> None:
        pixels = _images.as_array(img)
        pixels = _images.require_image("write_frame", self.post_processor(pixels) if self.post_processor else pixels)
        self.width, self.height = self.width or pixels.shape[0], self.height or pixels.shape[1]
        _images.imwrite(_images.imresize(pixels, self.width, self.height), self._frame_file(self.frame_counter))
        self.frame_counter += 1
        if self.automatic_build and self.frame_counter >= 4 and self.frame_counter.bit_count() == 1:
            if ffmpeg := shutil.which("ffmpeg"):
                self._make_mp4(ffmpeg)

    def write_frames(self, images: Iterable[Any]) -> None:
        for img in images:
            self.write_frame(img)

    def clean_frames(self) -> None:
        """Deletes the frames that this manager wrote."""
        while self.frame_counter:
            self.frame_counter -= 1
            os.remove(self._frame_file(self.frame_counter))

    def make_video(self, mp4: bool = True, gif: bool = True) -> None:
        if not self.frame_counter:
            raise Error("make_video: there are no frames; call write_frame first")
        if gif:
            frames = (Image.open(self._frame_file(frame)) for frame in range(self.frame_counter))
            with next(frames) as first:
                name = self.get_output_filename(".gif")
                first.save(name, save_all=True, append_images=frames, duration=1000 / self.framerate, loop=0)
        if mp4 and (ffmpeg := shutil.which("ffmpeg")):
            self._make_mp4(ffmpeg)
        elif mp4:
            _warnings.warn(f"no MP4 was made, since ffmpeg is not installed; the frames are in {self.directory}")

    def _make_mp4(self, ffmpeg: str) -> None:
        # Run among the frames, so that a % in the folder's name is not read as a pattern. Players need even sizes.
        command = [os.path.abspath(ffmpeg), "-nostdin", "-y", "-loglevel", "error", "-framerate", str(self.framerate)]
        command += ["-i", "%06d.png", "-frames:v", str(self.frame_counter), "-pix_fmt", "yuv420p"]
        command += ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", os.path.abspath(self.get_output_filename(".mp4"))]
        done = subprocess.run(command, cwd=self.get_frame_directory(), capture_output=True, text=True, check=False)
        if done.returncode:
            raise Error(f"ffmpeg could not make {self.get_output_filename('.mp4')}: {done.stderr.strip()}")
