"""Run whole processes, and measure their time and peak memory."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
PEERS = (
    "gigabpe",
    "gigatoken",
    "ffbpe",
    "rustbpe",
    "fastokens",
    "snaptokens",
    "tokenizers==1.0.1",
    "tiktoken",
    "splintr-rs",
    "py-spy",  # no peer, but it samples who holds the GIL
)
VOCAB_SIZE, EOS = 32768, "<|endoftext|>"
VOCABULARY = {"vocab_size": VOCAB_SIZE, "special_tokens": EOS, "num_reserved_tokens": 0}


class Run(NamedTuple):
    seconds: float
    peak_gb: float
    cpu_seconds: float
    said: str = ""

    @property
    def answer(self) -> Any:
        """What a job printed last, as JSON."""
        return json.loads(self.said.splitlines()[-1])

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s | {self.peak_gb:.2f} GB"


@dataclass
class Bench:
    files: list[Path]
    large: list[Path]
    folder: Path
    repeats: int
    quick: bool
    has_peers: bool
    cores: int  # that each process may use
    disagreements: list[str] = field(default_factory=list)

    def run(self, words: Sequence[object], reads: Sequence[Path] = (), **environment: str) -> Run:
        """Its inputs are in the page cache when it starts, and no earlier run's output is still being written."""
        os.sync()
        for path in (file for top in reads for file in (top, *top.rglob("*")) if file.is_file()):
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            launch = [sys.executable, "-S", Path(__file__).with_name("timed.py"), self.cores, *words]
            code = subprocess.call(list(map(str, launch)), stdout=out, stderr=errors, env=os.environ | environment)
            out.seek(0)
            errors.seek(0)
            if code:
                raise SystemExit(f"{' '.join(map(str, words))} failed:\n{errors.read()[-2000:]}")
            said, _, figures = out.read().rstrip().rpartition("\n")
            seconds, peak_gb, cpu_seconds = json.loads(figures)
            return Run(seconds, peak_gb, cpu_seconds, said)

    def ours(self, script: str, files: Sequence[Path], name: str, *, fresh: bool = True, **options: object) -> Run:
        """Run a script into the folder `name`."""
        if fresh:
            shutil.rmtree(self.folder / name, ignore_errors=True)
        options |= {"output_dir": self.folder / name, "show_progress": False}
        options.setdefault("cache_dir", self.folder / name / "cache")  # or training would find an earlier run's counts
        options |= {} if options.keys() & {"sources", "dataset_name"} else {"train_file": list(files)}
        flags = [word for key, value in options.items() for word in (f"--{key}", *_as_list(value))]
        return self.run([sys.executable, "-m", "tokenmill", script, *flags], files)

    def train(self, files: Sequence[Path], name: str = "trained", **options: Any) -> Run:
        return self.ours("train", files, name, **dict[str, Any](VOCABULARY | options))

    def encode(self, files: Sequence[Path], name: str = "encoded", **options: Any) -> Run:
        options = dict[str, Any](tokenizer_name=self.tokenizer, val_fraction=0) | options
        return self.ours("encode", files, name, **options)

    def validate(self, files: Sequence[Path], name: str) -> Run:
        return self.ours("validate", files, name, fresh=False, tokenizer_name=self.tokenizer)

    def job(self, name: str, *words: object, files: Sequence[Path], peer: bool = False, **environment: str) -> Run:
        """Run a function of peer_jobs.py or own_jobs.py."""
        start = (
            [peers_python(), ROOT / "benchmarks/peer_jobs.py"]
            if peer
            else [sys.executable, "-m", "benchmarks.own_jobs"]
        )
        return self.run([*start, name, *words, *files], files, **environment)

    @property
    def tokenizer(self) -> Path:
        """Trained on first use, which also compiles the kernels."""
        if not (self.folder / "tokenizer").exists():
            self.run([sys.executable, "-m", "tokenmill", "compile"])
            self.train(self.files, "tokenizer")
        return self.folder / "tokenizer/tokenizer.json"

    def take_turns(self, runs: Mapping[str, Callable[[], Run]]) -> dict[str, list[Run]]:
        """Every repeat of each. They take turns, so that a slow spell of the machine falls on all."""
        rounds = [{name: run() for name, run in runs.items()} for _ in range(self.repeats)]
        return {name: [each[name] for each in rounds] for name in runs}

    def compare(
        self, runs: Mapping[str, Callable[[], Run]], by: Callable[[Run], float] = lambda run: run.seconds
    ) -> dict[str, Run]:
        """The median run of each."""
        middle = (self.repeats - 1) // 2
        return {name: sorted(repeats, key=by)[middle] for name, repeats in self.take_turns(runs).items()}

    def agree(self, what: str, same: bool) -> str:
        self.disagreements += [] if same else [what]
        return "identical" if same else "DIFFERENT"

    def part(self, files: Sequence[Path], size: float) -> Path:
        """About `size` bytes of lines, from all over the files."""
        step = max(round(sum(path.stat().st_size for path in files) / size), 1)
        path = self.folder / f"{files[0].stem}-{len(files)}-every-{step}.jsonl"
        if not path.exists():
            with path.open("wb") as part:
                part.writelines(line for number, line in enumerate(lines_of(files)) if number % step == 0)
        return path

    def write(self, name: str, texts: Iterable[str]) -> Path:
        with (self.folder / name).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
        return self.folder / name

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes())

    def digest(self, name: str = "encoded") -> str:
        return sha256_of(self.folder / name / "tokens/train.bin")

    def text_mb(self, name: str = "encoded") -> float:
        return sum(source["bytes"] for source in self.read(f"{name}/tokens/meta.json")["sources"].values()) / 1e6


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lines_of(files: Sequence[Path]) -> Iterator[bytes]:
    for path in files:
        with path.open("rb") as file:
            yield from file


def texts_of(files: Sequence[Path]) -> Iterator[str]:
    return (text for line in lines_of(files) if (text := json.loads(line)["text"]).strip())


def table(title: str, header: str, rows: Iterable[str]) -> None:
    """Print Markdown. A row is its cells with ` | ` between."""
    print(f"\n### {title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}", flush=True)
    for row in rows:
        print(f"| {row} |", flush=True)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def peers_python() -> Path:
    """An environment of their own, so that they are no dependency of the project."""
    folder = ROOT / ".envs/peers"
    installed = folder / f".installed-{'-'.join(PEERS)}"
    if not installed.exists():
        subprocess.check_call([sys.executable, "-m", "venv", folder])
        subprocess.check_call([folder / "bin/pip", "install", "-q", "numpy", *PEERS], stdout=sys.stderr)
        installed.touch()
    return folder / "bin/python"
