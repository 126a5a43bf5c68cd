"""An episode as an MP4 file."""

import tempfile
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np

from ..worlds.replica import Replica

MAX_FRAMES = 3000


class VideoRecorder:
    """A film of what a replica renders, if it renders pixels."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="gymwire-video-")
        self._file = Path(self._folder.name, "episode.mp4")
        self._writer: Any = None
        self._renders = True

    def watch(self, replica: Replica, step: int) -> None:
        env = replica.env
        if not self._renders or step >= MAX_FRAMES:
            return
        frame: Any = env.render()
        self._renders = isinstance(frame, np.ndarray) and frame.ndim == 3
        if self._renders:
            if not step:
                self._end()
                fps = env.metadata.get("render_fps", 30)
                self._writer = imageio.get_writer(self._file, fps=fps, macro_block_size=2, ffmpeg_log_level="error")
            self._writer.append_data(frame)

    def film(self) -> bytes | None:
        self._end()
        with self._folder:
            return self._file.read_bytes() if self._writer else None

    def _end(self) -> None:
        if self._writer:
            self._writer.close()
