"""Check the figures in meta.json against each other, and against the tokenizer."""

import math
from collections import Counter

import msgspec

from ..conversations.template import find_chat
from ..errors import TokenmillError
from ..formats import FORMATS
from ..formats.reading import TokenFolder
from ..storage.manifests import SPLITS, Amount, Budget, EncodedSource, TokenManifest
from ..tokenizer.backend import Backend
from ..tokenizer.files import TOKENIZER_FILE, TokenizerFiles, named_roles
from .report import verify


def check_figures(stored: TokenFolder) -> str:
    manifest = stored.manifest
    verify(manifest.sources and manifest.fingerprint, "meta.json lacks its sources or its fingerprint")
    _check_listing(stored)
    _check_ids(stored)
    for name, source in manifest.sources.items():
        _check_source(name, source, manifest)
    for split in SPLITS:
        shards = stored.shards(split)
        in_files = (sum(shard.num_documents for shard in shards), sum(shard.num_tokens for shard in shards))
        amounts: list[Amount] = [getattr(source, split) for source in manifest.sources.values()]
        in_sources = (sum(amount.documents for amount in amounts), sum(amount.tokens for amount in amounts))
        verify(
            in_files == in_sources,
            "in meta.json, the {} files have {:,} documents and {:,} tokens, and the sources {:,} and {:,}".format(
                split, *in_files, *in_sources
            ),
        )
    if manifest.budget:
        _check_budget(manifest.budget, manifest)
    return f"the figures of {len(manifest.sources):,} source(s) and {len(manifest.shards):,} shard(s) add up"


def check_tokenizer(stored: TokenFolder, tokenizer: Backend) -> str:
    manifest = stored.manifest
    remedy = "encode again, or pass the right --tokenizer_name"
    verify(manifest.tokenizer_sha256 == tokenizer.sha256, f"they come from another tokenizer; {remedy}")
    verify(
        manifest.vocab_size == tokenizer.vocab_size,
        f"meta.json has a vocab_size of {manifest.vocab_size:,}, and the tokenizer {tokenizer.vocab_size:,}",
    )
    if manifest.packing:
        pad_tokens = [named_roles(copied_settings(stored)).get("pad_token"), tokenizer.roles.get("pad_token")]
        pad_id = next(
            (tokenizer.vocab[token] for token in pad_tokens if token in tokenizer.vocab), manifest.eos_id or 0
        )
        verify(
            manifest.packing.pad_id == pad_id,
            f"meta.json has a pad_id of {manifest.packing.pad_id}, and the tokenizer {pad_id}",
        )
    return f"made by this tokenizer (SHA-256 {tokenizer.sha256[:12]})"


def _check_listing(stored: TokenFolder) -> None:
    manifest = stored.manifest
    verify(manifest.shards, "meta.json lists no shard")
    for name, times in Counter(shard.path for shard in manifest.shards).items():
        verify(times == 1, f"meta.json lists {name} {times} times")
    checksums = manifest.checksums()
    for shard in stored.shards():
        for name in (shard.name, *shard.companions()):
            verify(checksums.get(name), f"meta.json has no checksum for {name}")
    verify(
        checksums.get(TOKENIZER_FILE) == manifest.tokenizer_sha256,
        f"in meta.json, tokenizer_sha256 is not the checksum of the copy of {TOKENIZER_FILE}",
    )


def _check_ids(stored: TokenFolder) -> None:
    manifest = stored.manifest
    verify(
        manifest.vocab_size <= FORMATS[manifest.format].capacity[manifest.dtype],
        f"in meta.json, {manifest.dtype} is too narrow for a vocab_size of {manifest.vocab_size:,}",
    )
    for name, token_id in {"eos_id": manifest.eos_id, "bos_id": manifest.bos_id}.items():
        verify(
            token_id is None or 0 <= token_id < manifest.vocab_size,
            f"in meta.json, {name} {token_id} is outside the vocabulary of {manifest.vocab_size:,}",
        )
    verify(
        manifest.delimiters.before in (None, manifest.bos_id, manifest.eos_id)
        and manifest.delimiters.after in (None, manifest.eos_id),
        "meta.json has a delimiter that is neither eos_id nor bos_id",
    )
    verify(0 <= (manifest.val_fraction or 0) < 1, f"meta.json has a val_fraction of {manifest.val_fraction}")
    verify(0 <= manifest.split_seed < 2**64, f"meta.json has a split_seed of {manifest.split_seed}")


