"""Encode a few conversations under any template, through the public API."""

import tempfile
from pathlib import Path

from chat_samples import assistant, calling, masked_documents, result, system, user
from helpers import encoded

ROLES = {"bos_token": "<s>", "eos_token": "</s>"}
CHATML = "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
CONVERSATIONS = {
    "plain": [system("Be brief."), user("One?"), assistant("Yes."), user("Two?"), assistant("No.")],
    "spaces": [user(" One?\n"), assistant("\tYes. "), user("Two?"), assistant("No. "), user("Unanswered")],
    "echoes": [system("Same"), user("Same"), assistant("Same"), user("assistant"), assistant("user")],
    "empty": [user("One?"), assistant(""), user(""), assistant("No.")],
    "reasoning": [user("1?"), assistant("Yes.", reasoning_content="Old"), user("2?"), assistant("No.", thinking="New")],
    "think": [user("1?"), assistant("<think>Old</think>\nYes."), user("2?"), assistant("<think>New</think>\nNo.")],
    "tools": [user("Rain?"), calling(city='"Oslo"'), result("Wet"), calling(days=2), result("Dry"), assistant("No.")],
}


def each_turn(body, after=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


def encode_records(model, template, records, **options):
    """Return the ids and the mask of each document. `model` is a folder or a Hub id, and `template` is Jinja."""
    options = {"messages_column": None if "completion_column" in options else "messages", "val_fraction": 0} | options
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if template:
            options["chat_template"] = folder / "a.jinja"
            options["chat_template"].write_text(template, "utf-8")
        return masked_documents(encoded(folder, dataset=records, tokenizer_name=model, num_workers=1, **options).train)


def encode_one(model, template, messages, tools=None, variables=None, **options):
    """Return the ids and the mask of one conversation."""
    record = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
    (document,) = encode_records(model, template, [record], **options)
    return document
