"""TensorBoard's event files."""

import math
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import TensorBoardOutputFormat, filter_excluded_keys
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.summary_pb2 import Summary  # pyright: ignore[reportAttributeAccessIssue]
from tensorboard.summary.writer.record_writer import RecordWriter

from ....workers.internals.torch_internals import add_summary
from ..folder import replacing


class TensorBoard(TensorBoardOutputFormat):
    """An output that writes a row's numbers as one event. SB3 flushes one for each, which is as slow as an update."""

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        values = filter_excluded_keys(key_values, key_excluded, "tensorboard")
        numbers = {key: value for key, value in values.items() if isinstance(value, int | float | np.number)}
        summary = Summary(value=[{"tag": key, "simple_value": float(value)} for key, value in numbers.items()])
        add_summary(self.writer, summary, step)
        if others := values.keys() - numbers.keys():
            super().write({key: values[key] for key in others}, dict.fromkeys(others, ("",)), step)


def event_files(folder: Path) -> list[Path]:
    return list(folder.glob("events.out.tfevents.*"))


def overwrite_scalars(file: Path, tags: Container[str], number: float | None) -> None:
    """None leaves a gap in the curve. Each event keeps its size, so the marks in checkpoints stay true."""
    with replacing(file) as target:
        writer = RecordWriter(target)
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.tag in tags:
                    value.simple_value = math.nan if number is None else number
            writer.write(event.SerializeToString())
