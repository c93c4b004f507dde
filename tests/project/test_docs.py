"""The docs' commands and Python run as they stand, and their links lead somewhere."""

import os
import re

import pytest
from helpers import ROOT, encode, run_ok, train

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CHECKS = """
assert window.shape == (1024,) and first_document[-1] == tokens.meta["eos_id"]
assert encoding.decode(encoding.encode("a b")) == "a b"
"""


def test_the_python_examples_run(tmp_path, corpus, documents, full_python):
    (tmp_path / "data/demo").mkdir(parents=True)
    for number, text in enumerate(documents[:100]):
        (tmp_path / f"data/demo/{number}.py").write_text(text, "utf-8")
    demo = train(tmp_path / "output/demo", train_file=corpus, vocab_size=800, export_tiktoken=True).output_dir
    encode(demo, train_file=corpus, val_fraction=0.1)
    blocks = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)]
    program = "\n".join(["import os; os.environ['TIKTOKEN_CACHE_DIR'] = ''", *blocks, CHECKS])
    run_ok([full_python, "-c", program], cwd=tmp_path)


def pattern_of(printed):
    """Numbers and spaces may differ. `...` stands for any text, and a log may come before the first line."""
    pattern = r"\s*".join(map(re.escape, printed.split())).replace(re.escape("..."), ".*")
    return ".*" + re.sub(r"\d+(,\d+)*", lambda _: r"[\d,]+", pattern) + r"\s*"


def test_the_tutorial_and_the_guides_run_as_printed(tmp_path, full_python):
    for name in ("args", "examples", "tools"):
        (tmp_path / name).symlink_to(ROOT / name)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment["PATH"] = f"{full_python.parent}{os.pathsep}{os.environ['PATH']}"
    pages = sorted(PAGES, key=lambda page: page.name != "tutorial.md")  # which makes the others' corpus
    blocks = re.findall(r"```console\n(.*?)```", "".join(page.read_text("utf-8") for page in pages), re.S)
    steps = re.split(r"^\$ ", "".join(blocks).replace("\\\n", ""), flags=re.M)[1:]
    assert len(steps) > 10
    for command, _, printed in (step.partition("\n") for step in steps):
        said = run_ok(["sh", "-c", f"{command} 2>&1"], cwd=tmp_path, env=environment).stdout
        assert re.fullmatch(pattern_of(printed), said, re.S), f"$ {command}\n{said}"
    assert (tmp_path / "output/tiny.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall("#+ (.*)", target.read_text("utf-8"))
            ]
