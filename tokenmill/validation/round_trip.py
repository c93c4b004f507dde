"""Encode and decode sample texts through `tokenizers`, through `transformers` and natively, and compare."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from ..kernels.jit import always_compile
from ..kernels.ragged import Ragged
from ..report.advice import Advice, describe_advice
from ..storage.manifests import TrainingManifest
from ..storage.store import Store
from ..tokenizer.backend import Backend
from ..tokenizer.files import SPACE_MARK, flatten, missing_bytes
from ..tokenizer.reference import library_errors, load_reference
from ..tokenizer.samples import edge_cases, random_texts
from .report import Check, CheckFailedError, run_check, verify

LOSSY = "this tokenizer is lossy by design"
QUIRK = "advice only, as a quirk of a published tokenizer: "
MAX_DOCUMENT_CHARS = 1 << 18  # for all documents together, since the libraries do about 2 MB a second
MIN_CHARS_EACH = 256
Ids = list[list[int]]


class Quirk(Check):
    """This is a fault of a tokenizer that was made elsewhere, and touches neither the corpus nor the token files."""

    @property
    def advice(self) -> dict[str, Any]:
        """Return the entry for the report's advice."""
        problem = f"The token files are not affected, but {self.detail.removeprefix(QUIRK)}"
        return describe_advice(Advice(self.name, problem, []), {})


def as_advice(check: Check, *, when: object) -> Check:
    """Turn a failed check into a `Quirk`, which fails no validation."""
    if check.passed or not when:
        return check
    return Quirk(check.name, True, QUIRK + check.detail, applies=False)


def training_of(tokenizer: Backend) -> dict[str, Any]:
    """Return the tokenizer's training.json, which is empty for one that was made elsewhere."""
    return (tokenizer.folder and Store(tokenizer.folder).read_json(TrainingManifest.file_name)) or {}


def has_byte_fallback(tokenizer: Backend) -> bool:
    return bool(tokenizer.config["model"].get("byte_fallback")) and not tokenizer.is_byte_level


