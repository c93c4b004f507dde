"""Run the benchmarks on any JSONL corpus, and print Markdown tables. Exits 1 if outputs disagree."""

import argparse
import tempfile
from pathlib import Path

from . import batches, buckets, conversations, families, peers, scaling, vocabularies, ways, windows
from .chart import draw
from .harness import Bench

_ALL = (
    *(peers.training, ways.large, ways.ways, peers.reference, buckets.buckets),
    *(batches.calls, batches.batches, batches.strings, families.families, windows.windows, conversations.conversations),
    *(scaling.cores, scaling.serial, scaling.sizes, scaling.unrepeating, scaling.startup),
    *(vocabularies.counting_once, vocabularies.extension, vocabularies.adaptation),
    *(vocabularies.superwords, vocabularies.superword_recipes),
)
SUITES = {suite.__name__: suite for suite in _ALL}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, help='JSONL files with a "text" field, one for each kind of text'
    )
    parser.add_argument("--large", nargs="+", type=Path, help="a larger corpus, for encoding (default: the same files)")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES), help="the suites to run")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of (default: 3)")
    parser.add_argument("--quick", action="store_true", help="leave out the trainers that take minutes")
    parser.add_argument("--no_peers", action="store_true", help="leave gigatoken out of the suites ways and cores")
    parser.add_argument("--cores", type=int, default=2, help="the cores that each process may use (default: 2)")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the headline times in")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(
            given.files,
            given.large or given.files,
            Path(folder),
            given.repeats,
            given.quick,
            not given.no_peers,
            given.cores,
        )
        print(f"Trained {bench.tokenizer.name} to warm up.")
        panels = [panel for name in given.only for panel in SUITES[name](bench)]
    if given.chart:
        given.chart.write_text(draw(panels), "utf-8")
    if bench.disagreements:
        raise SystemExit(f"Outputs disagree: {'; '.join(bench.disagreements)}.")


if __name__ == "__main__":
    main()
