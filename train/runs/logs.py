"""progress.csv, episodes.csv, faults.csv, TensorBoard events and simulator output, all of which can be rewound."""

import contextlib
import csv
import io
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import (
    HumanOutputFormat,
    KVWriter,
    Logger,
    TensorBoardOutputFormat,
    filter_excluded_keys,
)
from tensorboard.compat.proto.summary_pb2 import Summary  # pyright: ignore[reportAttributeAccessIssue]

from ...envs.redaction import escape_controls, printable
from ...workers.replica import Fault
from ...workers.rollouts import Episode
from .folder import write_text

STEP_KEY = "time/total_timesteps"
_APPENDED = ("episodes.csv", "faults.csv", "events.out.tfevents.*")


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()


class ProgressCsv(KVWriter):
    """SB3's table, with one row per step count. Its own writer would erase the file on resume."""

    def __init__(self, path: Path, rows_to_keep: int) -> None:
        self._path, self.rows = path, rows_to_keep
        self._keys = [STEP_KEY]
        self.last: dict[str, Any] = {}
        self._last_size = 0
        self._rewrite(self._keys)

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        values = filter_excluded_keys(key_values, key_excluded, "csv")
        row = {key: value for key, value in values.items() if isinstance(value, str | int | float | np.number)}
        if new_keys := sorted(row.keys() - self._keys):
            self._file.close()
            self._rewrite(self._keys + new_keys)
        if self.last.get(STEP_KEY) == step:
            row = self.last | row
            self._file.truncate(self._file.seek(0, os.SEEK_END) - self._last_size)
        else:
            self.rows += 1
        self.last = row | {STEP_KEY: step}
        self._last_size = self._file.write(_lines([[self.last.get(key) for key in self._keys]]).encode())
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _rewrite(self, keys: list[str]) -> None:
        old = read_csv(self._path)[: self.rows] if self._path.exists() else []
        self._keys = list(dict.fromkeys([*(old[0] if old else ()), *keys]))
        rows = [{key: _number_or_text(row.get(key)) for key in self._keys} for row in old]
        write_text(self._path, _lines([self._keys, *(row.values() for row in rows)]))
        if rows:
            self.last, self._last_size = rows[-1], len(_lines([rows[-1].values()]).encode())
        self._file = self._path.open("ab")


def _number_or_text(cell: str | None) -> Any:
    for kind in (int, float):
        with contextlib.suppress(TypeError, ValueError):
            return kind(cell)  # pyright: ignore[reportArgumentType]
    return cell


class TensorBoard(TensorBoardOutputFormat):
    """Writes a row's numbers as one event. SB3 writes and flushes one for each, which is as slow as an update."""

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        values = filter_excluded_keys(key_values, key_excluded, "tensorboard")
        numbers = {key: value for key, value in values.items() if isinstance(value, int | float | np.number)}
        summary = Summary(value=[{"tag": key, "simple_value": float(value)} for key, value in numbers.items()])
        self.writer._get_file_writer().add_summary(summary, step)
        if others := values.keys() - numbers.keys():
            super().write({key: values[key] for key in others}, dict.fromkeys(others, ("",)), step)


class PrintableLogger(Logger):
    """Callbacks may record text from the outside, or their own arguments."""

    def record(self, key: str, value: Any, exclude: str | tuple[str, ...] | None = None) -> None:
        super().record(escape_controls(key), printable(value) if isinstance(value, str) else value, exclude)

    def record_mean(self, key: str, value: float | None, exclude: str | tuple[str, ...] | None = None) -> None:
        super().record_mean(escape_controls(key), value, exclude)


class Logs:
    """`mark`, if given, is a `mark()` of an earlier process. Whatever was logged after it is dropped."""

    def __init__(self, folder: Path, shards: Sequence[range], mark: dict[str, int], verbose: bool) -> None:
        self._folder = folder
        for file in self._appended_files():
            if file.name in mark:
                os.truncate(file, min(mark[file.name], file.stat().st_size))
            else:
                file.unlink()
        self._workers = [number for number, shard in enumerate(shards) for _ in shard]
        self._episodes = self._open("episodes.csv", "step,replica,worker,reward,length")
        self._faults = self._open("faults.csv", "step,kind,where,message")
        self._progress = ProgressCsv(folder / "progress.csv", mark.get("progress.csv", 0))
        self._board = TensorBoard(str(folder))
        writers: list[KVWriter] = [self._progress, self._board]
        self.logger = PrintableLogger(str(folder), [*writers, HumanOutputFormat(sys.stdout)] if verbose else writers)

    def episode(self, step: int, episode: Episode) -> None:
        self._episodes.write(
            f"{step},{episode.replica},{self._workers[episode.replica]},{episode.reward},{episode.length}\n"
        )

    def fault(self, step: int, fault: Fault) -> None:
        self._faults.write(_lines([(step, *fault)]))

    def record_now(self, step: int, values: dict[str, float]) -> None:
        """Leaves what the algorithm has recorded for its own next row."""
        for writer in self.logger.output_formats:
            writer.write(values, dict.fromkeys(values, ("",)), step)

    def end(self, model: BaseAlgorithm) -> None:
        """Make sure that the last step has a row, with the figures of the last update if it has none yet."""
        row = self._progress.last
        if row.get(STEP_KEY) != model.num_timesteps:
            model.dump_logs()
        else:
            pending = self.logger.name_to_value.items()
            self.record_now(model.num_timesteps, {key: value for key, value in pending if row.get(key) in (None, "")})

    def flush(self) -> None:
        self._episodes.flush()
        self._faults.flush()
        self._board.writer.flush()

    def mark(self) -> dict[str, int]:
        self.flush()
        return {"progress.csv": self._progress.rows} | {
            file.name: file.stat().st_size for file in self._appended_files()
        }

    def close(self) -> None:
        for closable in (self._episodes, self._faults, self.logger):
            # On a full disk this fails too, and must not hide the first failure.
            with contextlib.suppress(OSError):
                closable.close()

    def _appended_files(self) -> list[Path]:
        return [file for pattern in _APPENDED for file in self._folder.glob(pattern)]

    def _open(self, name: str, header: str) -> io.TextIOWrapper:
        file = (self._folder / name).open("a", encoding="utf-8", newline="")
        if not file.tell():
            file.write(header + "\n")
        return file
