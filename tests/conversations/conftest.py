import datetime

import pytest
from transformers import AutoTokenizer

TODAY = datetime.datetime(2024, 7, 26)  # as the docs say


@pytest.fixture(scope="module")
def theirs(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture
def our_date(monkeypatch):
    frozen = type("Frozen", (datetime.datetime,), {"now": staticmethod(lambda: TODAY)})
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", frozen)
