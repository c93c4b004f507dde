import datetime

import pytest
from transformers import AutoTokenizer

from tokenmill.conversations.template import TODAY


@pytest.fixture(scope="module")
def theirs(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture
def our_date(monkeypatch):
    frozen = type("Frozen", (datetime.datetime,), {"now": staticmethod(lambda: TODAY)})
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", frozen)
