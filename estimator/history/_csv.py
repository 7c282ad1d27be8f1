"""A history as CSV: a row for each moment, and a column for each name."""

from __future__ import annotations

import csv
import io
import json
import numbers
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._table import by_moment

Columns = dict[str, dict[str, list[Any]]]

# Spreadsheets read these as text: anything else could be a formula, a number, a date or a truth.
_PLAIN_TEXT = re.compile(r"(?!(true|false)$|[a-z]{3,9}\W?\d+$)[^\W\d]", re.IGNORECASE)
_WITH_MARK = re.compile(r"[-+]?\d*([.,])\d+(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # or so it may be
_WORDS = {"true": True, "false": False, "null": None}


def _as_text(text: str) -> str:
    return text if _PLAIN_TEXT.match(text) else f"'{text}"


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value}"
    if isinstance(value, bool):  # a spreadsheet would translate the word
        return str(int(value))
    return repr(value) if isinstance(value, numbers.Real) else json.dumps(value)


def write(columns: Mapping[str, Mapping[str, list[Any]]], path: Path) -> None:
    # Without the mark, Excel takes UTF-8 for the local code page.
    encoding = "utf-8" if "".join(columns).isascii() else "utf-8-sig"
    with open(path, "w", newline="", encoding=encoding) as file:
        writer = csv.writer(file)
        writer.writerow(["epoch", "batch", *map(_as_text, columns)])
        for epoch, batch, values in by_moment(columns):
            cells = (_cell(values[name]) if name in values else "" for name in columns)
            writer.writerow([epoch, batch, *cells])


class _Ambiguous(ValueError):
    pass


def _decimal_marks(cells: Iterable[str], delimiter: str) -> set[str]:
    """Those of the numbers that can be read in only one way, or else the delimiter's usual one."""
    numbers = (_WITH_MARK.fullmatch(cell) for cell in cells if not _GROUPED.fullmatch(cell))
    return {match[1] for match in numbers if match} or {"," if delimiter == ";" else "."}


def _value(cell: str, marks: set[str]) -> Any:
    if cell.startswith("'"):
        return cell[1:]
    if cell.startswith(("[", "{")):
        return json.loads(cell)
    if cell.lower() in _WORDS:
        return _WORDS[cell.lower()]
    if (grouped := _GROUPED.fullmatch(cell)) and marks != {grouped[1]}:
        raise _Ambiguous(
            f"{cell} could be a fraction or {cell.replace(grouped[1], '')}, as this file has "
            "another decimal mark. Save it without separators of thousands."
        )
    return float(cell.replace(",", "."))


def _whole(cell: str) -> int:
    if not (match := re.fullmatch(r"(\d+)([.,]0{1,2})?", cell)):  # 1.000 could be a thousand
        raise ValueError(cell)
    return int(match[1])


def _rows(text: str, path: Path) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The delimiter, the header, and the numbered rows below it."""
    for delimiter in ",;\t|":
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        with suppress(csv.Error):
            for _, header in rows:
                if {"epoch", "batch"} <= {cell.lower() for cell in header}:
                    return delimiter, header, [x for x in rows if any(x[1]) and x[1] != header]
    raise ValueError(f"{path} has no header with the columns epoch and batch, or is not a CSV.")


def _is_note(cells: list[str]) -> bool:
    """Whether this is a column of remarks that someone has added."""
    is_value = re.compile(r"\d|^['[{]|^([-+]?(nan|inf|infinity)|true|false|null)$", re.IGNORECASE)
    return any(cells) and not any(map(is_value.search, cells))


def read(path: Path) -> Columns:
    from bs4 import UnicodeDammit  # here, as it is slow to import

    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"])
    if not (decoded.original_encoding or "utf").startswith(("utf", "cp1252")):  # it has guessed
        raise ValueError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    delimiter, header, rows = _rows(decoded.unicode_markup or "", path)
    when = [[cell.lower() for cell in header].index(name) for name in ("epoch", "batch")]
    names = {i: name.removeprefix("'") for i, name in enumerate(header) if name and i not in when}
    notes = {i for i in names if _is_note([row[i] for _, row in rows if i < len(row)])}
    columns: Columns = {
        names[i]: {"values": [], "epochs": [], "batches": []} for i in names if i not in notes
    }
    if len(columns) < len(names) - len(notes):
        raise ValueError(f"{path} has two columns of one name. Rename one of them.")
    marks = _decimal_marks((cell for _, row in rows for cell in row), delimiter)
    for line, row in rows:
        try:
            epoch, batch = (_whole(row[index]) for index in when)
            for index, cell in enumerate(row):
                if cell and index not in (*when, *notes):
                    column = columns[names[index]]
                    column["values"].append(_value(cell, marks))
                    column["epochs"].append(epoch)
                    column["batches"].append(batch)
        except _Ambiguous as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        except (ValueError, LookupError):
            raise ValueError(
                f"{path}, line {line}: {delimiter.join(row)!r} must have a whole epoch and batch, "
                "and a plain number or nothing under each name. Correct or remove it."
            ) from None
    return columns
