"""The CSV files of a run, which people open and save again."""

import contextlib
import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...envs.errors import GymwireError
from .folder import write_text

Row = dict[str, Any]


def as_lines(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe."""
    if not (isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))):
        return cell
    with contextlib.suppress(ValueError):
        float(cell)
        return cell
    return f"'{cell}"


@dataclass
class Table:
    """A whole file in memory. Its first column is a step count."""

    path: Path
    columns: list[str]
    rows: list[Row]

    @classmethod
    def read(cls, path: Path, columns: Sequence[str]) -> "Table":
        """With these columns first, and then any others that the file has. A missing file has no rows."""
        csv.field_size_limit(2**31 - 1)
        try:
            text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        except UnicodeDecodeError as error:
            # A kill may have cut the last character in two.
            if error.reason != "unexpected end of data":
                raise _unreadable(path, "it is not UTF-8") from None
            text = error.object[: error.start].decode("utf-8-sig")
        header, *lines = [line for line in csv.reader(io.StringIO(text, newline="")) if any(line)] or [list(columns)]
        if columns[0] not in header:
            raise _unreadable(path, f"its first line has no column {columns[0]} between commas")
        # A kill may also have left half a line.
        if lines and len(lines[-1]) < len(header) and not text.endswith(("\n", "\r")):
            lines.pop()
        table = cls(path, list(dict.fromkeys([*columns, *filter(None, header)])), [])
        table.rows = [dict(zip(header, line, strict=False)) for line in lines]
        for row in table.rows:
            table.step_of(row)
        return table

    def step_of(self, row: Row) -> int:
        try:
            return int(float(row.get(self.columns[0], "")))
        except (ValueError, OverflowError):
            raise _unreadable(self.path, f"a row has {row.get(self.columns[0])!r} for its {self.columns[0]}") from None

    def move(self, source: str, target: str, filler: Any) -> None:
        """Each value of one column goes to another, unless that has one, and the filler takes its place."""
        for row in self.rows:
            if row.get(source):
                row[target], row[source] = row.get(target) or row[source], filler
        if target not in self.columns and any(target in row for row in self.rows):
            self.columns.append(target)

    def lines(self, rows: Iterable[Row]) -> str:
        return as_lines(map(row.get, self.columns) for row in rows)

    def write(self) -> None:
        write_text(self.path, as_lines([self.columns]) + self.lines(self.rows))


def _unreadable(path: Path, reason: str) -> GymwireError:
    return GymwireError(f"Cannot continue {path}: {reason}. Save it as comma-separated UTF-8, or move it away.")
