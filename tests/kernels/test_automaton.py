"""Any regex splits as it does in the reference, or is refused."""

import random

import numpy as np
import pytest
from helpers import ragged
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from tokenizers import Regex, pre_tokenizers

from tokenmill.kernels import automaton
from tokenmill.tokenizer import regex_automaton as regex
from tokenmill.tokenizer.files import NotNativeError
from tokenmill.tokenizer.patterns import DIGITS_FROM_RIGHT_SPELLINGS
from tokenmill.tokenizer.regex_automaton import Pattern, automaton_of
from tokenmill.tokenizer.steps import GroupDigits, PreTokenizer, Split

BEHAVIORS = {
    "Isolated": "isolated",
    "Removed": "removed",
    "Contiguous": "contiguous",
    "MergedWithPrevious": "merged_with_previous",
    "MergedWithNext": "merged_with_next",
}
CHARS = [*"aaabesSK 1\n", *"é語ſß४\u212a😀_{]²\r"]
ATOMS = [*"aabes 1é語😀.{]", r"\n", r"\s", r"\S", r"\w", r"\d", r"\p{L}", r"\P{N}", r"\x61", r"\x{8a9e}", r"\u00e9"]
ATOMS += [
    "[ab]",
    "[^a]",
    "[]a]",
    r"[^\s\p{L}]",
    r"[\p{L}&&[^a-e]]",
    "[[:upper:]_]",
    "k",
    r"\W",
    r"[\w]",
    r"\h",
    r"\p{Lu}",
]
ANCHORS = ["^", "$", r"\A", r"\z", r"\b", r"\B"]
QUANTIFIERS = [
    *"??**++",
    "??",
    "*?",
    "+?",
    "?+",
    "*+",
    "++",
    "{2}",
    "{1,3}",
    "{,2}",
    "{2,}",
    "{1,2}?",
    "{2}?",
    "{1,2}+",
]


def random_pattern(rng, depth=2):
    def atom():
        kind = rng.random()
        if kind < 0.07:
            return rng.choice(ANCHORS)
        if kind < 0.2:
            options = rng.choices([*ATOMS, "$", r"\s+"], k=rng.choice([1, 1, 2]))
            return f"(?{rng.choice(['=', '!', '<=', '<!'])}{'|'.join(options)})"
        body = rng.choice(ATOMS)
        if kind < 0.4 and depth:
            opening = rng.choice(["", "?:", "?:", "?i:", "?m:", "?-i:", "?>", "?:a(?i)"])
            body = f"({opening}{random_pattern(rng, depth - 1)})"
        return body + rng.choice(QUANTIFIERS) * (rng.random() < 0.45)

    return "|".join("".join(atom() for _ in range(rng.choice([1, 1, 2, 3]))) for _ in range(rng.choice([1, 1, 2, 4])))


def random_text(rng):
    chars = rng.sample(CHARS, rng.choice([2, 4, len(CHARS)]))
    return "".join(rng.choice(chars) * rng.choice([1] * 30 + [2, 3, 3, 45]) for _ in range(rng.randrange(25)))


def native_pieces(pattern, texts, behavior="Isolated", invert=False):
    pieces = PreTokenizer((Split(Pattern("regex", pattern), behavior, invert),)).apply(ragged(texts))
    words = pieces.texts.to_strings()
    return [words[pieces.first_pieces[row] : pieces.first_pieces[row + 1]] for row in range(len(texts))]


def reference_pieces(pattern, texts, behavior="Isolated", invert=False):
    split = pre_tokenizers.Split(Regex(pattern), BEHAVIORS[behavior], invert)
    return [[piece for piece, _ in split.pre_tokenize_str(text)] for text in texts]


@pytest.fixture(autouse=True)
def no_tables_on_disk(monkeypatch):
    monkeypatch.setattr(regex, "cache_folder", lambda: None)


def check_random_pattern(rng):
    """Returns whether there was anything to compare."""
    pattern = random_pattern(rng)
    case = (pattern, [random_text(rng) for _ in range(12)], rng.choice([*BEHAVIORS, "Isolated"]), rng.random() < 0.3)
    try:
        expected = reference_pieces(*case)
    except BaseException:  # not a valid regex, or one on which the reference gives up
        return False
    try:
        assert native_pieces(*case) == expected, case
    except NotNativeError:
        return False
    return True


