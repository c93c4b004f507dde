"""What a visitor does on the playground's page."""

import zipfile

from playwright.sync_api import expect

GPT2, CHAT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOW, FAILING = "google-t5/t5-small", "google-bert/bert-base-uncased"
MAX_UPLOAD_BYTES = 20_000_000
ATTACK = "<script>document.title='run'</script>${document.title='run'}{{x}}<img/src=x/onerror=document.title='run'>"


def choose(page, side, label):
    page.get_by_role("tab", name="Compare").click()
    page.get_by_label(f"Tokenizer on the {side}").click()
    page.get_by_role("option", name=label).click()


def type_text(page, text):
    page.get_by_role("tab", name="Compare").click()
    page.get_by_role("textbox", name="Text", exact=True).fill(text)


def expect_ids(page, side, ids):
    expect(page.locator(f"#{side} .mill-ids")).to_have_text(" ".join(map(str, ids)))


def upload(page, path):
    page.get_by_role("tab", name="Train").click()
    page.locator("input[type=file]").set_input_files(path)
    expect(page.locator("#received")).to_contain_text(path.name)


def start(page):
    page.get_by_role("button", name="Train the tokenizer").click()


def train_on(page, path):
    upload(page, path)
    start(page)
    expect(report_of(page).locator(".names")).to_contain_text(path.name)


def report_of(page):
    return page.frame_locator("#result iframe")


def download(page, frame=None):
    """The zip's files, by name."""
    with page.expect_download() as started:
        (frame or page).get_by_role("link", name="Download the tokenizer").click()
    with zipfile.ZipFile(started.value.path()) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
