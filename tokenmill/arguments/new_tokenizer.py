"""Declare the arguments that describe the tokenizer to train, check them, and fill in their defaults."""

from dataclasses import dataclass
from typing import Literal

from ..errors import TokenmillError
from ..storage.fingerprints import Spec
from ..tokenizer.files import MAX_VOCAB_SIZE, USUAL_NAMES, to_bytes
from .checks import Texts, as_list, option, require, require_range

DEFAULT_VOCAB_SIZE = 50257
DEFAULT_RESERVED_TOKENS = 20
# transformers reads a special token's text as that token, so these are spelled as ordinary text never is.
DEFAULT_SPECIAL_TOKENS = ("<|endoftext|>", "<|startoftext|>", "<|pad|>", "<|im_start|>", "<|im_end|>")
DECIDED_BY_BASE = (
    *("special_tokens", "num_reserved_tokens", "pre_tokenizer", "individual_digits", "split_pattern", "normalizer"),
    *("digits_from_right", "add_prefix_space", "superword_fraction", "multiline_superwords"),
)
BASE_ARGUMENTS = ("extend_tokenizer", "prune_tokenizer", "pipeline_from")


@dataclass(kw_only=True)
class VocabularyArguments:
    """The tokenizer"""

    vocab_size: int | None = option(
        None, f"The number of ids, special tokens included. (default: {DEFAULT_VOCAB_SIZE})"
    )
    min_frequency: int = option(2, "Stop merging once the commonest pair occurs fewer times than this.")
    special_tokens: Texts = option(
        None,
        "Special tokens, which take the first ids, or follow those of --extend_tokenizer. "
        f"(default: {' '.join(DEFAULT_SPECIAL_TOKENS)})",
    )
    num_reserved_tokens: int | None = option(
        None, f"Spare special tokens for later use: <|reserved_1|> and so on. (default: {DEFAULT_RESERVED_TOKENS})"
    )
    eos_token: str | None = option(
        None, "Ends a document. (default: a special token with a usual name, or the only one)"
    )
    bos_token: str | None = option(None, "Begins a document. (default: a special token with a usual name)")
    pad_token: str | None = option(None, "Pads a batch. (default: <pad> or <|pad|>, if it is a special token)")
    unk_token: str | None = option(None, "Never produced. (default: <unk> or <|unk|>, if it is a special token)")
    mask_token: str | None = option(None, "Hides a token. (default: <mask> or <|mask|>, if it is a special token)")
    pre_tokenizer: Literal["gpt2", "cl100k", "o200k"] | None = option(
        None, "The pattern that cuts text into words. o200k suits Indic scripts and Thai. (default: gpt2)"
    )
    individual_digits: bool = option(False, "Make every digit a token of its own.")
    digits_from_right: bool = option(False, "Cut numbers in threes from the right: 1, 234, 567.")
    split_pattern: str | None = option(None, "A regex, in Oniguruma's syntax, in place of --pre_tokenizer.")
    normalizer: Literal["none", "nfc", "nfkc"] | None = option(None, "Unicode normalization. (default: none)")
    add_prefix_space: bool = option(False, "Put a space before each text that has none. With plain gpt2 only.")
    max_token_length: int | None = option(None, "The most bytes that a learned token may have.")
    model_max_length: int | None = option(None, "The context length to record in tokenizer_config.json.")
    sweep_vocab_sizes: list[int] | None = option(
        None, "Smaller vocabulary sizes to write as well, each to output_dir/sweep/SIZE, from the same run."
    )
    extend_tokenizer: str | None = option(
        None, "A BPE tokenizer (folder, tokenizer.json or Hub id) to add tokens to, up to --vocab_size."
    )
    replace_tokens: int | None = option(
        None, "With --extend_tokenizer and no --vocab_size: give this many of its least useful ids to new tokens."
    )
    prune_tokenizer: str | None = option(
        None, "A BPE tokenizer to shrink to --vocab_size, keeping the tokens that the corpus uses most."
    )
    pipeline_from: str | None = option(
        None, "A BPE tokenizer whose pipeline, added tokens, roles and chat template the new one gets."
    )
    superword_fraction: float | None = option(
        None, "The last share of the vocabulary, such as 0.2, whose tokens may span several words."
    )
    multiline_superwords: bool = option(False, "Let those tokens span lines too, which saves more.")


