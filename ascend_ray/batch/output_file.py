"""The results, one whole row at a time. The file is also the only record of what has been done."""

import fcntl
import os
import time
from array import array
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ascend_ray.errors import UserError

FORMAT_VERSION = 1
_ID_PREFIX = "batch_req_"
_SYNC_PERIOD_S = 5.0
_BLOCK_LINES = 512


class _Row(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=rf"^{_ID_PREFIX}[0-9a-f]{{16}}$")]
    line: Annotated[int, msgspec.Meta(ge=1, le=2**31)]
    format_version: int


def row_id(digest: int) -> str:
    return f"{_ID_PREFIX}{digest:016x}"


class OutputFile:
    """Keeps 8 bytes for each line of the input."""

    def __init__(self, path: Path) -> None:
        self._path, self._synced_at = path, time.monotonic()
        self._digests: dict[int, array[int]] = {}  # in blocks, since a damaged row may name any line
        self.rows = 0
        try:
            if path.exists() and not path.is_file():
                raise UserError(f"{path} is not a file, so a run could not be resumed from it")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to {path}") from None
        except OSError as error:
            raise UserError(f"cannot write to {path}: {error.strerror}") from None
        self._recover()

    def digest_of(self, line: int) -> int:
        """0 unless that line has a result."""
        block, place = divmod(line, _BLOCK_LINES)
        return self._digests[block][place] if block in self._digests else 0

    def append(self, line: int, digest: int, fields: dict[str, Any]) -> None:
        row = {"id": row_id(digest), **fields, "line": line, "format_version": FORMAT_VERSION}
        try:
            self._file.write(msgspec.json.encode(row) + b"\n")
            self._file.flush()
            if time.monotonic() - self._synced_at > _SYNC_PERIOD_S:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        except OSError as error:
            raise UserError(f"cannot write to {self._path}: {error.strerror}") from None

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _recover(self) -> None:
        self._file.seek(0)
        end = 0
        for number, data in enumerate(self._file, 1):
            if text := data.removeprefix(b"\xef\xbb\xbf").strip():
                try:
                    row = msgspec.json.decode(text, type=_Row)
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    opening = f'{{"id":"{_ID_PREFIX}'.encode()
                    if data.endswith(b"\n") or not opening.startswith(text[: len(opening)]):
                        raise UserError(
                            f"{self._path}, line {number}, is not one of our results; name a new file"
                        ) from None
                    self._file.truncate(end)  # a kill cut this row short
                    return
                self._remember(row)
            end += len(data)
            if not data.endswith(b"\n"):
                self._file.write(b"\n")
                self._file.flush()

    def _remember(self, row: _Row) -> None:
        if row.format_version > FORMAT_VERSION:
            raise UserError(f"{self._path} was written by a later release of ascend-ray")
        block, place = divmod(row.line, _BLOCK_LINES)
        if block not in self._digests:
            self._digests[block] = array("Q", bytes(8 * _BLOCK_LINES))
        self.rows += not self._digests[block][place]
        self._digests[block][place] = int(row.id.removeprefix(_ID_PREFIX), 16)