@pytest.mark.slow
@settings(max_examples=200)
@given(st.randoms(use_true_random=True))
def test_generated_patterns_split_as_in_the_reference(rng):
    if not check_random_pattern(rng):
        reject()


@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("pattern", ["a", "e|a+b| ", "a*", "(?=a)", "(?<!a)e+|^b$", r"\Aa|b\z"])
def test_every_behavior(pattern, behavior, invert):
    rng = random.Random(0)
    texts = [random_text(rng) for _ in range(200)]
    assert native_pieces(pattern, texts, behavior, invert) == reference_pieces(pattern, texts, behavior, invert)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(a)\1", "back-reference"),
        ("a(?=bc)", "looks ahead by more than one"),
        ("(?<!ab)c", "looks behind by more than one"),
        ("[ab]*a[ab]{20}", "too many states"),
        ("(?:a{999}){999}", "too many states"),
        ("(?:a*)*b", "can be empty"),
        ("(?>a|ab)c", "atomic group"),
        ("(?i:ss)", "ignores case in 'ss'"),
        ("(?i:[ßx])", "can then match two letters"),
        (r"a\Z", "at character 2"),
        ("(?x) a", "at character 1"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_its_reason(pattern, reason):
    with pytest.raises(NotNativeError, match=reason):
        automaton_of(Pattern("regex", pattern))


class CountedText:
    """Text that counts how often it is read."""

    def __init__(self, data):
        self.data = data
        self.reads = 0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, at):
        self.reads += 1
        return self.data[at]


@pytest.mark.parametrize("pattern", ["e*b", "e*b|e", "(?:eee)*b|(?:ee)*a|e", "e+?b|e{2}"])
def test_the_bytes_read_grow_in_step_with_the_text(monkeypatch, pattern):
    """The kernel runs as plain Python, so that its reads can be counted."""
    for name in (
        "find_matches",
        "_run",
        "_match_end",
        "_next_candidate",
        "_read_class",
        "_start_state",
        "_cut",
        "byte_at",
    ):
        monkeypatch.setattr(automaton, name, getattr(automaton, name).py_func)
    split = automaton.find_matches
    counted = []
    monkeypatch.setattr(
        automaton, "find_matches", lambda text, *rest: counted.append(CountedText(text)) or split(counted[-1], *rest)
    )
    for size in (300, 900):
        assert native_pieces(pattern, ["e" * size]) == reference_pieces(pattern, ["e" * size])
    assert counted[1].reads < 4 * counted[0].reads


@pytest.mark.parametrize(("pattern", "pieces"), [(r" *\n| ", 3_000_000), (r" *\n", 1), (r"(?:  )*e|  ", 1_500_000)])
def test_megabytes_of_one_character(pattern, pieces):
    assert len(PreTokenizer((Split(Pattern("regex", pattern)),)).words(ragged([" " * 3_000_000]))) == pieces


def test_tables_are_kept_on_disk_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(regex, "cache_folder", lambda: tmp_path)
    built = []
    build = regex.build_automaton
    monkeypatch.setattr(regex, "build_automaton", lambda *args, **named: built.append(1) or build(*args, **named))
    load = automaton_of.__wrapped__
    first = load(Pattern("regex", "ab+"))
    assert all(map(np.array_equal, first, load(Pattern("regex", "ab+"))))
    assert len(built) == 1
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-99])
    assert all(map(np.array_equal, first, load(Pattern("regex", "ab+"))))
    assert len(built) == 2


@given(st.lists(st.text("1111234४½\U00011de0a ,\n", max_size=24), max_size=6))
def test_digits_from_the_right_are_cut_as_by_each_spelling(texts):
    pieces = PreTokenizer((GroupDigits(),)).apply(ragged(texts))
    words = pieces.texts.to_strings()
    found = [words[pieces.first_pieces[row] : pieces.first_pieces[row + 1]] for row in range(len(texts))]
    for pattern in DIGITS_FROM_RIGHT_SPELLINGS:
        assert found == reference_pieces(pattern, texts)
