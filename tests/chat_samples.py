"""Conversations, templates and tokenizers for the tests of masks and packing."""

import json
import random
import re
import shutil

from helpers import ROOT, edit_json, make_documents
from tokenizers import Tokenizer

TEMPLATES = {path.stem: path for path in sorted((ROOT / "tests/fixtures/chat_templates").glob("*.jinja"))}
_MARKER = re.compile(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]+\]")
SPECIAL = sorted(
    {marker for path in TEMPLATES.values() for marker in _MARKER.findall(path.read_text())} | {"<s>", "</s>"}
)
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": {}}}]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def calling(content="", **arguments):
    call = {"type": "function", "id": "123456789", "function": {"name": "weather", "arguments": arguments}}
    return assistant(content, tool_calls=[call])


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "123456789"}


def make_chats(count, seed=0):
    """Distinct conversations of one to three exchanges, some with a system turn."""
    rng = random.Random(seed)
    texts = iter(text for text in make_documents(8 * count, seed) if not _MARKER.search(text) and "s>" not in text)
    chats = []
    for _ in range(count):
        roles = [system] * rng.randrange(2) + [user, assistant] * rng.randrange(1, 4)
        chats.append([role(next(texts)[-rng.randrange(8, 200) :]) for role in roles])
    return chats


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_chats(path, chats):
    return write_records(path, [{"messages": chat} for chat in chats])


def with_markers(source, folder, template="qwen"):
    """A copy of a tokenizer, with the special tokens of all the templates, and one of those as its own."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("training.json", "vocab.json", "merges.txt", ".*"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(bos_token="<s>", eos_token="</s>"))
    shutil.copy(TEMPLATES[template], folder / "chat_template.jinja")
    return folder


def learned_texts(tokenizer, ids, mask):
    """Each run of learned tokens, decoded."""
    runs = []
    for place, token_id in enumerate(ids):
        if mask[place] and not (place and mask[place - 1]):
            runs.append([])
        if mask[place]:
            runs[-1].append(int(token_id))
    return [tokenizer.decode(run) for run in runs]


def masked_documents(split):
    """Each document's ids and mask, as lists."""
    starts = [split.first_token(number) for number in range(split.num_documents)]
    bounds = zip(starts, [*starts[1:], len(split)], strict=False)
    return [(split[start:stop].tolist(), split.loss_mask[start:stop].tolist()) for start, stop in bounds]
