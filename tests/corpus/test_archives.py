"""Tar and zip archives give what their unpacked folders give."""

import gzip
import io
import random
import tarfile
import tracemalloc
import zipfile

import datasets
import pytest
from corpus_samples import COMPRESS, CONTENTS, TEXTS
from helpers import decoded, encoded, read, read_located, read_with_tally
from limits import set_limits

from tokenmill import TokenmillError


def tar(members, **options):
    """`members` are (name, bytes), or (name, type, link target)."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", **options) as archive:
        for name, *content in members:
            info = tarfile.TarInfo(name)
            if len(content) == 2:
                info.type, info.linkname = content
                archive.addfile(info)
            else:
                info.size = len(content[0])
                archive.addfile(info, io.BytesIO(content[0]))
    return stream.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return stream.getvalue()


PACK = {
    "a.tar": tar,
    "a.tgz": lambda members: gzip.compress(tar(members, format=tarfile.GNU_FORMAT)),
    "a.tar.zst": lambda members: COMPRESS[".zst"](tar(members)),
    "download": lambda members: COMPRESS[".bz2"](tar(members)),
    "a.ZIP": zipped,
    "stored": lambda members: zipped(members, zipfile.ZIP_STORED),
    "a.zip.gz": lambda members: gzip.compress(zipped(members)),
}
MEMBERS = [(f"data/{name}", data) for name, data in CONTENTS.items()] + [
    ("data.txt", b"after the folder"),
    ("data/é/" + "long" * 40, "UTF-16\r\n".encode("utf-16")),
    ("data/inner.jsonl.gz", gzip.compress(b'{"text":"compressed"}')),
    ("data/picture.png", b"\x89PNG\0"),
    ("data/empty", b""),
    ("data/_SUCCESS", b"{}"),
    ("data/._a.jsonl", b"\0\5\x16\7"),
    (".git/pointer", b"/annex/objects/a"),
    ("__MACOSX/data/a.txt", b"no"),
    ("inner.tar.xz", COMPRESS[".XZ"](tar([("b.txt", b"second"), ("a.txt", b"first")]))),
    ("inner.zip", zipped([("b.txt", b"fourth"), ("a.txt", b"third")])),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", PACK)
@pytest.mark.parametrize("held_bytes", [1 << 27, 150_000, 1000])
def test_an_archive_reads_as_its_folder(tmp_path, file, monkeypatch, name, held_bytes):
    set_limits(monkeypatch, archive_held_bytes=held_bytes, max_passes=99)
    members = random.Random(0).sample(MEMBERS, len(MEMBERS))
    for member, data in members:
        file(data, f"folder/{member}")
    documents, tally = read_with_tally(file(PACK[name](members), name))
    assert (documents, tally) == read_with_tally(tmp_path / "folder")
    assert len(documents) == len(CONTENTS) * len(TEXTS) + 7
    assert documents[-5:] == ["after the folder", "first", "second", "third", "fourth"]


def test_a_compressed_tar_that_is_too_large_to_sort_says_so(file, monkeypatch, caplog):
    set_limits(monkeypatch, archive_held_bytes=1)
    names = [f"{number:02}" for number in range(20, 0, -1)]
    assert read(file(PACK["a.tgz"]([(name, name.encode()) for name in names]), "a.tgz")) == names
    assert "read as stored" in caplog.text


def test_an_archive_beside_its_readme_is_encoded(tmp_path, file, trained):
    file("Two stories.\n", "shipped/README.md")
    file(PACK["a.tgz"]([("./b.txt", b"two"), ("./a.txt", b"one")]), "shipped/stories.tar.gz")
    options = {"tokenizer_name": trained, "val_fraction": 0}
    tokens = encoded(tmp_path / "out", train_file=tmp_path / "shipped", **options)
    assert decoded(tokens.train, trained) == ["Two stories.\n", "one", "two"]
    assert tokens.meta["sources"]["default"]["files"] == {"text": 3}


@pytest.mark.parametrize("name", ["a.tgz", "a.ZIP"])
def test_a_saved_dataset_in_an_archive(tmp_path, file, name):
    datasets.Dataset.from_dict({"text": TEXTS[:5]}).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"length": 1})
    members = [(f"saved/{path.name}", path.read_bytes()) for path in (tmp_path / "saved").iterdir()]
    assert read(file(PACK[name](members), name)) == TEXTS[:5]


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_links_and_paths_never_lead_outside(tmp_path, file, caplog, name):
    secret = file("outside", "secret.txt")
    members = [
        ("b.txt", b"old"),
        ("b.txt", b"inside"),
        ("a.txt", tarfile.LNKTYPE, "b.txt"),
        ("c.txt", tarfile.SYMTYPE, str(secret)),
        ("d.txt", tarfile.LNKTYPE, str(secret)),
        ("pipe", tarfile.FIFOTYPE, ""),
        ("../up.txt", b"up"),
    ]
    assert read(file(PACK[name](members), f"in/{name}")) == ["inside", "inside", "up"]
    assert "skipped 3 link file(s)" in caplog.text
    assert not (tmp_path / "up.txt").exists()


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_a_hard_link_to_an_inner_archive_is_read_again(file, name):
    members = [("a.zip", zipped([("a.txt", b"inner")])), ("b.zip", tarfile.LNKTYPE, "a.zip"), ("c.txt", b"last")]
    documents, _ = read_located(file(PACK[name](members), name))
    assert [(text, path[-5:]) for text, path, _ in documents] == [("inner", "a.txt")] * 2 + [("last", "c.txt")]


@pytest.mark.parametrize("name", PACK)
def test_errors_name_the_member_and_its_line(file, name):
    with pytest.raises(TokenmillError, match=rf"{name}/in/a\.jsonl, line 2: not valid JSON"):
        read(file(PACK[name]([("in/a.jsonl", b'{"text":"a"}\nbroken')]), name))
    with pytest.raises(TokenmillError, match=rf"{name}/a\.txt is a git-annex pointer"):
        read(file(PACK[name]([("a.txt", b"/annex/objects/a")]), name))


TWO = [("a.txt", b"first\n" * 100), ("b.txt", b"second\n" * 100)]


@pytest.mark.parametrize("name", PACK)
def test_a_cut_off_archive_is_an_error(file, name):
    whole = PACK[name](TWO)
    for end in [600, 1536, 1600, 2048, 3072] if name == "a.tar" else range(12, len(whole), 13):
        with pytest.raises(TokenmillError, match="cut off"):
            read(file(whole[:end], name), on_bad_record="skip")


def test_damage_and_joins_are_errors(file):
    stored = zipped(TWO, zipfile.ZIP_STORED)
    for data, name in (
        (tar(TWO).replace(b"b.txt", b"c.txt"), "a.tar"),
        (gzip.compress(tar(TWO)[:1536]), "a.tgz"),
        (tar(TWO) * 2, "a.tar"),
        (PACK["a.tgz"](TWO) * 2, "a.tgz"),
        (stored.replace(b"second", b"sEcond", 1), "a.zip"),
        (stored * 2, "a.zip"),
        (b"plain text", "a.zip"),
    ):
        with pytest.raises(TokenmillError, match="cut off or damaged"):
            read(file(data, name), on_bad_record="skip")


@pytest.mark.parametrize(("offset", "value", "message"), [(8, 1, "is encrypted"), (10, 9, "deflate64")])
def test_zip_members_that_cannot_be_read(file, offset, value, message):
    data = bytearray(zipped(TWO))
    data[data.index(b"PK\1\2") + offset] = value
    with pytest.raises(TokenmillError, match=rf"a\.zip/a\.txt.* {message}"):
        read(file(bytes(data), "a.zip"))


def test_office_files_and_packages_stay_binary(tmp_path, file):
    file("text", "a.txt")
    file(zipped([("[Content_Types].xml", b"<Types/>")]), "b.docx")
    file(zipped([("META-INF/MANIFEST.MF", b"x")]), "c.jar")
    assert read(tmp_path) == ["text"]
    with pytest.raises(TokenmillError, match="an Office file under another name"):
        read(file(zipped([("[Content_Types].xml", b"<Types/>")]), "b.csv"))


def test_a_bomb_is_refused_by_its_header(file):
    info = tarfile.TarInfo("a.txt")
    info.size = 1 << 40
    with pytest.raises(TokenmillError, match="over 500 times its size"):
        read(file(gzip.compress(info.tobuf() + b"a" * 10_000), "a.tgz"))
    info.type = tarfile.GNUTYPE_LONGNAME
    with pytest.raises(TokenmillError, match="a header is too large"):
        read(file(gzip.compress(info.tobuf(tarfile.GNU_FORMAT) + b"a" * 10_000), "a.tgz"))


def test_nested_archives_share_the_limits(file, monkeypatch):
    data = b"text"
    for depth in range(4):
        data = zipped([("a.zip" if depth else "a.txt", data)])
    with pytest.raises(TokenmillError, match="more than 3 deep"):
        read(file(data, "a.zip"))
    set_limits(monkeypatch, always_allowed_bytes=5_000_000)
    inner = zipped([("a.txt", b"a\n" * 500_000)])
    with pytest.raises(TokenmillError, match="over 500 times its size"):
        read(file(zipped([(f"{number}.zip", inner) for number in range(9)]), "a.zip"))


@pytest.mark.parametrize("name", ["a.tgz", "a.ZIP"])
def test_an_endless_line_in_a_member_is_refused_without_being_held(file, monkeypatch, name):
    set_limits(monkeypatch, max_document_bytes=2_000_000, archive_held_bytes=2_000_000)
    path = file(PACK[name]([("a.txt", b"a" * 40_000_000)]), name)
    tracemalloc.start()
    with pytest.raises(TokenmillError, match="larger than the limit of 2 MB"):
        read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000_000
