"""Turn the arguments into a spec, and check them against the tokenizer and the format before any text is read."""

import hashlib
import logging
from typing import Any

from ..arguments import DEFAULT_OVERLAP_WORDS, EncodeArguments
from ..arguments.sources import settings_of
from ..conversations import Chat
from ..corpus.inputs import SourcePlan, input_digests
from ..corpus.source import Source
from ..errors import TokenmillError
from ..formats import FORMATS
from ..jobs import output_folder, tokens_folder
from ..storage.fingerprints import fingerprint
from ..storage.job import Key
from ..storage.locations import local_path
from ..storage.manifests import SPLITS, Budget, Delimiters, ListedFile, ListedSplit, Packing, TokenManifest
from ..storage.store import Store
from ..tokenizer.backend import Backend
from ..tokenizer.files import TokenizerFiles, named_roles
from .encoder import Encoder

logger = logging.getLogger(__name__)
DEFAULT_VAL_FRACTION = 0.001


def encoder_of(arguments: EncodeArguments, sources: tuple[Source, ...]) -> tuple[Encoder, dict[str, bytes]]:
    """Load the tokenizer. Return the encoder with its spec, and the tokenizer's files that go with the token files."""
    folder = tokens_folder(arguments)
    tokenizer = Backend.from_pretrained(
        arguments.tokenizer_name or output_folder(arguments).location,
        parse_special_tokens=arguments.parse_special_tokens,
        cache_dir=arguments.cache_dir,
        engine=arguments.engine,
        flag="--tokenizer_name",
    )
    if tokenizer.files.lie_in(folder.location) and not folder.exists(TokenManifest.file_name):
        raise TokenmillError(f"--tokens_dir {folder} is the tokenizer's own folder. Give the token files another.")
    roles = {role: token for role in ("eos_token", "bos_token") if (token := getattr(arguments, role))}
    files = tokenizer.copy_files(roles, read_chat_template(arguments, sources, tokenizer))
    chat = chat_of(arguments, sources, tokenizer, files)
    spec = _spec_of(arguments, sources, tokenizer)
    spec.loss_on = chat.loss_on if chat else None
    spec.tokenizer_files = [ListedFile(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()]
    tokenizer.log_engine()
    return Encoder(tokenizer, spec, chat), files


def _spec_of(arguments: EncodeArguments, sources: tuple[Source, ...], tokenizer: Backend) -> TokenManifest:
    """With both budgets and no `val_fraction`, that is left None, for `choose_selectors` to find."""
    kind = FORMATS[arguments.output_format]
    if kind.max_tokens and (arguments.shard_tokens or 0) > kind.max_tokens:
        raise TokenmillError(f"--shard_tokens must be at most {kind.max_tokens:,} for {kind.format}.")
    val_fraction = arguments.val_fraction
    if val_fraction is None and not (arguments.max_train_tokens and arguments.val_tokens):
        val_fraction = DEFAULT_VAL_FRACTION
    shuffles = len(sources) > 1 if arguments.shuffle is None else arguments.shuffle
    has_text = not all(source.reading.is_conversations for source in sources)
    return TokenManifest(
        format=kind.format,
        dtype=kind.choose_dtype(arguments.dtype, tokenizer.vocab_size),
        vocab_size=tokenizer.vocab_size,
        delimiters=_delimiters_of(arguments, tokenizer) if has_text else Delimiters(),
        eos_id=_id_of("eos_token", arguments, tokenizer, needed=False),
        bos_id=_id_of("bos_token", arguments, tokenizer, needed=False),
        parse_special_tokens=arguments.parse_special_tokens,
        val_fraction=val_fraction,
        split_seed=arguments.split_seed,
        shuffle_seed=arguments.seed if shuffles else None,
        budget=Budget(
            arguments.max_train_tokens, arguments.val_tokens, arguments.allow_short_corpus, arguments.take_first
        ),
        deduplicate=arguments.deduplicate,
        decontaminate_words=(arguments.decontaminate_words or DEFAULT_OVERLAP_WORDS)
        if arguments.decontaminate
        else None,
        shard_tokens=arguments.shard_tokens or kind.max_tokens,
        packing=_packing_of(arguments, tokenizer),
        tokenizer_sha256=tokenizer.sha256,
        splits={split: ListedSplit.of([]) for split in SPLITS},
    )


def _delimiters_of(arguments: EncodeArguments, tokenizer: Backend) -> Delimiters:
    goes_first = FORMATS[arguments.output_format].delimiter_goes_first
    eos_first = goes_first and arguments.prepend_bos is None and not arguments.append_eos
    eos_last = not goes_first if arguments.append_eos is None else arguments.append_eos
    eos_id = _id_of("eos_token", arguments, tokenizer, needed=eos_first or eos_last)
    before = eos_id if eos_first else None
    bos_id = _id_of("bos_token", arguments, tokenizer, needed=bool(arguments.prepend_bos))
    if arguments.prepend_bos or (arguments.prepend_bos is None and tokenizer.adds_bos):
        before = bos_id
    return Delimiters(before, after=eos_id if eos_last else None)


def _id_of(role: str, arguments: EncodeArguments, tokenizer: Backend, *, needed: bool) -> int | None:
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


def _packing_of(arguments: EncodeArguments, tokenizer: Backend) -> Packing | None:
    if not arguments.pack_length:
        return None
    if FORMATS[arguments.output_format].trainer_ignores_rows and not arguments.count_only:
        message = "The %s format has no rows, so its own trainer will not keep to them. TokenDataset does."
        logger.info(message, arguments.output_format)
    roles = named_roles(tokenizer.files) | tokenizer.roles
    candidates = (roles.get("pad_token"), arguments.eos_token, roles.get("eos_token"))
    return Packing(
        length=arguments.pack_length,
        pad_id=next((tokenizer.vocab[token] for token in candidates if token in tokenizer.vocab), 0),
        overlong_text=arguments.on_overlong or "split",
        overlong_conversations=arguments.on_overlong or "error",
    )


def read_chat_template(arguments: EncodeArguments, sources: tuple[Source, ...], tokenizer: Backend) -> str | None:
    """Return the template that goes with the token files, or None for the tokenizer's own."""
    given = arguments.chat_template
    if given is None:
        readings = [source.reading for source in sources]
        if any(each.messages_column for each in readings) or not any(each.is_conversations for each in readings):
            return None
        from ..conversations.chat_encoder import completion_template

        return completion_template(tokenizer, arguments.prepend_bos)
    from ..conversations.template import require_valid  # Jinja is slow to import

    if "{%" in given or "{{" in given:
        raise TokenmillError("--chat_template takes the path of a Jinja file, not the template. Save it in a file.")
    try:
        source = local_path(given, "--chat_template").read_text("utf-8-sig")
    except OSError as error:
        raise TokenmillError(f"--chat_template {given} cannot be read: {error.strerror}. Name a Jinja file.") from None
    except UnicodeDecodeError:
        raise TokenmillError(f"--chat_template {given} is not UTF-8. Save it as that.") from None
    if "messages" not in source or given.endswith(".json"):
        raise TokenmillError(
            f"--chat_template {given} is no Jinja file that goes through `messages`. Name one that is."
        )
    require_valid(source, f"--chat_template {given}")
    return source


def chat_of(
    arguments: EncodeArguments, sources: tuple[Source, ...], tokenizer: Backend, copy: dict[str, bytes]
) -> Chat | None:
    """`copy` has the tokenizer's files as they go with the token files, with the template that was asked for."""
    are_conversations = [source.reading.is_conversations for source in sources]
    if not any(are_conversations):
        if arguments.chat_template or arguments.loss_on not in (None, "all"):
            flag = "--chat_template" if arguments.chat_template else "--loss_on"
            raise TokenmillError(f"{flag} is for conversations. Pass --messages_column too, or leave it out.")
        return None
    from ..conversations.template import find_chat

    chat = find_chat(TokenizerFiles(tokenizer.name, None, copy), arguments.loss_on or "assistant")
    if chat.loss_on != "all" and not FORMATS[arguments.output_format].holds_mask and not arguments.count_only:
        holders = ", ".join(name for name, kind in FORMATS.items() if kind.holds_mask)
        raise TokenmillError(
            f"The {arguments.output_format} format cannot hold a loss mask. "
            f"Pass --loss_on all to learn every token, or another --output_format: {holders}."
        )
    if all(are_conversations) and (arguments.append_eos or arguments.prepend_bos):
        logger.info("--append_eos and --prepend_bos are for text. Conversations get only their template's.")
    return chat


def tokenizer_name_of(encoder: Encoder, folder: Store) -> str:
    """Return what the format records for its trainer to pass to AutoTokenizer, which cannot load a lone JSON file."""
    if not FORMATS[encoder.spec.format].names_tokenizer:
        return ""
    own_copy = str(folder if folder.is_remote else folder.path.absolute())
    return encoder.tokenizer.name if encoder.tokenizer.folder else own_copy


def key_of(
    arguments: EncodeArguments, encoder: Encoder, plans: dict[str, SourcePlan], evaluation: list[SourcePlan]
) -> Key:
    """Return what tells this run's output from any other's."""
    sources = [
        [name, _identity(plan), plan.source.epochs or 1, len(plans) > 1 and plan.source.weight]
        for name, plan in plans.items()
    ]
    settings = settings_of(arguments) | {
        "the tokenizer's SHA-256": encoder.tokenizer.sha256[:12],
        "the digest of the tokenizer's files": fingerprint(encoder.spec.tokenizer_files)[:12],
        "decontaminate_words": encoder.spec.decontaminate_words,
    }
    for plan in evaluation:
        hashes = [plan.source.reading, plan.train.content_hashes, plan.validation.content_hashes]
        settings[f"the digest of the evaluation set {plan.source.name}"] = fingerprint(hashes)[:12]
    sets = [[plan.source.name, _identity(plan)] for plan in evaluation]
    tokenizer_name = tokenizer_name_of(encoder, tokens_folder(arguments))
    return Key(
        fingerprint([encoder.spec, tokenizer_name, encoder.chat, sources, sets]),
        is_repeatable=all(plan.train.is_repeatable for plan in plans.values()),
        settings=settings,
        inputs=input_digests(list(plans.values())),
    )


def _identity(plan: SourcePlan) -> list[Any]:
    return [plan.source.reading, plan.train.identity, plan.validation.identity]
