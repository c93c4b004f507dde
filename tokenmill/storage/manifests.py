"""A manifest lists an output: `training.json` beside a tokenizer, and `meta.json` beside token files.

A manifest lists its stage's files with their checksums, and is put in place last. Every released version must
keep opening, so a field is never removed or renamed, and a new one has a default.
"""

import gzip
import hashlib
import json
import re
from typing import Any, ClassVar, Literal, Self

import msgspec

from .store import Store, is_inside

REPORT_FILES = ("report.json", "report.html")
COUNTS_FOLDER = "word_counts"
COUNTS_FILE = re.compile(r"counts-[0-9a-f]{12}-[0-9a-f]{20}\.parquet")
SWEEP_FOLDER = "sweep"
SPLITS = ("train", "val")
OnOverlong = Literal["split", "truncate", "drop", "error"]
FORMAT_VERSION = 1
MAX_LISTED_INPUTS = 200  # more go in a file of their own, so that a manifest stays small


class ListedFile(msgspec.Struct):
    path: str
    sha256: str


class Manifest(msgspec.Struct):
    """These are the fields that the manifests of both stages have."""

    file_name: ClassVar[str]
    stage: ClassVar[str]

    format_version: int = FORMAT_VERSION
    fingerprint: str = ""  # of the inputs and the spec
    settings: dict[str, Any] = {}  # the arguments that affect the result
    inputs: dict[str, str] = {}  # a digest of each input's stamp, by its name; `read_inputs` gives them
    inputs_file: ListedFile | None = None  # which holds `inputs` where they are many

    @classmethod
    def read(cls, folder: Store) -> Self | None:
        """Return None if the folder has no such file, or one that is damaged or not ours."""
        try:
            return msgspec.convert(folder.read_json(cls.file_name), cls)
        except (msgspec.ValidationError, UnicodeError):
            return None

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def record_inputs(self, inputs: dict[str, str], staging: Store) -> None:
        """Store the inputs' digests in the manifest, or if they are many in a staged file that it lists."""
        if len(inputs) <= MAX_LISTED_INPUTS:
            self.inputs = inputs
            return
        data = gzip.compress(json.dumps(inputs).encode(), compresslevel=1, mtime=0)
        self.inputs_file = ListedFile(f".{self.stage}-inputs.json.gz", hashlib.sha256(data).hexdigest())
        staging.write_bytes(self.inputs_file.path, data)

    def read_inputs(self, folder: Store) -> dict[str, str] | None:
        """Return what `record_inputs` stored, or None if its file is missing or damaged."""
        listed = self.inputs_file
        if listed is None:
            return self.inputs
        data = folder.read_bytes(listed.path) if is_inside(listed.path) and folder.is_file(listed.path) else b""
        return json.loads(gzip.decompress(data)) if hashlib.sha256(data).hexdigest() == listed.sha256 else None

    def checksums(self) -> dict[str, str]:
        """Return the SHA-256 of each file, by its name. A name that leads out of the folder is left out."""
        inputs = {self.inputs_file.path: self.inputs_file.sha256} if self.inputs_file else {}
        return {name: digest for name, digest in (self._listed() | inputs).items() if is_inside(name)}

    def _listed(self) -> dict[str, str]:
        raise NotImplementedError


class TrainedSource(msgspec.Struct, kw_only=True):
    """This holds what training read of one source."""

    documents: int
    bytes: int
    share: float
    budget_bytes: int | None
    held_out_documents: int
    shortened_documents: int
    has_newlines: bool
    files: dict[str, int]  # how many of each type
    skipped: dict[str, int]
    repaired_documents: int = 0
    inputs: list[str]  # tell validation whether training read a file, under whatever path
    val_fraction: int | float


class BaseTokenizer(msgspec.Struct):
    """This identifies the tokenizer that training started from."""

    vocab_size: int
    sha256: str


class TrainingManifest(Manifest, kw_only=True):
    """This is training.json."""

    file_name: ClassVar[str] = "training.json"
    stage: ClassVar[str] = "train"

    vocab_size: int
    engine: str
    base: BaseTokenizer | None  # that was extended
    sources: dict[str, TrainedSource]
    arguments: dict[str, Any]  # as given, so that the file can drive a script
    vocabulary: dict[str, Any]  # the same with every default filled in
    files: dict[str, str]

    def _listed(self) -> dict[str, str]:
        return self.files


class ListedShard(msgspec.Struct, kw_only=True, omit_defaults=True):
    """This is one file of ids. Its companions are its index, its mask and the like."""

    path: str
    num_tokens: int
    num_documents: int
    num_rows: int | None = None  # where the documents are packed
    sha256: str = ""
    companions: list[ListedFile] = msgspec.field(default_factory=lambda: [])  # noqa: PIE807, or it is omitted


class ListedSplit(msgspec.Struct, kw_only=True):
    num_tokens: int
    num_documents: int
    files: list[ListedShard]

    @classmethod
    def of(cls, shards: list[ListedShard]) -> Self:
        return cls(
            num_tokens=sum(shard.num_tokens for shard in shards),
            num_documents=sum(shard.num_documents for shard in shards),
            files=shards,
        )


class Delimiters(msgspec.Struct, frozen=True):
    """These are the ids that stand around each document."""

    before: int | None = None
    after: int | None = None

    @property
    def count(self) -> int:
        return (self.before is not None) + (self.after is not None)


class Amount(msgspec.Struct):
    documents: int = 0
    bytes: int = 0
    tokens: int = 0  # delimiters included


class Overlong(msgspec.Struct, kw_only=True):
    """These are documents that were longer than a packed row.

    Each piece of a split one counts as a document elsewhere.
    """

    action: OnOverlong
    split: int = 0
    truncated: int = 0
    dropped: int = 0  # also those of which truncation would leave nothing to learn
    lost_tokens: int = 0


