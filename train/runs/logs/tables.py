"""The CSV files of a run, which people open and save again."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ....envs.errors import GymwireError
from ..folder import replacing

Row = list[str]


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


class Table:
    """A file whose first column is a step count. It may have millions of rows, so they are never all in memory.

    Its `columns` are those asked for, and then any others that the file has. A missing file has no rows.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self._header = next(self._lines(), list(columns))
        if columns[0] not in self._header:
            raise self._unreadable(f"its first line has no column {columns[0]} between commas")
        self.columns = list(dict.fromkeys([*columns, *filter(None, self._header)]))

    def check(self) -> None:
        """Raise now what a `rewrite` would raise halfway."""
        for row in self.rows():
            self.step_of(row)

    def rows(self) -> Iterator[Row]:
        places = [self._header.index(name) if name in self._header else None for name in self.columns]
        is_in_order = self._header == self.columns
        lines: Iterator[Row] = itertools.chain(itertools.islice(self._lines(), 1, None), [[]])
        for line, following in itertools.pairwise(lines):
            if len(line) == len(places) and is_in_order:
                yield line
            # A kill may have left half a line.
            elif following or len(line) >= len(self._header):
                yield ["" if at is None or at >= len(line) else line[at] for at in places]

    def step_of(self, row: Row) -> int:
        try:
            return int(float(row[0]))
        except ValueError, OverflowError:
            raise self._unreadable(f"a row has {row[0]!r} for its {self.columns[0]}") from None

    def moved(self, targets: Mapping[str, str], filler: float | None) -> Iterator[Row]:
        """The rows with each column's value in its target, unless that has one, and the filler in its place."""
        present = [source for source in targets if source in self.columns]
        self.columns += [targets[source] for source in present if targets[source] not in self.columns]
        pairs = [(self.columns.index(source), self.columns.index(targets[source])) for source in present]

        def move(row: Row) -> Row:
            for source, target in pairs:
                if row[source]:
                    row[target], row[source] = row[target] or row[source], "" if filler is None else str(filler)
            return row

        return map(move, self.rows())

    def rewrite(self, rows: Iterable[Row]) -> None:
        """Replace the file, in the one form that rows can be appended to."""
        with replacing(self.path) as file:
            text = io.TextIOWrapper(file, "utf-8", newline="")
            csv.writer(text, lineterminator="\n").writerows(itertools.chain([self.columns], rows))
            text.detach()
        self._header = list(self.columns)

    def _lines(self) -> Iterator[Row]:
        if self.path.exists():
            csv.field_size_limit(2**31 - 1)
            # A kill may have cut the last character in two.
            with self.path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                yield from filter(any, csv.reader(file))

    def _unreadable(self, reason: str) -> GymwireError:
        return GymwireError(
            f"Cannot continue {self.path}: {reason}. Save it as comma-separated UTF-8, or move it away."
        )
