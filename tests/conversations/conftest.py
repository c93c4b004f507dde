import datetime

import pytest
from transformers import AutoTokenizer

from tokenmill.conversations.sandbox import TODAY
from tokenmill.tokenizer.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return Tokenizer.from_pretrained(chat_model)


@pytest.fixture(scope="module")
def theirs(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture
def our_date(monkeypatch):
    frozen = type("Frozen", (datetime.datetime,), {"now": staticmethod(lambda: TODAY)})
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", frozen)
