"""What a user of each peer would write. It runs in the peers' environment: `peer_jobs.py JOB ARGUMENT ...`.

Each job returns what it made, or a digest of it, for comparing with ours.
"""

import hashlib
import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

EOS = "<|endoftext|>"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _texts(files: Sequence[str]) -> Iterator[str]:
    for path in files:
        with open(path, "rb") as file:
            yield from (text for line in file if (text := json.loads(line)["text"]).strip())


def _learned(tokens: Sequence[bytes]) -> list[str]:
    return [token.hex() for token in tokens if len(token) > 1 and token != EOS.encode()]


def train_gigabpe(size: str, output: str, *plain_text_files: str) -> None:
    import gigabpe

    gigabpe.train_tokenizer(list(plain_text_files), int(size), output, pretokenizer="bytelevel", special_tokens=[EOS])


def train_gigatoken(size: str, *files: str) -> list[str]:
    import gigatoken

    vocab = gigatoken.train_bpe(gigatoken.JsonlFileSource(list(files)), int(size), [EOS])[0]
    return _learned([vocab[token_id] for token_id in sorted(vocab)])


def train_ffbpe(size: str, *files: str) -> list[str]:
    import ffbpe

    vocab = ffbpe.train_bpe(_texts(files), vocab_size=int(size), special_tokens=[EOS]).vocab
    return _learned(sorted(vocab, key=vocab.get))


def train_rustbpe(size: str, *files: str) -> list[str]:
    import rustbpe

    tokenizer = rustbpe.Tokenizer()
    tokenizer.train_from_iterator(_texts(files), int(size) - 1, pattern=GPT2_PATTERN)
    return _learned([bytes(token) for token, _ in tokenizer.get_mergeable_ranks()])


def encode_gigatoken(tokenizer: str, output: str, *files: str) -> None:
    """The whole job but for an index, a checksum and a sync. EOS is id 0."""
    import awkward
    import gigatoken
    import numpy as np

    is_parquet = files[0].endswith(".parquet")
    source = gigatoken.ParquetFileSource(list(files), "text") if is_parquet else gigatoken.JsonlFileSource(list(files))
    rows = gigatoken.Tokenizer(tokenizer).encode_files(source)
    ids = awkward.to_numpy(awkward.flatten(rows)).astype(np.uint16)
    np.insert(ids, np.cumsum(awkward.to_numpy(awkward.num(rows))), 0).tofile(output)


def encode_gigatoken_bare(tokenizer: str, output: str, *files: str) -> None:
    """The same for any vocabulary, with no EOS."""
    import awkward
    import gigatoken

    encoder = gigatoken.Tokenizer(tokenizer)
    ids = awkward.to_numpy(awkward.flatten(encoder.encode_files(gigatoken.JsonlFileSource(list(files)))))
    ids.astype("<u2" if encoder.vocab_size <= 2**16 else "<u4", copy=False).tofile(output)


def _batch_call(tool: str, tokenizer: str) -> Callable[[list[str]], Any]:
    """Each tool's fastest way from a list of str to a flat array of ids."""
    import numpy as np

    if tool == "tokenmill":
        import tokenmill

        ours = tokenmill.Tokenizer.from_pretrained(tokenizer, parse_special_tokens=True)
        return lambda texts: ours.encode_batch(texts).values.to_numpy()
    if tool == "gigatoken":
        import awkward
        import gigatoken

        encoder = gigatoken.Tokenizer(tokenizer)
        return lambda texts: awkward.to_numpy(awkward.flatten(encoder.encode_batch(texts, parallel=False)))
    encoder = importlib.import_module(tool).Tokenizer.from_file(tokenizer)
    return lambda texts: np.frombuffer(encoder.encode_batch_flat(texts)[0], np.uint32)


def _digest(ids: Any) -> str:
    return hashlib.sha256(ids.astype("<u4").data).hexdigest()


def try_peers(tokenizer: str, *files: str) -> dict[str, str]:
    """A digest of the ids from each peer that takes the tokenizer."""
    digests = {}
    for tool in ("gigatoken", "fastokens", "snaptokens"):
        try:
            digests[tool] = _digest(_batch_call(tool, tokenizer)(list(_texts(files))))
        except (ImportError, KeyboardInterrupt):
            raise
        except BaseException as error:  # a refusal may be a Rust panic
            print(f"{tool}: {error}", file=sys.stderr)
    return digests


def time_batch(tool: str, tokenizer: str, *files: str) -> dict[str, Any]:
    """MB/s on one core, for text that the tool has not met, and then for the same again."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    encode = _batch_call(tool, tokenizer)
    encode(["a"])
    answer: dict[str, Any] = {}
    for cache in ("cold", "warm"):
        texts = list(_texts(files))  # anew, since a str keeps its UTF-8 once a tool has asked for it
        started = time.process_time()
        ids = encode(texts)
        seconds = time.process_time() - started
        answer[cache] = sum(len(text.encode()) for text in texts) / 1e6 / seconds
    return answer | {"ids": _digest(ids)}


if __name__ == "__main__":
    print(f"\n{json.dumps(globals()[sys.argv[1]](*sys.argv[2:]))}")
