"""Encode and decode through `tokenizers` and through `transformers`, and compare."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..tokenizer.recognise import flatten
from ..tokenizer.reference import library_errors, load_reference
from ..tokenizer.tokenizer import Tokenizer
from .report import Check, CheckFailedError, run_check, verify

LOSSY = "this tokenizer is not byte-level, so it is lossy by design"
Texts = dict[str, Sequence[str]]  # by what they are: "edge cases", ...


class RoundTrip:
    def __init__(self, tokenizer: Tokenizer, cache_dir: str | None) -> None:
        self._tokenizer, self._cache_dir = tokenizer, cache_dir
        self.reference = tokenizer.reference
        self._normalizer = self.reference.normalizer
        steps = flatten(tokenizer.config["pre_tokenizer"])
        self.adds_space = any(step["type"] == "ByteLevel" and step["add_prefix_space"] for step in steps)
        self.keeps_text = tokenizer.is_byte_level and not self.adds_space and self._normalizer is None
        self._ids: dict[str, list[int]] = {}
        self._auto_ids: dict[str, list[int]] = {}

    def expected(self, text: str) -> str:
        """The text with the changes that the tokenizer is meant to make."""
        if self._normalizer is not None and self._tokenizer.is_byte_level:
            text = self._normalizer.normalize_str(text)
        return f" {text}" if self.adds_space and text and not text.startswith(" ") else text

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The reference's ids, with special tokens read as text. Each text is encoded once."""
        new = list(set(texts) - self._ids.keys())
        with library_errors(f"{self._tokenizer.name} cannot encode every text", "Use a tokenizer that can."):
            encodings = self.reference.encode_batch_fast(new, add_special_tokens=False)
        self._ids.update(zip(new, (encoding.ids for encoding in encodings), strict=True))
        return [self._ids[text] for text in texts]

    def checks(self, groups: Texts) -> list[Check]:
        lossy = None if self._tokenizer.is_byte_level else LOSSY
        return [
            run_check("round_trip_tokenizers", lambda: self._through_tokenizers(groups), only_a_figure=lossy),
            run_check("round_trip_transformers", lambda: self._through_transformers(groups), only_a_figure=lossy),
            run_check("transformers_same_ids", lambda: self._same_ids(groups), only_a_figure=lossy),
        ]

    @cached_property
    def _auto(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        tokenizer = self._tokenizer
        has_config = tokenizer.files.read_settings("tokenizer_config.json") or tokenizer.files.read_settings(
            "config.json"
        )
        try:
            if has_config:
                return AutoTokenizer.from_pretrained(tokenizer.name, cache_dir=self._cache_dir, trust_remote_code=False)
            return PreTrainedTokenizerFast(tokenizer_object=load_reference(tokenizer.files))
        except Exception as error:
            raise CheckFailedError(f"transformers cannot load it: {' '.join(str(error).split())[:200]}") from None

    def _encode_by_transformers(self, texts: Sequence[str]) -> list[list[int]]:
        if new := list(set(texts) - self._auto_ids.keys()):
            encoded = self._auto(new, add_special_tokens=False, split_special_tokens=True, verbose=False)
            self._auto_ids.update(zip(new, encoded["input_ids"], strict=True))
        return [self._auto_ids[text] for text in texts]

    def _through_tokenizers(self, groups: Texts) -> str:
        decode = self.reference.decode_batch
        return self._compare(
            groups, [decode(self.encode(texts), skip_special_tokens=False) for texts in groups.values()]
        )

    def _through_transformers(self, groups: Texts) -> str:
        encoded = map(self._encode_by_transformers, groups.values())
        return self._compare(groups, [[self._auto.decode(ids) for ids in rows] for rows in encoded])

    def _compare(self, groups: Texts, decoded: list[list[str]]) -> str:
        counts, example = [], ""
        for (name, texts), results in zip(groups.items(), decoded, strict=True):
            pairs = zip(map(self.expected, texts), results, strict=True)
            wrong = [(wanted, result) for wanted, result in pairs if wanted != result]
            counts.append(f"{len(texts) - len(wrong):,} of {len(texts):,} {name}")
            if wrong and not example:
                at = max(len(os.path.commonprefix(wrong[0])) - 10, 0)
                example = f"; {wrong[0][0][at : at + 30]!r} came back as {wrong[0][1][at : at + 30]!r}"
        detail = f"exact for {', '.join(counts)}{example}"
        verify(not example, detail)
        return detail

    def _same_ids(self, groups: Texts) -> str:
        texts = [text for group in groups.values() for text in group]
        pairs = zip(texts, self.encode(texts), self._encode_by_transformers(texts), strict=True)
        if differing := [text for text, ours, theirs in pairs if ours != theirs]:
            raise CheckFailedError(
                f"transformers ({type(self._auto).__name__}) gives other ids than tokenizer.json for "
                f"{len(differing):,} of {len(texts):,} texts, such as {min(differing, key=len)[:40]!r}"
            )
        return f"{len(texts):,} texts get the same ids from both libraries"
