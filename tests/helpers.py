import functools
import hashlib
import json
import os
import pickle
import random
import secrets
import socket
import subprocess
import sys
import sysconfig
import typing
from pathlib import Path
from unittest import mock

import pytest
import xxhash
from hypothesis import strategies as st
from limits import set_limits
from tokenizers import Tokenizer

import tokenmill
from tokenmill.arguments.sources import source_specs
from tokenmill.cli.commands import run_command as run_command
from tokenmill.corpus.batch import Tally
from tokenmill.corpus.chunks import LineCounter
from tokenmill.corpus.plan import plan_corpus
from tokenmill.kernels.ragged import Ragged
from tokenmill.tokenizer.samples import EDGE_CASES
from tokenmill.tokenizer.samples import edge_cases as edge_cases
from tokenmill.tokenizer.samples import random_texts as random_texts

ROOT = Path(__file__).parent.parent
SCRIPTS = {"train": "run_train_tokenizer.py", "encode": "run_encode.py", "validate": "run_validate.py"}
# The special tokens of the `trained` fixture: <s>, <pad>, </s> and 29 more.
GPT2_STYLE = {
    "special_tokens": json.loads((ROOT / "args/gpt2_style_hub.json").read_bytes())["special_tokens"],
    "num_reserved_tokens": 0,
}
FORMATS = typing.get_args(typing.get_type_hints(tokenmill.EncodeArguments)["output_format"])
PIPELINES = [
    {"pre_tokenizer": name, "individual_digits": digits}
    for name in ("gpt2", "cl100k", "o200k")
    for digits in (False, True)
] + [{"add_prefix_space": True}, {"normalizer": "nfc"}, {"normalizer": "nfkc", "pre_tokenizer": "o200k"}]

# A few of every class that a pattern tells apart. U+11DE0 is a digit to Rust but not to the regex engine.
ASCII_PIECES = [*"aaabstZST 019'\n\r\t/.-_\x00\x0b\x1c", "  ", "'s", "'LL", "'re", "'Ve", "'d", "'m", "word", "Camel"]
OTHER_PIECES = [*"éÉſǅʰ語\u0301\u093e½४\xa0\u2028\u3000\x85😀ﬁ\U00011de0"]
texts = st.lists(st.sampled_from(ASCII_PIECES + OTHER_PIECES) | st.characters(codec="utf-8"), max_size=40).map("".join)


def pipeline_id(options):
    return "-".join(str(key if value is True else value) for key, value in options.items() if value)


def ragged(strings):
    return Ragged.from_bytes([text.encode() for text in strings])


@functools.cache
def _source_lines():
    library = Path(sysconfig.get_path("stdlib"))
    files = ("argparse.py", "difflib.py", "statistics.py", "textwrap.py")
    return [line for name in files for line in (library / name).read_text("utf-8").split("\n")]


def make_documents(count, seed=0):
    """Distinct documents of real code and prose, some with other scripts."""
    rng, lines = random.Random(seed), _source_lines()
    foreign = [text for text in EDGE_CASES if 10 < len(text) < 100 and "\r" not in text and "\0" not in text]
    documents = []
    for number in range(count):
        start = rng.randrange(len(lines))
        body = "\n".join(lines[start : start + rng.randrange(1, 16)])
        documents.append(f"{body} {rng.choice(foreign) if rng.random() < 0.3 else ''} #{seed}-{number}")
    return documents


def write_jsonl(path, documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents), "utf-8")
    return path


def is_held_out(text, fraction, seed=0):
    return xxhash.xxh3_64_intdigest(text.encode(), seed) < fraction * 2**64


def reference_ids(tokenizer_file, documents, parse_special_tokens=False):
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.encode_special_tokens = not parse_special_tokens
    return [encoding.ids for encoding in tokenizer.encode_batch(documents, add_special_tokens=False)]


def ids_of(split):
    return [document.tolist() for document in split.documents()]


def decoded(split, tokenizer_folder):
    return Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json")).decode_batch(ids_of(split))


def read_json(path):
    return json.loads(path.read_bytes())


def edit_json(path, change):
    value = read_json(path)
    change(value)
    path.write_text(json.dumps(value))


