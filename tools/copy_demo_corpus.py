"""Copy the source of Python's standard library into a folder, as real text that needs no download."""

import shutil
import sys
import sysconfig
from pathlib import Path

LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test"}  # tests hold broken text on purpose


def main() -> None:
    library, target = Path(sysconfig.get_path("stdlib")), Path(sys.argv[1])
    partial = target.with_name(f"{target.name}.partial")
    for source in library.rglob("*.py"):
        relative = source.relative_to(library)
        if not LEFT_OUT.intersection(relative.parts) and source.is_file() and source.stat().st_size:
            (partial / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, partial / relative)
    partial.rename(target)


if __name__ == "__main__":
    main()
