"""Tell the files that an output holds from the new ones. The files of one run are an *installment*."""

import itertools
from dataclasses import replace

import msgspec

from ..corpus.inputs import Input, SourcePlan, input_digests, input_prefix
from ..corpus.source import Files, Source
from ..errors import TokenmillError
from ..storage.fingerprints import present_names
from ..storage.job import Job, Key, some_of
from ..storage.manifests import SPLITS, TokenManifest
from ..storage.store import Store
from .budgets import is_weighted
from .shards import files_of, full_shards


def require_appendable(plans: list[SourcePlan], spec: TokenManifest) -> None:
    """Stop unless adding files gives each split the documents that a fresh run would."""
    obstacles = {
        "a token budget": spec.budget and (spec.budget.train_tokens or spec.budget.val_tokens),
        "weights": is_weighted(plans),
        "a part of an epoch": any((plan.source.epochs or 1) % 1 for plan in plans),
        "--max_documents": any(plan.source.reading.max_documents for plan in plans),
    }
    for name, applies in obstacles.items():
        if applies:
            raise TokenmillError(
                f"--append cannot go with {name}, since new files would change which old documents are taken. "
                "Encode everything, and choose with TokenDataset's weights; or encode afresh without --append."
            )
    if not all(isinstance(plan.source.train, Files) for plan in plans):
        raise TokenmillError("--append tells new data from old by its files. Pass --train_file, and not a dataset.")


def named_as_before(sources: tuple[Source, ...], earlier: TokenManifest) -> tuple[Source, ...]:
    """Give a lone source the name that the output has for it, since its own may come from its files."""
    if len(earlier.sources) == len(sources) == 1:
        return (msgspec.structs.replace(sources[0], name=next(iter(earlier.sources))),)
    return sources


def begin_installment(
    job: Job[TokenManifest], key: Key, plans: list[SourcePlan], earlier: TokenManifest
) -> list[SourcePlan]:
    """Return plans for the files that the output lacks, or none, and give the job the key of the grown output.

    This stops if the run differs from the earlier ones in any other way.
    """
    folder = job.folder
    remedy = "Undo that, or encode afresh with --overwrite_output_dir in place of --append."
    recorded = earlier.read_inputs(folder)
    if not earlier.settings or recorded is None:
        raise TokenmillError(
            f"{folder} does not record which files it holds, so nothing can be appended to it. "
            "Encode afresh, with --overwrite_output_dir in place of --append."
        )
    # Each old file's digest says how it is read, whether or not `sample_by` had to be given.
    settings = key.settings | {"sample_by": earlier.settings.get("sample_by")}
    found, _ = replace(key, settings=settings).differences(earlier, folder)
    names = present_names(recorded, key.inputs)
    added = key.inputs.keys() - names.values()
    held_out = {input_prefix(plans, plan, "val") + name for plan in plans for name in plan.validation.digests}
    found += [f"{name} is new, and the old training documents may have copies of it" for name in held_out & added]
    found += [f"{name} is new, under the name that another file had" for name in added if name in names]
    if found:
        raise TokenmillError(f"--append cannot add to {folder}: {some_of(found)}. {remedy}")
    kept = kept_files(earlier)
    for name, digest in earlier.checksums().items():
        if not folder.is_file(name) or (name not in kept and folder.sha256(name) != digest):
            raise TokenmillError(f"--append cannot add to {folder}: {name} is missing or damaged. {remedy}")
    if not added:
        if not job.current(replace(key, fingerprint=earlier.fingerprint)):
            raise TokenmillError(f"{folder} is damaged. Encode afresh, without --append.")
        return []
    new = _installment(plans, {name: name for name in key.inputs if name in added})
    job.extend(replace(key, inputs=recorded | input_digests([replace(plan, validation=Input()) for plan in new])))
    return new


def installments_of(plans: list[SourcePlan], manifest: TokenManifest, folder: Store) -> list[list[SourcePlan]] | None:
    """Return plans for each run that added to the output, or None if the corpus is not in the files that it was."""
    recorded = {name: digest.partition("/")[0] for name, digest in (manifest.read_inputs(folder) or {}).items()}
    now = {name: digest.partition("/")[0] for name, digest in input_digests(plans).items()}
    names = list(present_names(recorded, now).items())
    if not len(names) == len(recorded) == len(now):
        return None
    return [
        _installment(plans, dict(names[start:stop]))
        for start, stop in itertools.pairwise([0, *manifest.appended_after, len(names)])
    ]


def kept_files(earlier: TokenManifest) -> set[str]:
    """Return the names of the files that appending leaves as they are."""
    return {name for split in SPLITS for shard in full_shards(earlier, split) for name in files_of(shard)}


def _installment(plans: list[SourcePlan], names: dict[str, str]) -> list[SourcePlan]:
    """Plan these training files alone. `names` has each one's present name, by the name that it is to have."""
    narrowed = []
    for plan in plans:
        prefix = input_prefix(plans, plan, "train")
        own = {prefix + name for name in plan.train.digests}
        chosen = {now.removeprefix(prefix): name.removeprefix(prefix) for name, now in names.items() if now in own}
        narrowed.append(replace(plan, train=plan.train.only(chosen)))
    return narrowed
