"""Make a folder that runs as a Hugging Face Space. It carries tokenmill's source, since tokenmill is not on PyPI."""

import argparse
import shutil
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
CARRIED_FOLDER = "tokenizers-offered"  # where app.py looks
CARRIED_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
GRADIO = "6.34.0"  # a Space names one release; this is the one that the tests drive
HEADER = f"""---
title: tokenmill playground
emoji: ⚙️
colorFrom: blue
colorTo: gray
sdk: gradio
sdk_version: {GRADIO}
python_version: "3.11"
app_file: app.py
license: apache-2.0
short_description: Compare tokenizers, and train your own
---

See how tokenizers cut your text, or upload a corpus and train a byte-level BPE tokenizer with tokenmill.
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument(
        "tokenizers", nargs="*", type=Path, help="tokenizer folders to offer, with their chat templates"
    )
    given = parser.parse_args()
    if given.folder.exists() and (given.folder.is_file() or any(given.folder.iterdir())):
        parser.exit(2, f"error: {given.folder} is not empty. Choose a new folder.\n")
    offered = {tokenizer.resolve().name: tokenizer / "tokenizer.json" for tokenizer in given.tokenizers}
    if len(offered) < len(given.tokenizers) or not all(path.is_file() for path in offered.values()):
        parser.exit(2, "error: each tokenizer must be a folder with a tokenizer.json, and have a name of its own.\n")
    shutil.copytree(ROOT / "tokenmill", given.folder / "tokenmill", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("app.py", "LICENSE"):
        shutil.copy(ROOT / name, given.folder)
    for name, path in offered.items():
        (given.folder / CARRIED_FOLDER / name).mkdir(parents=True)
        for file in filter(Path.is_file, map(path.with_name, CARRIED_FILES)):
            shutil.copy(file, given.folder / CARRIED_FOLDER / name)
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    (given.folder / "requirements.txt").write_text("\n".join([*dependencies, f"gradio=={GRADIO}\n"]), "utf-8")
    (given.folder / "README.md").write_text(HEADER, "utf-8")
    print(f"Made {given.folder}. Publish it with: hf upload USER/NAME {given.folder} --repo-type space")


if __name__ == "__main__":
    main()