def snapshot(folder):
    """Each file's checksum, hidden files included."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def cache_for(folder):
    """The environment that gives a local output folder word counts of its own, so that two runs really both count."""
    name = hashlib.sha256(os.fsencode(os.path.abspath(folder))).hexdigest()[:12]
    return {} if "://" in str(folder) else {"XDG_CACHE_HOME": os.path.join(os.environ["XDG_CACHE_HOME"], name)}


def train(folder, dataset=None, **options):
    arguments = tokenmill.TrainArguments(output_dir=folder, show_progress=False, **options)
    with mock.patch.dict(os.environ, cache_for(folder)):
        return tokenmill.train_tokenizer(arguments, dataset=dataset)


def encode(folder, dataset=None, **options):
    arguments = tokenmill.EncodeArguments(output_dir=folder, show_progress=False, **options)
    return tokenmill.encode_corpus(arguments, dataset=dataset)


def encoded(folder, **options):
    return tokenmill.load_tokens(encode(folder, **options).tokens_dir)


def validate(folder, **options):
    return tokenmill.validate(tokenmill.ValidateArguments(output_dir=folder, show_progress=False, **options))


def failed_checks(folder, **options):
    """A test of token files lowers `max_eval_documents`, and then the tokenizer gets few random texts too."""
    with pytest.MonkeyPatch.context() as patch:
        if "max_eval_documents" in options:
            set_limits(patch, random_texts=20)
        checks = validate(folder, overwrite_output_dir=True, **options).checks
    return {check.name for check in checks if not check.passed}


def read_located(train_file=None, dataset=None, **options):
    """Return each document as (text, file, line), and their tally, as a worker in another process would read them.

    This skips the tokenizer and the output, which would make the readers' thousands of cases ten times as slow.
    """
    arguments = tokenmill.EncodeArguments(train_file=train_file, **options)
    (plan,) = plan_corpus(source_specs(arguments, dataset), Path(arguments.output_dir), show_progress=False)
    documents, tallies, counter = [], [], LineCounter()
    for chunk in plan.train.chunks:
        counter.start(chunk)
        for batch in map(counter.apply, pickle.loads(pickle.dumps(chunk)).read()):
            files = [plan.train.file_names[number] for number in batch["file"].tolist()]
            documents += zip(batch["text"].to_strings(), files, batch["line"].tolist(), strict=True)
            tallies.append(batch.tally)
    return documents, Tally.total(tallies)


def read_with_tally(train_file=None, **options):
    documents, tally = read_located(train_file, **options)
    return [text for text, _, _ in documents], tally


def read(train_file=None, **options):
    """The documents that a run would see."""
    return read_with_tally(train_file, **options)[0]


def command_line(name, *words, **options):
    """A shared dict may name a tokenizer, which training refuses as a flag."""
    if name == "train":
        options.pop("tokenizer_name", None)
    flags = [word for key, value in options.items() for word in (f"--{key}", str(value))]
    return [sys.executable, str(ROOT / SCRIPTS[name]), *map(str, words), *flags]


def run(command, **options):
    words = list(map(str, command))
    if "--output_dir" in words and {"train", str(ROOT / SCRIPTS["train"])} & set(words):
        options["env"] = options.get("env", os.environ) | cache_for(words[words.index("--output_dir") + 1])
    return subprocess.run(words, capture_output=True, text=True, timeout=600, **options)


def run_ok(command, **options):
    finished = run(command, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def watched(name, folder, kill_at=0, **options):
    """See watched.py."""
    return [
        sys.executable,
        ROOT / "tests" / "watched.py",
        kill_at,
        folder,
        name,
        *command_line(name, output_dir=folder, **options)[2:],
    ]


# No test may reach a real store, or ask the machine for credentials. The `bucket` fixture names its own endpoint.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:0"}
os.environ |= {"FSSPEC_GCS_TOKEN": "anon", "STORAGE_EMULATOR_HOST": "http://127.0.0.1:0"}
LOOPBACK = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(python):
    return [
        python.with_name("torchrun"),
        "--nproc_per_node",
        2,
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    ]


def counts_of(folder):
    """Where training into that folder keeps its word counts."""
    return Path(cache_for(folder)["XDG_CACHE_HOME"], "tokenmill/word_counts")
