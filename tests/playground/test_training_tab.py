"""The Train tab, in a browser."""

import json
import re
import time
import zipfile

import pytest
from helpers import is_held_out, make_documents, write_jsonl
from playwright.sync_api import expect
from tokenizers import Tokenizer
from visiting import (
    ATTACK,
    MAX_UPLOAD_BYTES,
    choose,
    download,
    expect_ids,
    report_of,
    start,
    train_on,
    type_text,
    upload,
)


@pytest.fixture
def mine(tmp_path):
    return write_jsonl(tmp_path / "mine.jsonl", [f"{ATTACK} {text}" for text in make_documents(300)])


def wait_until(page, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(20)


def test_upload_train_read_and_download(visitor, space, mine, trained):
    page = visitor(viewport={"width": 390, "height": 800})
    page.get_by_role("tab", name="Train").click()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload a corpus").click()
    chooser.value.set_files(mine)
    expect(page.locator("#received")).to_contain_text("mine.jsonl")
    page.get_by_role("textbox", name="Special tokens").fill(f"<|endoftext|> {ATTACK[:37]}")
    start(page)
    report = report_of(page)
    expect(report.locator("h1")).to_contain_text("checks passed")
    expect(report.locator(".names")).to_have_text("Your tokenizer, measured on mine.jsonl")
    expect(report.locator(".sample").first).to_contain_text(ATTACK)
    expect(report.locator("#samples .chips")).to_contain_text(ATTACK[:37])
    expect(page.locator("#status")).to_contain_text(f"The report compares it with {trained.name}")
    expect(report.locator("#compression .legend")).to_contain_text(trained.name)
    expect(report.locator("#advice")).to_contain_text("Add text.")
    assert report.locator("code").count() == 0
    for table in report.locator("table").all():
        inner, outer = table.bounding_box(), table.locator("..").bounding_box()
        assert inner["width"] <= outer["width"] < 390

    files = download(page)
    assert not any(str(space.tmp).encode() in content for content in files.values())
    text = "Hi<|endoftext|>there"
    type_text(page, text)
    expect_ids(page, "right", Tokenizer.from_buffer(files["tokenizer.json"]).encode(text).ids)
    expect(page.locator("#right")).to_contain_text("trained on mine.jsonl")
    assert page.title() == "tokenmill playground"


def test_a_result_stays_and_says_when_it_is_out_of_date(tmp_path, visitor, mine):
    page = visitor()
    status, problem = page.locator("#status"), page.locator("#problem")
    train_on(page, mine)
    good = download(page)
    expect(status).not_to_contain_text("Out of date")

    for size in ("10", "9999999"):
        page.get_by_label("Vocabulary size").fill(size)
        expect(status).to_contain_text("Out of date: you have since changed the settings")
        start(page)
        expect(problem).to_have_text("“Vocabulary size” must be a whole number from 512 to 65,536 here.")
        expect(page.get_by_label("Vocabulary size")).to_have_value(size)
    assert download(page) == good
    page.reload()
    page.get_by_role("tab", name="Train").click()
    assert download(page) == good
    expect(status).to_contain_text("Trained on mine.jsonl")
    expect(status).not_to_contain_text("Out of date")

    upload(page, write_jsonl(tmp_path / "other.jsonl", make_documents(50)))
    expect(status).to_contain_text(re.compile("Trained on mine.jsonl.*Out of date", re.DOTALL))
    (tmp_path / "big.txt").write_bytes(b"a" * (MAX_UPLOAD_BYTES + 1))
    upload(page, tmp_path / "big.txt")
    expect(page.locator("#received")).to_have_text("big.txt is over the limit of 20 MB. Upload a part of it.")
    expect(page.locator("#limits")).to_contain_text("up to 20 MB")
    start(page)
    expect(problem).to_have_text("Upload a corpus first.")

    with zipfile.ZipFile(tmp_path / "packed.txt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "big.txt", "big.txt")
    upload(page, tmp_path / "packed.txt")
    expect(page.locator("#received [role=alert]")).to_contain_text("packed.txt is a zip file")
    assert download(page) == good


def test_a_remedy_names_a_control_that_works(visitor, mine):
    page = visitor()
    mine.write_bytes(mine.read_bytes().replace(b'{"text"', b'{"body"')[:-10])
    upload(page, mine)
    start(page)
    expect(page.locator("#problem")).to_contain_text("Fill in “Text column” with body")
    expect(page.locator("#problem")).not_to_contain_text("Skip")  # which would leave no record
    page.get_by_label("Text column").fill("body")
    start(page)
    expect(page.locator("#problem")).to_contain_text(re.compile("line 300: .* tick “Skip bad records”"))
    page.get_by_label("Skip bad records").check()
    start(page)
    expect(page.locator("#status")).to_contain_text("Skipped 1 bad record.")
    expect(page.locator("#problem")).to_have_text("")


def test_two_visitors_with_one_file_and_an_upload_while_training(tmp_path, visitor, space, mine):
    first, second = visitor(), visitor()
    held = []

    def hold_the_news(route):
        held.append(route) if "mine.jsonl" in route.request.post_data else route.continue_()

    first.route("**/gradio_api/run/predict*", hold_the_news)
    first.get_by_role("tab", name="Train").click()
    first.locator("input[type=file]").set_input_files(mine)
    wait_until(first, lambda: held)
    upload(second, mine)  # while the first visitor's copy still lies in the shared cache
    held[0].continue_()
    expect(first.locator("#received strong")).to_have_text("mine.jsonl")
    expect(second.locator("#received strong")).to_have_text("mine.jsonl")
    assert not [path for path in space.tmp.glob("tokenmill-uploads-*/*/*") if path.is_file()]

    upload(second, write_jsonl(tmp_path / "long.jsonl", make_documents(10_000)))
    start(second)
    wait_until(second, lambda: any(space.tmp.glob("tokenmill-training-*")))
    expect(second.get_by_role("button", name="Training, after")).to_be_disabled()
    upload(second, mine)
    expect(second.locator("#status")).to_contain_text(re.compile("Trained on long.jsonl.*Out of date", re.DOTALL))
    assert json.loads(download(second)["report.json"])["passed"]

    choose(first, "right", "Your tokenizer")
    expect(first.locator("#right")).to_contain_text("Train one in the other tab")


def test_a_reload_while_training_or_waiting(tmp_path, visitor, space, mine):
    first, second = visitor(), visitor()
    corpora = {first: write_jsonl(tmp_path / "long.jsonl", make_documents(10_000)), second: mine}
    for page, path in corpora.items():
        upload(page, path)
        page.get_by_label("Vocabulary size").fill("600")
    for page in corpora:
        start(page)
        expect(page.get_by_role("button", name="Training, after")).to_be_disabled()
    for page in (second, first):
        page.reload(wait_until="commit")
    for page, path in corpora.items():
        page.get_by_role("tab", name="Train").click()
        expect(page.locator("#status")).to_contain_text(f"Trained on {path.name}, with 600 ids")
        expect(page.locator("#status")).not_to_contain_text("Out of date")
        assert json.loads(download(page)["report.json"])["names"]["corpus"] == [path.name]


def test_a_text_with_no_blank_line_is_learned(tmp_path, visitor):
    texts = ("\n".join(["to be or not to be"] * 20 + [f"act {number}"]) for number in range(1000))
    (tmp_path / "play.txt").write_text(next(text for text in texts if is_held_out(text, 0.05)))
    page = visitor()
    train_on(page, tmp_path / "play.txt")
    assert "Ġnot" in json.loads(download(page)["vocab.json"])
