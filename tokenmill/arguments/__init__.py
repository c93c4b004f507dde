"""Each script has one dataclass here. Creating one checks types, ranges and conflicts.

A field whose default depends on other fields is None while unset, and its help names the default.
The docstring of a dataclass here is the title of its section in `--help`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..storage.locations import local_path, locate
from .checks import Texts, check_types, option, require, require_range
from .data import DataArguments, names_held_out, resolve_sources
from .new_tokenizer import VocabularyArguments, check_vocabulary

DEFAULT_OVERLAP_WORDS = 13  # as for GPT-3
_COMMON = ("train_file", "dataset_name", "text_column", "val_fraction", "output_dir", "overwrite_output_dir")


@dataclass(kw_only=True)
class RunArguments(DataArguments):
    """Where and how to run"""

    # Fields that the script has no use for. They may come from a shared JSON file or dict, but not as flags.
    unused: ClassVar[tuple[str, ...]] = ()
    common: ClassVar[tuple[str, ...]] = ()  # the fields that most people need, with which --help starts

    output_dir: str = option(".", "The folder or URL for the tokenizer, the token files and the report.")
    tokenizer_name: str | None = option(
        None, "The tokenizer to encode with or validate: a folder, a file, a URL or a Hub id. (default: output_dir)"
    )
    tokens_dir: str | None = option(None, "The folder or URL of the token files. (default: output_dir/tokens)")
    work_dir: str | None = option(
        None, "The folder for scratch and resume files. (default: beside the output; for a URL, the user's cache)"
    )
    engine: Literal["auto", "native", "tokenizers"] = option(
        "auto", "'auto' uses the native kernels wherever they apply, else the tokenizers library. Results are the same."
    )
    num_workers: int | None = option(None, "The cores to use; under a launcher, for each rank. (default: all usable)")
    executor: Literal["auto", "local", "accelerate", "ray"] = option(
        "auto",
        "Where work runs. 'auto' is accelerate for a script under a launcher, Ray with --ray_address, and else local.",
    )
    ray_address: str | None = option(
        None, "The Ray cluster to join, as HOST:PORT or 'auto'. (default: start a local Ray)"
    )
    show_progress: bool = option(True, "Show progress bars.")
    overwrite_output_dir: bool = option(False, "Replace output that was made from other inputs or arguments.")

    def __post_init__(self) -> None:
        check_types(self)
        self.check_data()
        local_path(self.cache_dir or "", "--cache_dir")
        for name in ("output_dir", "tokens_dir", "work_dir"):
            locate(getattr(self, name) or "", f"--{name}")
        require_range(self, 1, "num_workers", high=4096)
        require(
            not self.ray_address or self.executor in ("auto", "ray"),
            f"--ray_address has no use with --executor {self.executor}. Leave one of them out.",
        )


@dataclass(kw_only=True)
class TrainArguments(VocabularyArguments, RunArguments):
    """Sampling and publishing"""

    unused = ("tokenizer_name", "tokens_dir", "epochs")
    common = (*_COMMON, "vocab_size", "pre_tokenizer", "special_tokens", "max_train_bytes", "extend_tokenizer")

    max_train_bytes: int | None = option(
        None, "Train on a seeded sample of at most this many bytes of text, shared by the sources' weights."
    )
    export_tiktoken: bool = option(False, "Also write the tokenizer for tiktoken, and check it there.")
    push_to_hub: bool = option(False, "Upload the tokenizer files and a card to the Hugging Face Hub.")
    hub_model_id: str | None = option(None, "The repository to upload to. (default: output_dir's name)")
    hub_private_repo: bool | None = option(None, "Whether a new repository is private. (default: true)")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_vocabulary(self)
        require_range(self, 1, "max_train_bytes")
        require(
            not (self.export_tiktoken and self.replace_tokens),
            "--export_tiktoken needs ids in the order of their merges, which --replace_tokens breaks. Leave one out.",
        )
        if self.engine == "tokenizers":
            require(
                self.max_train_bytes or not any(source.weight for source in resolve_sources(self)),
                "--engine tokenizers cannot weigh sources with no budget to share. "
                "Pass --max_train_bytes, or remove the weights.",
            )
            for name in ("extend_tokenizer", "prune_tokenizer", "superword_fraction"):
                require(not getattr(self, name), f"--engine tokenizers has no --{name}. Pass --engine auto.")


@dataclass(kw_only=True)
class EncodeArguments(RunArguments):
    """Token files"""

    unused = ("max_document_chars",)
    common = (*_COMMON, "tokenizer_name", "messages_column", "output_format", "shuffle", "max_train_tokens")

    eos_token: str | None = option(None, "The token that ends a document. (default: the tokenizer's)")
    bos_token: str | None = option(None, "The token that begins a document. (default: the tokenizer's)")
    append_eos: bool | None = option(None, "Put EOS after each document. (default: true; llmc puts it before)")
    prepend_bos: bool | None = option(
        None, "Put BOS before each document. (default: true if the tokenizer itself does)"
    )
    parse_special_tokens: bool = option(False, "Read a special token's text inside a document as that token.")
    output_format: Literal["bin", "npy", "megatron", "llmc", "datatrove", "parquet", "olmo"] = option(
        "bin", "The token files' format."
    )
    dtype: Literal["auto", "uint16", "uint32", "int32"] = option(
        "auto", "The type of an id. 'auto' is the narrowest that the format allows for the vocabulary."
    )
    shard_tokens: int | None = option(
        None, "Start a new file after the document that brings one to this many tokens. (default: one file)"
    )
    chat_template: str | None = option(None, "A Jinja file that renders conversations. (default: the tokenizer's)")
    loss_on: Literal["assistant", "each_assistant", "last_assistant", "all"] | None = option(
        None,
        "Which tokens of a conversation are learned. 'each_assistant' makes a document for each answer, and 'all' "
        "writes no mask. (default: assistant)",
    )
    pack_length: int | None = option(None, "Pack whole documents into rows of at most this many tokens.")
    on_overlong: Literal["split", "truncate", "drop"] | None = option(
        None, "What becomes of a document over --pack_length. (default: split text, stop at a conversation)"
    )
    deduplicate: bool = option(False, "Keep only the first of equal documents.")
    decontaminate: list[str | dict[str, Any]] | None | str = option(
        None,
        "Evaluation data: files, folders, globs, or sources as JSON. Training documents that overlap it are left out.",
    )
    decontaminate_words: int | None = option(
        None, f"How many words in a row make an overlap. (default: {DEFAULT_OVERLAP_WORDS})"
    )
    append: bool = option(False, "Encode only the files that the output does not hold yet, and add them to it.")
    count_only: bool = option(False, "Print each source's documents and tokens, and write nothing.")
    shuffle: bool | None = option(
        None, "Shuffle documents across the whole corpus, by --seed. (default: true for several sources)"
    )
    max_train_tokens: int | None = option(
        None, "Stop once the train split has this many tokens, shared by the sources' weights."
    )
    val_tokens: int | None = option(None, "Stop adding to the val split once it has this many tokens.")
    take_first: bool = option(
        False, "Meet a budget with each source's first documents: draw no sample, and pass over no long one."
    )
    allow_short_corpus: bool = option(False, "Go on with a warning where the corpus cannot meet a token budget.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, "shard_tokens", "max_train_tokens", "val_tokens")
        require_range(self, 2, "decontaminate_words", high=64)
        require(
            self.decontaminate or not self.decontaminate_words,
            "--decontaminate_words has no use without --decontaminate.",
        )
        require(not (self.append and self.count_only), "--count_only counts the whole corpus. Leave out --append.")
        require_range(self, 2, "pack_length", high=1 << 24)
        require(self.pack_length or not self.on_overlong, "--on_overlong has no use without --pack_length. Pass both.")
        has_held_out = self.val_fraction != 0 or any(map(names_held_out, resolve_sources(self)))
        require(
            has_held_out or not self.val_tokens,
            "--val_tokens cannot be met with --val_fraction 0. Raise the fraction, or leave one of them out.",
        )


@dataclass(kw_only=True)
class ValidateArguments(RunArguments):
    """Validation"""

    unused = ("max_document_chars", "epochs")
    common = (*_COMMON, "tokenizer_name", "messages_column", "compare_with")

    compare_with: Texts = option(None, "Other tokenizers to measure on the same documents: folders or Hub ids.")
    max_eval_documents: int = option(1000, "Check and measure at most this many held-out documents of each source.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, "max_eval_documents")