class Vocabulary(Spec, frozen=True, kw_only=True):
    """This holds everything about a tokenizer that does not come from the corpus."""

    vocab_size: int
    min_frequency: int
    special_tokens: list[str]  # reserved ones included
    roles: dict[str, str]
    pre_tokenizer: str | None  # None beside a split_pattern
    split_pattern: str | None
    individual_digits: bool
    normalizer: str | None
    add_prefix_space: bool
    max_token_length: int | None
    model_max_length: int | None
    superword_fraction: float | None
    digits_from_right: bool = False
    multiline_superwords: bool = False

    @property
    def word_merges(self) -> int:
        """Return how many merges follow the special tokens and the 256 bytes, before the first superword."""
        superwords = round((self.superword_fraction or 0) * self.vocab_size)
        return self.vocab_size - superwords - len(self.special_tokens) - 256


def base_argument(given: VocabularyArguments) -> str | None:
    """Return the argument that names a tokenizer to start from, if any does."""
    names = [name for name in BASE_ARGUMENTS if getattr(given, name)]
    require(len(names) < 2, f"Pass only one of --{' and --'.join(names)}. For both, run one on the other's result.")
    return names[0] if names else None


def check_vocabulary(given: VocabularyArguments) -> None:
    """Raise `TokenmillError` unless the arguments describe a tokenizer that can be trained, at every size."""
    _check_base(given)
    largest = resolve_vocabulary(given).vocab_size
    for size in given.sweep_vocab_sizes or ():
        require(size <= largest, f"--sweep_vocab_sizes {size} is above --vocab_size {largest}. Make that the largest.")
        try:
            resolve_vocabulary(given, size)
        except TokenmillError as error:
            raise TokenmillError(str(error).replace("--vocab_size", "--sweep_vocab_sizes")) from None


def resolve_vocabulary(given: VocabularyArguments, size: int | None = None) -> Vocabulary:
    """Fill in defaults, with `size` in place of vocab_size. What a base tokenizer decides is left empty."""
    require_range(given, 0, "min_frequency")
    require_range(given, 0, "vocab_size", "num_reserved_tokens", high=MAX_VOCAB_SIZE)
    require_range(given, 1, "model_max_length")
    require_range(given, 2, "max_token_length", high=2**31)
    require(not (given.pre_tokenizer and given.split_pattern), "Pass --pre_tokenizer or --split_pattern, not both.")
    pre_tokenizer = None if given.split_pattern else given.pre_tokenizer or "gpt2"
    require(
        not (given.individual_digits and given.digits_from_right),
        "Pass --individual_digits or --digits_from_right, not both.",
    )
    splits_digits = given.individual_digits or given.digits_from_right
    require(
        not given.add_prefix_space or (pre_tokenizer == "gpt2" and not splits_digits),
        "--add_prefix_space works only with --pre_tokenizer gpt2 and no --individual_digits or --digits_from_right: "
        "any other pipeline would put a space before every piece. Leave it out.",
    )
    has_base = bool(base_argument(given))
    special_tokens, roles = _tokens_for_base(given) if has_base else _special_tokens(given)
    default_size = 0 if adds_only_special_tokens(given) else DEFAULT_VOCAB_SIZE  # the base fills in 0
    vocab_size = next(each for each in (size, given.vocab_size, default_size) if each is not None)
    require(
        has_base or vocab_size >= len(special_tokens) + 256,
        f"--vocab_size {vocab_size} is too small for {len(special_tokens)} special and reserved tokens "
        f"and the 256 bytes. Pass at least {len(special_tokens) + 256}.",
    )
    vocabulary = Vocabulary(
        vocab_size=vocab_size,
        min_frequency=given.min_frequency,
        special_tokens=special_tokens,
        roles=roles,
        pre_tokenizer=None if has_base else pre_tokenizer,
        split_pattern=given.split_pattern,
        individual_digits=given.individual_digits,
        normalizer=None if given.normalizer == "none" else given.normalizer,
        add_prefix_space=given.add_prefix_space,
        max_token_length=given.max_token_length,
        model_max_length=given.model_max_length,
        superword_fraction=given.superword_fraction or None,
        digits_from_right=given.digits_from_right,
        multiline_superwords=given.multiline_superwords,
    )
    require(
        vocabulary.superword_fraction or not vocabulary.multiline_superwords,
        "--multiline_superwords needs --superword_fraction, such as 0.2.",
    )
    if vocabulary.superword_fraction:
        _check_superwords(vocabulary)
    return vocabulary


