"""From a file's bytes to its JSON records, however the file was saved."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from planlens.errors import PlanlensError, warn

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except FileNotFoundError:
        raise PlanlensError(f"{path}: no such file") from None
    except IsADirectoryError:
        raise PlanlensError(f"{path} is a folder: name the files in it, such as {path}/*.json") from None
    except (OSError, EOFError, zlib.error) as error:
        raise PlanlensError(f"{path} cannot be read: {error}") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        # Not final: a crash can cut the last character in half, and the last record is then reported.
        text = decoder.decode(data, final=False)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PlanlensError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level JSON value with its line: one document, JSON Lines, or documents in a row."""
    decoder, at, line, counted, records = json.JSONDecoder(), 0, 1, 0, 0
    while (at := _BETWEEN_RECORDS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            record, at = decoder.raw_decode(text, at)
        except RecursionError:
            raise PlanlensError(f"{path}, line {line}: the JSON is nested too deeply for a log") from None
        except ValueError as error:
            rest = text[at:].rstrip()
            if records and "\n" not in rest and _is_cut_off(rest):
                warn(f"{path}, line {line}: the last line is cut off and was left out")
                return
            start = f", in the record that starts on line {line}" if getattr(error, "lineno", line) > line else ""
            raise PlanlensError(f"{path}: not valid JSON: {error}{start}. Mend or remove it") from None
        records += 1
        yield line, record


def _is_cut_off(line: str) -> bool:
    """Whether the line opens a record and never closes it, rather than being damaged some other way."""
    bare = re.sub(r'"(?:[^"\\]|\\.)*+(?:"|\\?\Z)', "", line)
    return line[0] in "{[" and bare.count("{") + bare.count("[") > bare.count("}") + bare.count("]")
