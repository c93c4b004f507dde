"""The docs' Python runs as it stands, and their links lead somewhere."""

import re

import pytest
from helpers import ROOT, encode, run_ok, train

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CHECKS = """
assert inputs.shape == targets.shape == (8, 1024) and first_document[-1] == tokens.meta["eos_id"]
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall("#+ (.*)", target.read_text("utf-8"))
            ]