class Selection(msgspec.Struct, kw_only=True):
    """A selection says which of a source's documents go to each split. Validation chooses them again by it."""

    epochs: float = 1
    held_out_by: Literal["hash", "name"] | None = None  # None in files from the first release
    # A split takes documents until it has its quota of tokens, and passes over any that would take it past its limit.
    train_quota: int | None = None
    val_quota: int | None = None
    train_limit: int | None = None
    val_limit: int | None = None
    # Each document has a seeded place in each epoch: 0 to 1 in the first, and so on.
    # A sample has those between its first edge and its second, between its third and its fourth, and so on.
    train_sample: list[float] | None = None
    val_sample: list[float] | None = None
    # A sample of a large source is drawn from this many of its chunks, and from this many tokens of each.
    sampled_chunks: int | None = None
    sampled_chunk_tokens: int | None = None
    reads_whole: bool = False  # even once the quotas are met, so that the rest is counted


class EncodedSource(Selection, kw_only=True):
    """This holds what became of one source."""

    documents: int = 0  # this and the next two are of both splits together
    bytes: int = 0
    tokens: int = 0
    train: Amount
    val: Amount
    val_surplus: Amount  # held out, but past val_tokens
    files: dict[str, int]
    skipped: dict[str, int]  # as it was read
    left_out: dict[str, int] | None = None  # the documents that later steps left out, by the reason
    repaired_documents: int = 0
    bytes_without_token: int = 0
    unknown_tokens: int = 0
    special_tokens_as_text: int = 0
    duplicates: int = 0
    is_conversations: bool = False
    emptied_turns: int = 0  # only in the files of releases that did not refuse such turns
    overlong: Overlong | None = None  # where the documents are packed
    max_documents: int | None = None

    @property
    def cut_documents(self) -> int:
        """This many documents were split or truncated to fit a packed row."""
        return self.overlong.split + self.overlong.truncated if self.overlong else 0


class Budget(msgspec.Struct):
    """These are the tokens that each split is to have, where that is limited."""

    train_tokens: int | None = None
    val_tokens: int | None = None
    allow_short_corpus: bool = False
    take_first: bool = False


class Packing(msgspec.Struct):
    """This says how documents are packed into rows."""

    length: int
    pad_id: int = 0  # for whoever pads the rows
    overlong_text: OnOverlong = "split"
    overlong_conversations: OnOverlong = "drop"

    def on_overlong(self, *, is_conversations: bool) -> OnOverlong:
        return self.overlong_conversations if is_conversations else self.overlong_text


class EvaluationSet(msgspec.Struct):
    """This is one set of evaluation data, and the training documents that were left out for overlapping with it."""

    items: int = 0
    short_items: int = 0  # with no text that is long enough to match
    matched_items: int = 0
    documents: int = 0


class TokenManifest(Manifest, kw_only=True):
    """This is meta.json. Reading the ids takes only `format`, `dtype` and `splits`, so the rest may be missing.

    Down to `tokenizer_files`, it is the *spec*: all that decides the token files, beside the corpus. Encoding starts
    from a manifest that has only those fields, and validation encodes the corpus again by the stored one.
    """

    file_name: ClassVar[str] = "meta.json"
    stage: ClassVar[str] = "encode"

    format: str
    dtype: str
    vocab_size: int = 0
    eos_id: int | None = None
    bos_id: int | None = None
    delimiters: Delimiters = Delimiters()
    parse_special_tokens: bool = False
    val_fraction: float | None = None  # None where every source names its held-out data
    split_seed: int = 0
    shuffle_seed: int | None = None
    budget: Budget | None = None  # None in files from the first release, which did not record it
    deduplicate: bool = False
    decontaminate_words: int | None = None
    shard_tokens: int | None = None
    loss_on: Literal["assistant", "each_assistant", "last_assistant", "all"] | None = None  # None for only text
    packing: Packing | None = None
    tokenizer_sha256: str = ""
    tokenizer_files: list[ListedFile] = []
    origins: ListedFile | None = None
    other_files: list[ListedFile] = []  # for `deduplicate` and `decontaminate`
    decontamination: dict[str, EvaluationSet] = {}
    appended_after: list[int] = []  # how many of the inputs the output held before each `append`
    sources: dict[str, EncodedSource] = {}
    splits: dict[str, ListedSplit]

    @property
    def has_mask(self) -> bool:
        return self.loss_on not in (None, "all")

    @property
    def shards(self) -> list[ListedShard]:
        return [shard for split in self.splits.values() for shard in split.files]

    def _listed(self) -> dict[str, str]:
        companions = [companion for shard in self.shards for companion in shard.companions]
        files: list[ListedShard | ListedFile] = [*self.shards, *companions, *self.tokenizer_files, *self.other_files]
        if self.origins:
            files.append(self.origins)
        return {file.path: file.sha256 for file in files}


def written_files(folder: Store) -> set[str]:
    """Return the names of all that tokenmill has written in a folder, by the manifests there."""
    names: set[str] = set()
    for kind in (TrainingManifest, TokenManifest):
        if manifest := kind.read(folder):
            names |= {kind.file_name, *manifest.checksums(), *REPORT_FILES}
    return names


def own_reports(folder: Store) -> list[str]:
    """Return the names of the report's files in a folder, leaving out any that tokenmill did not write."""
    data, page = REPORT_FILES
    is_ours = {
        data: {"format_version", "checks"} <= (folder.read_json(data) or {}).keys(),
        page: folder.is_file(page) and b'<meta name="generator" content="tokenmill' in folder.read_bytes(page),
    }
    return [name for name in REPORT_FILES if is_ours[name]]