def _check_superwords(vocabulary: Vocabulary) -> None:
    fraction = vocabulary.superword_fraction or 0
    require(
        0 < fraction < 1, f"--superword_fraction must be at least 0 and under 1, not {fraction}. For 20%, pass 0.2."
    )
    for name in ("split_pattern", "add_prefix_space"):
        require(not getattr(vocabulary, name), f"--superword_fraction cannot be used with --{name}. Leave one out.")
    require(
        vocabulary.word_merges >= 0,
        f"--vocab_size {vocabulary.vocab_size} with --superword_fraction {fraction} leaves no room for the special "
        "tokens and the 256 bytes. Raise the size, or lower the fraction.",
    )


def _check_base(given: VocabularyArguments) -> None:
    argument = base_argument(given)
    require_range(given, 1, "replace_tokens")
    require(
        not given.replace_tokens or argument == "extend_tokenizer",
        "--replace_tokens needs --extend_tokenizer, to name the tokenizer.",
    )
    if argument is None:
        return
    if given.replace_tokens:
        require(
            given.vocab_size is None and not given.sweep_vocab_sizes,
            "--replace_tokens keeps the tokenizer's size. Leave out --vocab_size and --sweep_vocab_sizes.",
        )
    elif argument == "extend_tokenizer":
        require(
            given.vocab_size or (adds_only_special_tokens(given) and not given.sweep_vocab_sizes),
            "--extend_tokenizer needs --vocab_size, the base's ids plus the new ones; or else --replace_tokens or "
            "--special_tokens.",
        )
    elif argument == "prune_tokenizer":
        require(given.vocab_size is not None, "--prune_tokenizer needs --vocab_size: the number of ids to keep.")
        require(not given.max_token_length, "--prune_tokenizer learns no tokens. Leave out --max_token_length.")
    for name in DECIDED_BY_BASE:
        require(
            not getattr(given, name) or (name, argument) == ("special_tokens", "extend_tokenizer"),
            f"--{name} cannot be used with --{argument}, which keeps the base's pipeline and special tokens. "
            "Leave it out.",
        )


def adds_only_special_tokens(given: VocabularyArguments) -> bool:
    """Return whether the run adds special tokens to a base and learns none, so that it needs no corpus."""
    return bool(
        given.extend_tokenizer and given.special_tokens and given.vocab_size is None and not given.replace_tokens
    )


def _tokens_for_base(given: VocabularyArguments) -> tuple[list[str], dict[str, str]]:
    tokens = list(dict.fromkeys(as_list(given.special_tokens)))
    for token in tokens:
        _check_spelling(token)
    return tokens, {role: token for role in sorted(USUAL_NAMES) if (token := getattr(given, role))}


def _special_tokens(given: VocabularyArguments) -> tuple[list[str], dict[str, str]]:
    tokens = list(DEFAULT_SPECIAL_TOKENS) if given.special_tokens is None else as_list(given.special_tokens)
    count = DEFAULT_RESERVED_TOKENS if given.num_reserved_tokens is None else given.num_reserved_tokens
    reserved = [f"<|reserved_{number}|>" for number in range(1, count + 1)]
    roles = {role: token for role in USUAL_NAMES if (token := getattr(given, role))}
    tokens += [token for token in dict.fromkeys(roles.values()) if token not in tokens + reserved]
    for role, names in USUAL_NAMES.items():
        if usual := [name for name in names if name in tokens]:
            roles.setdefault(role, usual[0])
    if len(tokens) == 1:
        roles.setdefault("eos_token", tokens[0])
    seen = set(reserved)
    for token in tokens:
        require(token not in seen, f"{token!r} is among the special and reserved tokens twice. List it once.")
        seen.add(token)
        _check_spelling(token)
    return tokens + reserved, dict(sorted(roles.items()))


def _check_spelling(token: str) -> None:
    """Refuse a special token that could be read as bytes, which the vocabulary writes as characters too."""
    try:
        text = token.encode()
    except UnicodeEncodeError:
        raise TokenmillError(f"The special token {token!a} is not valid Unicode. Choose another.") from None
    spelled = to_bytes(token)
    require(
        spelled is None or len(spelled) > 1,
        f"The special token {token!r} collides with the ordinary token for one byte, and would share its id. "
        "Choose another, such as '<|name|>'.",
    )
    require(
        spelled in (None, text),
        f"The special token {token!r} would not decode to itself, since a byte-level decoder reads its accented "
        "letters as bytes. Spell it in ASCII.",
    )
