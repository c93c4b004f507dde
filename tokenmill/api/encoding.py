"""`encode_corpus`. The arguments are checked against the tokenizer and the format before any text is read."""

import codecs
import hashlib
import itertools
from typing import Any, TypedDict

import msgspec

from ..arguments.scripts import EncodeArguments
from ..arguments.sources import settings_of
from ..corpus.spec import Source
from ..encoding.run import EncodeJob, EncodeResult, count, encode
from ..encoding.spec import DEFAULT_VAL_FRACTION, Budget, EncodeSpec, Encoding, Layout
from ..errors import TokenmillError
from ..executors.launching import run_job
from ..formats import FORMATS
from ..storage.manifests import Delimiters, TokenManifest
from ..storage.spec import fingerprint
from ..storage.store import Store
from ..tokenizer.names import TOKENIZER_FILE
from ..tokenizer.tokenizer import Tokenizer
from .chat import chat_of, packing_of, read_chat_template
from .common import corpus_of, destination_of, output_folder, require_arguments, tokens_folder, workers_of

_Stored = TypedDict("_Stored", {"post_processor": Any}, total=False)  # noqa: UP013


def encode_corpus(arguments: EncodeArguments, *, dataset: Any = None) -> EncodeResult:
    """Encode a corpus into token files. Bad input raises `TokenmillError`.

    `dataset` takes the place of `train_file`: a `Dataset`, an `IterableDataset` or any iterable of str.
    """
    require_arguments(arguments, EncodeArguments, "encode_corpus")
    sources = corpus_of(arguments, dataset)
    run = count if arguments.count_only else encode
    return run_job(workers_of(arguments), lambda executor: run(_job_of(arguments, sources), executor))


def _job_of(arguments: EncodeArguments, sources: tuple[Source, ...]) -> EncodeJob:
    folder = tokens_folder(arguments)
    output_dir = output_folder(arguments).location
    tokenizer = Tokenizer.from_pretrained(
        arguments.tokenizer_name or output_dir,
        parse_special_tokens=arguments.parse_special_tokens,
        cache_dir=arguments.cache_dir,
        engine=arguments.engine,
        flag="--tokenizer_name",
    )
    if tokenizer.files.lie_in(folder.location) and not folder.exists(TokenManifest.file_name):
        raise TokenmillError(f"--tokens_dir {folder} is the tokenizer's own folder. Give the token files another.")
    roles = {role: token for role in ("eos_token", "bos_token") if (token := getattr(arguments, role))}
    tokenizer_files = tokenizer.copy_files(roles, read_chat_template(arguments))
    spec = _spec_of(arguments, sources, tokenizer, folder, tokenizer_files)
    tokenizer.log_engine()
    return EncodeJob(
        sources=sources,
        spec=spec,
        tokenizer=tokenizer,
        tokenizer_files=tokenizer_files,
        destination=destination_of(arguments, folder),
        output_dir=output_dir,
        settings=settings_of(arguments) | {"the tokenizer's SHA-256": tokenizer.sha256[:12]},
    )


def _spec_of(
    arguments: EncodeArguments,
    sources: tuple[Source, ...],
    tokenizer: Tokenizer,
    folder: Store,
    tokenizer_files: dict[str, bytes],
) -> EncodeSpec:
    val_fraction = arguments.val_fraction
    if val_fraction is None and not (arguments.max_train_tokens and arguments.val_tokens):
        val_fraction = DEFAULT_VAL_FRACTION
    shuffles = len(sources) > 1 if arguments.shuffle is None else arguments.shuffle
    has_text = not all(source.reading.is_conversations for source in sources)
    encoding = Encoding(
        tokenizer_sha256=tokenizer.sha256,
        parse_special_tokens=arguments.parse_special_tokens,
        dtype=FORMATS[arguments.output_format].choose_dtype(arguments.dtype, tokenizer.vocab_size).name,
        delimiters=_delimiters_of(arguments, tokenizer) if has_text else Delimiters(),
        chat=chat_of(arguments, sources, tokenizer, tokenizer_files),
        packing=packing_of(arguments, tokenizer),
        hash_seed=arguments.split_seed if val_fraction != 0 else None,
    )
    return EncodeSpec(
        encoding=encoding,
        layout=_layout_of(arguments, tokenizer, folder),
        val_fraction=val_fraction,
        split_seed=arguments.split_seed,
        budget=_budget_of(arguments, sources),
        deduplicate=arguments.deduplicate,
        epochs={source.name: source.epochs for source in sources if source.epochs not in (None, 1)},
        shuffle_seed=arguments.seed if shuffles else None,
        eos_id=_id_of("eos_token", arguments, tokenizer, needed=False),
        bos_id=_id_of("bos_token", arguments, tokenizer, needed=False),
        tokenizer_copy=fingerprint({name: hashlib.sha256(data).hexdigest() for name, data in tokenizer_files.items()}),
    )


