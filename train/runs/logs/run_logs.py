"""progress.csv, episodes.csv, faults.csv, TensorBoard events and simulator output, all of which can be rewound."""

import contextlib
import itertools
import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger, filter_excluded_keys

from ....envs.scrubbing import escape_controls, printable
from ....workers.worlds.replica import Fault
from ....workers.worlds.scores import Outcome
from .events import TensorBoard, event_files, overwrite_scalars
from .tables import Table, as_lines

STEP_KEY, SCORED_AT_KEY = "time/total_timesteps", "eval/timesteps"
EPISODE_COLUMNS = ["step", "replica", "worker", "reward", "length"]
FAULT_COLUMNS = ["step", "kind", "where", "message"]
# Each figure that is a score, and the one beside it that has the wrappers' total.
WRAPPED_KEYS = {"rollout/ep_rew_mean": "rollout/ep_wrapped_rew_mean", "eval/mean_reward": "eval/mean_wrapped_reward"}


class Mark(NamedTuple):
    """How far the logs had come at a checkpoint."""

    steps: int
    faults: int
    # The rows of progress.csv, and the bytes of each event file.
    sizes: dict[str, int]


class ProgressCsv(KVWriter):
    """SB3's table, with one row per step count. Its own writer would erase the file on resume."""

    def __init__(self, table: Table) -> None:
        self._path, self.last, self._last_size = table.path, dict[str, Any](), 0
        self._open(table)

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        values = filter_excluded_keys(key_values, key_excluded, "csv")
        row = {key: value for key, value in values.items() if isinstance(value, str | int | float | np.number)}
        if new_keys := sorted(row.keys() - self._keys):
            self.close()
            table = Table(self._path, self._keys + new_keys)
            table.rewrite(table.rows())
            self._open(table)
        if self.last.get(STEP_KEY) == step:
            row = self.last | row
            self._file.truncate(self._file.seek(0, os.SEEK_END) - self._last_size)
        else:
            self.rows += 1
        self.last = row | {STEP_KEY: step}
        self._last_size = self._file.write(as_lines([[self.last.get(key) for key in self._keys]]).encode())
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _open(self, table: Table) -> None:
        """`table` has just been rewritten."""
        rows = list(table.rows())
        self._keys, self.rows = table.columns, len(rows)
        if rows:
            self.last = dict(zip(self._keys, rows[-1], strict=True)) | {STEP_KEY: table.step_of(rows[-1])}
            self._last_size = len(as_lines(rows[-1:]).encode())
        self._file = self._path.open("ab")


class RunLogger(Logger):
    """SB3's logger, with the wrappers' totals beside the scores, and with text that is safe to show."""

    def __init__(self, folder: Path, model: BaseAlgorithm) -> None:
        super().__init__(str(folder), [])
        self._model = model

    def dump(self, step: int = 0) -> None:
        episodes = self._model.ep_info_buffer or ()
        if "rollout/ep_rew_mean" in self.name_to_value and any("wrapped_r" in entry for entry in episodes):
            mean = statistics.fmean(entry.get("wrapped_r", entry["r"]) for entry in episodes)
            self.record(WRAPPED_KEYS["rollout/ep_rew_mean"], mean)
        super().dump(step)

    def record(self, key: str, value: Any, exclude: str | tuple[str, ...] | None = None) -> None:
        super().record(escape_controls(key), printable(value) if isinstance(value, str) else value, exclude)

    def record_mean(self, key: str, value: float | None, exclude: str | tuple[str, ...] | None = None) -> None:
        super().record_mean(escape_controls(key), value, exclude)


