"""Write one shard of any format."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..kernels.ragged import Ragged
from ..storage.files import sha256_of, start_sync
from .bare import INDEX_DTYPE, BinFormat, Shard

SYNC_STEP_BYTES = 1 << 25


def write_shard(
    kind: BinFormat,
    planned: Shard,
    batches: Iterable[Ragged],
    folder: Path,
    tokenizer_name: str,
    *,
    hash_aside: bool = False,
) -> dict[str, Any]:
    """Returns the shard's entry in meta.json. `planned.num_tokens` matters only to a format with a header.

    With `hash_aside`, a second thread takes the checksum while this one writes.
    """
    path, header = planned.path, kind.header(planned.dtype, planned.num_tokens)
    digest, ends_path = hashlib.sha256(header), path.with_name(f"{path.name}.ends")
    num_tokens = num_documents = syncing = 0
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as ids, ends_path.open("wb") as ends, ThreadPoolExecutor(1) as aside:
        ids.write(header)
        for documents in batches:
            hashing = aside.submit(digest.update, documents.values.data) if hash_aside else None
            ids.write(documents.values.data)
            if hashing:
                hashing.result()
            else:
                digest.update(documents.values.data)
            ends.write((documents.offsets[1:] + num_tokens).astype(INDEX_DTYPE).data)
            num_tokens, num_documents = num_tokens + len(documents.values), num_documents + len(documents)
            if ids.tell() > syncing + SYNC_STEP_BYTES:
                start_sync(ids, syncing)
                syncing = ids.tell()
    kind.write_companions(Shard(path, planned.dtype, num_tokens, num_documents), ends_path, tokenizer_name)
    return {
        "path": path.relative_to(folder).as_posix(),
        "num_tokens": num_tokens,
        "num_documents": num_documents,
        "sha256": digest.hexdigest(),
        "companions": [listed(companion, folder) for companion in kind.companions(path)],
    }


def listed(path: Path, folder: Path) -> dict[str, str]:
    return {"path": path.relative_to(folder).as_posix(), "sha256": sha256_of(path)}
