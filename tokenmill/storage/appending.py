"""A local file that grows at its end, and that a later run can take up where a checkpoint says."""

from collections.abc import Callable
from pathlib import Path

import xxhash

from .store import CHUNK_BYTES
from .syncing import start_sync

SYNC_STEP_BYTES = 1 << 25


class GrowingFile:
    """It keeps a quick digest of all that follows its header."""

    def __init__(
        self, path: Path, size: int, *, header_bytes: int = 0, on_data: Callable[[memoryview], None] | None = None
    ) -> None:
        """Anything past `size` bytes after the header is cut off. `on_data` gets those bytes, and all that follow."""
        path.parent.mkdir(exist_ok=True)
        path.touch()
        self.size = 0
        self._file = path.open("r+b")
        self._digest = xxhash.xxh3_64()
        self._on_data = on_data
        self._synced_bytes = 0
        self._file.truncate(header_bytes + size)
        self._file.seek(header_bytes)
        while chunk := self._file.read(CHUNK_BYTES):
            self._note(memoryview(chunk))

    def append(self, data: memoryview) -> None:
        self._note(data)
        self._file.write(data)
        if self.size > self._synced_bytes + SYNC_STEP_BYTES:
            start_sync(self._file, self._synced_bytes)
            self._synced_bytes = self.size

    def _note(self, data: memoryview) -> None:
        if self._on_data:
            self._on_data(data)
        self._digest.update(data)
        self.size += data.nbytes

    def digest(self) -> str:
        """Once this returns, the file holds that much even if the process is killed."""
        self._file.flush()
        return self._digest.hexdigest()

    def write_header(self, header: bytes) -> None:
        """Last of all."""
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()

    def close(self) -> None:
        self._file.close()
