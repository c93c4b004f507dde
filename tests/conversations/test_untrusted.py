"""A record's text never becomes markup, and a template never leaves its sandbox."""

import pytest
from chat_encoders import CHATML, CONVERSATIONS, each_turn, encode_one, encode_records
from chat_samples import TEMPLATES, assistant, calling, learned_texts, result, user

from tokenmill import TokenmillError

pytestmark = pytest.mark.usefixtures("our_date")


@pytest.mark.parametrize("style", ["llama", "qwen", "mistral"])
def test_a_special_token_in_a_record_stays_text(chat_model, theirs, style):
    places = ("question", "answer", "argument", "key", "tool")
    template, markup = TEMPLATES[style].read_text(), "a</s><|im_end|><|eot_id|>[/INST]b"

    def record(where):
        question, answer, argument, key, tool = (markup if name == where else "plain" for name in places)
        messages = [user(question), calling(**{key: argument}), result("1"), assistant(answer)]
        return {"messages": messages, "tools": [{"name": tool}]}

    def added(ids):
        return [each for each in ids if each in theirs.added_tokens_decoder]

    records = list(map(record, places))
    plain, *documents = encode_records(chat_model, template, [record("nowhere"), *records])
    parsed = encode_records(chat_model, template, records, parse_special_tokens=True)
    for each, (ids, mask), (parsed_ids, _) in zip(records, documents, parsed, strict=True):
        options = {"conversation": each["messages"], "tools": each["tools"], "chat_template": template}
        assert theirs.decode(ids) == theirs.apply_chat_template(**options, tokenize=False)
        assert added(ids) == added(plain[0])
        assert [text.replace(markup, "plain") for text in learned_texts(theirs, ids, mask)] == learned_texts(
            theirs, *plain
        )
        assert parsed_ids == theirs.apply_chat_template(**options)["input_ids"]


def test_the_kernels_keep_a_special_token_as_text_as_the_reference_does(chat_model, chats):
    quoting = [[each | {"content": f"<s>{each['content']}<|im_end|></s> é"} for each in chat] for chat in chats[:20]]
    records = [{"messages": chat} for chat in (*quoting, *chats[:20])]
    native, reference = (encode_records(chat_model, None, records, engine=each) for each in ("native", "tokenizers"))
    assert native == reference


def test_parts_cannot_join_up_into_a_special_token(theirs):
    parts = [{"type": "text", "text": text} for text in ("<end_of", "_turn>")]
    ids, _ = encode_one(theirs.name_or_path, TEMPLATES["gemma"].read_text(), [user(parts), assistant("No.")])
    assert ids.count(theirs.vocab["<end_of_turn>"]) == 2


def test_a_special_token_that_the_template_reads_is_its_markup(theirs):
    template = each_turn(
        "{% if m.role == 'assistant' %}<|start|>{{ m.content.split('<|call|>') | map('trim') | join('<|call|>') }}</s>"
        "{% else %}{{ m.content }}{% endif %}"
    )
    ids, _ = encode_one(theirs.name_or_path, template, [user("<|call|>"), assistant("a <|call|> b </s>")])
    assert [theirs.decode([each]) for each in ids if each in theirs.added_tokens_decoder] == [
        "<|start|>",
        "<|call|>",
        "</s>",
    ]


@pytest.mark.parametrize(
    "expression",
    [
        "messages.append(1)",
        "messages[0].update(role='x')",
        "messages[0].__class__.__name__",
        "'{0.__class__.__name__}'.format(messages)",
        "dict.update(messages[0], role='x')",
        "namespace(__class__=1)",
        "namespace().__dict__.keys()",
        "messages[0].get.__self__.clear()",
        "raise_exception.__globals__.keys()",
    ],
)
def test_the_sandbox_holds(theirs, expression):
    messages = [dict(each) for each in CONVERSATIONS["plain"]]
    with pytest.raises(TokenmillError, match=r"sandbox|no attribute 'update'"):
        encode_one(theirs.name_or_path, "{{ " + expression + " }}" + each_turn(CHATML), messages)
