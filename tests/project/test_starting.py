"""What a command imports decides how soon it starts."""

import sys

from helpers import ROOT, command_line, run_ok


def test_help_imports_nothing_heavy():
    said = run_ok([sys.executable, "-X", "importtime", "-m", "tokenmill", "encode", "--help"], cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in said.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numba", "numpy", "pyarrow", "tokenizers", "datasets", "transformers"}


def test_encoding_local_text_imports_nothing_that_it_does_not_use(tmp_path, trained, corpus):
    python, *words = command_line("encode", train_file=corpus, tokenizer_name=trained, output_dir=tmp_path)
    said = run_ok([python, "-X", "importtime", *words])
    imported = {line.rpartition("|")[2].strip() for line in said.stderr.splitlines()}
    assert "tokenizers" in imported
    assert not imported & {"datasets", "transformers", "huggingface_hub", "pandas", "aiohttp", "tenacity", "jinja2"}


def test_a_few_single_calls_import_no_numpy(trained):
    program = "import sys, tokenmill; tokenmill.Tokenizer.from_pretrained(sys.argv[1]).encode('a'); print(*sys.modules)"
    assert not {"numpy", "numba", "pyarrow"} & set(
        run_ok([sys.executable, "-c", program, trained], cwd=ROOT).stdout.split()
    )