class Logs:
    """The open logs of a run. Whatever an earlier process logged after `mark` is dropped."""

    def __init__(
        self,
        folder: Path,
        shards: Sequence[range],
        mark: Mark,
        model: BaseAlgorithm,
        has_wrappers: bool,
        has_agents: bool,
    ) -> None:
        self._folder = folder
        self._workers = [number for number, shard in enumerate(shards) for _ in shard]
        self._episode_columns = EPISODE_COLUMNS + ["wrapped_reward"] * has_wrappers + ["agent"] * has_agents
        self.logger = RunLogger(folder, model)
        self._screen = [HumanOutputFormat(sys.stdout)] if model.verbose else []
        episodes, faults, progress = self._read()
        for table in (episodes, faults, progress):
            table.check()
        episodes.rewrite(row for row in episodes.rows() if episodes.step_of(row) <= mark.steps)
        faults.rewrite(itertools.islice(faults.rows(), mark.faults))
        progress.rewrite(itertools.islice(progress.rows(), mark.sizes.get("progress.csv", 0)))
        for file in event_files(folder):
            if file.name in mark.sizes:
                os.truncate(file, min(mark.sizes[file.name], file.stat().st_size))
            else:
                file.unlink()
        self._open(episodes, faults, progress)

    def episode(self, step: int, replica: int, score: float, outcome: Outcome) -> None:
        line = f"{step},{replica},{self._workers[replica]},{score},{outcome.length}"
        wrapped = f",{outcome.wrapped_reward}" if "wrapped_reward" in self._episode_columns else ""
        agent = "" if outcome.agent is None else as_lines([("", printable(outcome.agent))]).removesuffix("\n")
        self._episodes.write(f"{line}{wrapped}{agent}{self._empty_cells}\n")

    def fault(self, step: int, fault: Fault) -> None:
        self._faults.write(as_lines([(step, *fault)]))

    def restate_scores(self, own: float | None) -> None:
        """The scores so far were the wrappers' totals. They move to the columns for those, and `own` fills in."""
        self.close()
        episodes, faults, progress = self._read()
        episodes.rewrite(episodes.moved({"reward": "wrapped_reward"}, own))
        progress.rewrite(progress.moved(WRAPPED_KEYS, own))
        for file in event_files(self._folder):
            overwrite_scalars(file, WRAPPED_KEYS, own)
        self._open(episodes, faults, progress)

    def record_now(self, step: int, values: dict[str, float]) -> None:
        """Leaves what the algorithm has recorded for its own next row."""
        for writer in self.logger.output_formats:
            writer.write(values, dict.fromkeys(values, ("",)), step)

    def record_late(self, step: int, scored_at: int, values: dict[str, float]) -> None:
        """An evaluation of the policy as it was at `scored_at`. Two that end at one step get a row each."""
        if self._progress.last.get(SCORED_AT_KEY) not in (None, ""):
            self._progress.last = {}
        self.record_now(step, values | {SCORED_AT_KEY: scored_at})

    def end(self, model: BaseAlgorithm) -> None:
        """Make sure that the last step has a row, with the figures of the last update if it has none yet."""
        row = self._progress.last
        # An evaluation that has ended late may have made the row.
        is_scores_alone = row.get(SCORED_AT_KEY) not in (None, "") and row.get("time/fps") in (None, "")
        if row.get(STEP_KEY) != model.num_timesteps or (is_scores_alone and model.start_time):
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
            file.name: file.stat().st_size for file in event_files(self._folder)
        }

    def close(self) -> None:
        for closable in (self._episodes, self._faults, self._progress, self._board):
            # On a full disk this fails too, and must not hide the first failure.
            with contextlib.suppress(OSError):
                closable.close()

    def _read(self) -> tuple[Table, Table, Table]:
        return (
            Table(self._folder / "episodes.csv", self._episode_columns),
            Table(self._folder / "faults.csv", FAULT_COLUMNS),
            Table(self._folder / "progress.csv", [STEP_KEY]),
        )

    def _open(self, episodes: Table, faults: Table, progress: Table) -> None:
        # For the columns that somebody has added.
        self._empty_cells = "," * (len(episodes.columns) - len(self._episode_columns))
        self._episodes, self._faults = (
            table.path.open("a", encoding="utf-8", newline="") for table in (episodes, faults)
        )
        self._progress, self._board = ProgressCsv(progress), TensorBoard(str(self._folder))
        self.logger.output_formats = [self._progress, self._board, *self._screen]