class RoundTrip:
    """This checks edge cases, random texts, and the starts of any `documents` from the corpus."""

    def __init__(self, tokenizer: Backend, documents: Sequence[str], *, seed: int, cache_dir: str | None) -> None:
        always_compile()  # or the library would be compared with itself
        self._tokenizer = tokenizer
        self._cache_dir = cache_dir
        # Given a special token's text, the libraries can make its id unless they are byte-level. We never do.
        special = tokenizer.special_tokens if tokenizer.is_byte_level else []
        self._groups = {"edge cases": edge_cases(special), "random texts": random_texts(seed)}
        if tokenizer.is_byte_level or has_byte_fallback(tokenizer):
            missing = set(missing_bytes(tokenizer.config))  # which byte_coverage judges
            for texts in self._groups.values() if missing else ():
                texts[:] = ["".join(char for char in text if missing.isdisjoint(char.encode())) for text in texts]
        if documents:
            chars = max(MAX_DOCUMENT_CHARS // len(documents), MIN_CHARS_EACH)
            self._groups = {"documents": [text[:chars] for text in documents]} | self._groups
        self._texts = [text for group in self._groups.values() for text in group]

    def load_libraries(self) -> None:
        """Import transformers now. `datasets` fails if it runs beside `checks` while that is half imported."""
        with contextlib.suppress(CheckFailedError):  # the checks will say so
            _ = self._auto

    def checks(self) -> list[Check]:
        lossy = None if self._tokenizer.is_byte_level or self._is_sentencepiece_bpe else LOSSY
        # A published tokenizer's transformers class makes no id of the token files, whose copy names no such class.
        is_published = not training_of(self._tokenizer)
        through_transformers = run_check("round_trip_transformers", self._through_transformers, moot_because=lossy)
        return [
            run_check("round_trip_tokenizers", self._through_tokenizers, moot_because=lossy),
            as_advice(through_transformers, when=is_published),
            as_advice(run_check("transformers_same_ids", self._same_in_transformers), when=is_published),
        ]

    def compare_engines(self) -> int:
        """Raise unless the native engine gives the reference's ids. Returns the number of texts."""
        encoded = self._tokenizer.encode_documents(Ragged.from_bytes([text.encode() for text in self._texts]))
        self._require_same("the native engine", [encoded[row].tolist() for row in range(len(encoded))], self._texts)
        return len(self._texts)

    @cached_property
    def _is_sentencepiece_bpe(self) -> bool:
        """BPE over characters that falls back on bytes, and changes nothing but how spaces are written."""
        config = self._tokenizer.config
        steps = flatten(config["normalizer"]) + flatten(config["pre_tokenizer"])
        return has_byte_fallback(self._tokenizer) and all(map(_only_marks_spaces, steps))

    @cached_property
    def _ids(self) -> dict[str, list[int]]:
        """Return the reference's ids, by text."""
        with library_errors(f"{self._tokenizer.name} cannot encode every text", "Use a tokenizer that can."):
            encodings = self._tokenizer.reference.encode_batch_fast(self._texts, add_special_tokens=False)
        return {text: encoding.ids for text, encoding in zip(self._texts, encodings, strict=True)}

    @cached_property
    def _auto(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        files = self._tokenizer.files
        try:
            if files.read_settings("tokenizer_config.json") or files.read_settings("config.json"):
                return AutoTokenizer.from_pretrained(
                    files.loadable_name, cache_dir=self._cache_dir, trust_remote_code=False
                )
            return PreTrainedTokenizerFast(tokenizer_object=load_reference(files))
        except Exception as error:
            raise CheckFailedError(f"transformers cannot load it: {' '.join(str(error).split())[:200]}") from None

    @cached_property
    def _auto_ids(self) -> Ids:
        auto = self._auto
        with library_errors("transformers cannot encode every text", "Use a tokenizer that it can."):
            return auto(self._texts, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]

    def _through_tokenizers(self) -> str:
        decode = self._tokenizer.reference.decode
        return self._compare(
            map(self._ids.__getitem__, self._texts), lambda ids: decode(ids, skip_special_tokens=False)
        )

    def _through_transformers(self) -> str:
        return self._compare(self._auto_ids, self._auto.decode)

    def _compare(self, rows: Iterable[list[int]], decode: Callable[[list[int]], str]) -> str:
        with library_errors("Some ids cannot be decoded", "Check the tokenizer's decoder."):
            decoded = dict(zip(self._texts, map(decode, rows), strict=True))
        counts = []
        example = ""
        for name, texts in self._groups.items():
            wrong = [text for text in texts if decoded[text] not in self._acceptable(text)]
            counts.append(f"{len(texts) - len(wrong):,} of {len(texts):,} {name}")
            if wrong and not example:
                wanted = self._acceptable(wrong[0])[0]
                result = decoded[wrong[0]]
                at = max(len(os.path.commonprefix([wanted, result])) - 10, 0)
                example = f"; {wanted[at : at + 30]!r} came back as {result[at : at + 30]!r}"
        detail = f"exact for {', '.join(counts)}{example}"
        verify(not example, detail)
        return detail

    def _acceptable(self, text: str) -> list[str]:
        """Return the text with the changes that the tokenizer is meant to make."""
        if self._is_sentencepiece_bpe:  # a mark is a space, and one at the start may be the tokenizer's own
            text = text.replace(SPACE_MARK, " ")
            return [text, text.removeprefix(" ")]
        normalizer = self._tokenizer.reference.normalizer
        if normalizer is not None and self._tokenizer.is_byte_level:
            text = normalizer.normalize_str(text)
        return [f" {text}" if self._adds_space and text and not text.startswith(" ") else text]

    @cached_property
    def _adds_space(self) -> bool:
        steps = flatten(self._tokenizer.config["pre_tokenizer"])
        return any(step["type"] == "ByteLevel" and step["add_prefix_space"] for step in steps)

    def _same_in_transformers(self) -> str:
        rows = dict(zip(self._texts, self._auto_ids, strict=True))
        if not self._tokenizer.is_byte_level:
            special = self._tokenizer.special_tokens
            rows = {text: ids for text, ids in rows.items() if not any(token in text for token in special)}
        self._require_same(f"transformers ({type(self._auto).__name__})", list(rows.values()), list(rows))
        return f"{len(rows):,} texts get the same ids from both libraries"

    def _require_same(self, who: str, rows: Ids, texts: list[str]) -> None:
        differing = [text for text, ids in zip(texts, rows, strict=True) if ids != self._ids[text]]
        if differing:
            raise CheckFailedError(
                f"{who} gives other ids than tokenizer.json does in the tokenizers library, for "
                f"{len(differing):,} of {len(texts):,} texts, such as {min(differing, key=len)[:40]!r}"
            )


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    if step["type"] == "Replace":
        doubles_first = step["pattern"] == {"Regex": rf"\A{SPACE_MARK}"} and step["content"] == 2 * SPACE_MARK
        return doubles_first or (step["content"] == SPACE_MARK and step["pattern"] in ({"String": " "}, {"Regex": " "}))
    return step["type"] in ("Prepend", "Metaspace", "Split", "Digits") and step.get("behavior") != "Removed"