def _check_source(name: str, source: EncodedSource, manifest: TokenManifest) -> None:
    for figure in Amount.__struct_fields__:
        total = getattr(source, figure)
        both = getattr(source.train, figure) + getattr(source.val, figure)
        verify(total == both, f"in meta.json, {name} has {total:,} {figure}, and its two splits {both:,}")
    least_bytes = 0 if source.cut_documents else 1  # of a document
    least_tokens = 0 if source.cut_documents or source.is_conversations else manifest.delimiters.count
    for amount in (source.train, source.val, source.val_surplus):
        is_possible = min(msgspec.structs.astuple(amount)) >= 0 and amount.bytes >= least_bytes * amount.documents
        verify(
            is_possible and amount.tokens >= least_tokens * amount.documents,
            f"in meta.json, {name} has {amount.documents:,} documents in {amount.bytes:,} bytes "
            f"and {amount.tokens:,} tokens",
        )
    counts = [*source.files.values(), *source.skipped.values(), source.bytes_without_token, source.unknown_tokens]
    verify(0 < source.epochs < math.inf, f"in meta.json, {name} has {source.epochs} epochs")
    verify(manifest.loss_on or not source.is_conversations, f"in meta.json, {name} has conversations but no loss_on")
    verify(bool(source.overlong) == bool(manifest.packing), f"in meta.json, {name} and packing do not go together")
    verify(min(counts) >= 0, f"in meta.json, {name} has a negative count")
    verify(
        source.held_out_by != "hash" or manifest.val_fraction or not source.val.documents,
        f"in meta.json, {name} has val documents, though val_fraction holds none out",
    )


def _check_budget(budget: Budget, manifest: TokenManifest) -> None:
    """The quotas must add up to the budget. That each source has met its own is for the corpus to show."""
    for split, wanted in (("train", budget.train_tokens), ("val", budget.val_tokens)):
        quotas = [getattr(source, f"{split}_quota") for source in manifest.sources.values()]
        is_by_weight = split == "train" and all(source.reads_whole for source in manifest.sources.values())
        verify(
            all((quota is None) == (wanted is None) for quota in quotas) or (is_by_weight and wanted is None),
            f"in meta.json, the sources' {split} quotas do not go with the budget",
        )
        if wanted is not None:
            reason = "past_quota" if split == "train" else "val_surplus"  # where whole documents could not meet it
            found = [
                math.inf if (source.left_out or {}).get(reason) else getattr(source, split).tokens
                for source in manifest.sources.values()
            ]
            met = sum(map(min, quotas, found))
            verify(
                met == wanted or (met < wanted <= sum(quotas) and budget.allow_short_corpus),
                f"in meta.json, the {split} budget is {wanted:,} tokens, and the sources meet {met:,} of it",
            )


def holds_its_template(stored: TokenFolder) -> bool:
    try:
        return bool(find_chat(copied_settings(stored)))
    except TokenmillError:
        return False


def holds_file(stored: TokenFolder, name: str) -> bool:
    """Say whether a file that meta.json lists is as it was written."""
    digest = stored.manifest.checksums().get(name)
    return bool(digest) and stored.folder.is_file(name) and stored.folder.sha256(name) == digest


def copied_settings(stored: TokenFolder) -> TokenizerFiles:
    """Return the files of the tokenizer's copy that are as they were written, but for the large one."""
    names = [file.path for file in stored.manifest.tokenizer_files if file.path != TOKENIZER_FILE]
    return TokenizerFiles(
        str(stored.folder), None, {name: stored.folder.read_bytes(name) for name in names if holds_file(stored, name)}
    )