def _layout_of(arguments: EncodeArguments, tokenizer: Tokenizer, folder: Store) -> Layout:
    kind = FORMATS[arguments.output_format]
    if kind.max_shard_tokens and (arguments.shard_tokens or 0) > kind.max_shard_tokens:
        raise TokenmillError(f"--shard_tokens must be at most {kind.max_shard_tokens:,} for {kind.name}.")
    # What a trainer can pass to AutoTokenizer. A lone JSON file will not do, but our copy's folder will.
    own_copy = str(folder if folder.is_remote else folder.path.absolute())
    loadable_name = tokenizer.name if tokenizer.folder else own_copy
    return Layout(
        format=kind.name,
        shard_tokens=arguments.shard_tokens or kind.max_shard_tokens,
        tokenizer_name=loadable_name if kind.names_tokenizer else "",
    )


def _budget_of(arguments: EncodeArguments, sources: tuple[Source, ...]) -> Budget | None:
    if not (arguments.max_train_tokens or arguments.val_tokens or (len(sources) > 1 and sources[0].weight)):
        return None
    return Budget(
        train_tokens=arguments.max_train_tokens,
        val_tokens=arguments.val_tokens,
        weights=tuple(source.weight for source in sources if source.weight),
        allow_short_corpus=arguments.allow_short_corpus,
        take_first=arguments.take_first,
    )


def _delimiters_of(arguments: EncodeArguments, tokenizer: Tokenizer) -> Delimiters:
    goes_first = FORMATS[arguments.output_format].delimiter_goes_first
    eos_first = goes_first and arguments.prepend_bos is None and not arguments.append_eos
    eos_last = not goes_first if arguments.append_eos is None else arguments.append_eos
    eos_id = _id_of("eos_token", arguments, tokenizer, needed=eos_first or eos_last)
    before = eos_id if eos_first else None
    bos_id = _id_of("bos_token", arguments, tokenizer, needed=bool(arguments.prepend_bos))
    if arguments.prepend_bos:
        before = bos_id
    elif arguments.prepend_bos is None and bos_id is not None:
        stored = msgspec.json.decode(
            tokenizer.files.contents[TOKENIZER_FILE].removeprefix(codecs.BOM_UTF8), type=_Stored
        )
        if tokenizer.roles.get("bos_token") in _first_tokens(stored.get("post_processor") or {}):
            before = bos_id
    return Delimiters(before, after=eos_id if eos_last else None)


def _first_tokens(step: dict[str, Any]) -> list[str]:
    """Return the tokens that a post-processor of tokenizer.json puts before a single text."""
    if step.get("type") == "TemplateProcessing":
        leading = itertools.takewhile(lambda piece: "SpecialToken" in piece, step["single"])
        return [token for piece in leading for token in step["special_tokens"][piece["SpecialToken"]["id"]]["tokens"]]
    return [
        *step.get("cls", ())[:1],
        *(token for inner in step.get("processors", ()) for token in _first_tokens(inner)),
    ]


def _id_of(role: str, arguments: EncodeArguments, tokenizer: Tokenizer, *, needed: bool) -> int | None:
    given = getattr(arguments, role)
    token = given or tokenizer.roles.get(role)
    if token in tokenizer.vocab or not (given or needed):
        return tokenizer.vocab.get(token or "")
    problem = f"--{role} {token!r} is not in the vocabulary of" if token else f"No {role} is set in"
    flag = "append_eos" if role == "eos_token" else "prepend_bos"
    raise TokenmillError(
        f"{problem} {tokenizer.name}. Pass --{role} with one of its special tokens "
        f"({', '.join(tokenizer.special_tokens[:8]) or 'it has none'}), or --{flag} false."
    )
