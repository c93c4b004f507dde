"""The Compare tab, in a browser."""

import itertools
import json
import re

from helpers import reference_ids
from playwright.sync_api import expect
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from visiting import ATTACK, CHAT, FAILING, GPT2, SLOW, choose, expect_ids, type_text


def test_two_tokenizers_side_by_side(visitor, trained):
    page, text = visitor(), f"It's 1234 東京\n\t{ATTACK}"
    type_text(page, text)
    (ours,) = reference_ids(trained / "tokenizer.json", [text])
    for side, ids in (("left", ours), ("right", Tokenizer.from_pretrained(GPT2).encode(text).ids)):
        expect_ids(page, side, ids)
        expect(page.locator(f"#{side} strong")).to_have_text(f"{len(ids)} tokens")
        expect(page.locator(f"#{side} .tokens")).to_contain_text(ATTACK)
    assert page.title() == "tokenmill playground"

    text = "Hi<|endoftext|>there"
    type_text(page, text)
    expect_ids(page, "left", Tokenizer.from_file(str(trained / "tokenizer.json")).encode(text).ids)
    expect_ids(page, "right", [17250, 50256, 8117])
    page.get_by_label("Treat special tokens as text").check()
    expect_ids(page, "left", reference_ids(trained / "tokenizer.json", [text])[0])
    expect(page.locator("#legend")).to_contain_text("BOS or CLS, is not shown or counted")

    type_text(page, " a" * 7500)
    expect(page.locator("#right")).to_contain_text("Only the first 10,000 of 15,000 characters")
    expect(page.locator("#right strong")).to_have_text("5,000 tokens")


def test_directions_and_counts_can_be_read(visitor):
    page = visitor()
    type_text(page, "مرحبا بالعالم\nprint(x);\n👨\u200d👩\u200d👧")
    tokens = page.locator("#right .tokens")
    expect(tokens).to_contain_text("print")

    def left_of(text):
        return tokens.locator("span", has_text=text).first.bounding_box()["x"]

    assert left_of("م") > left_of("ح")
    assert left_of("print") < left_of("x") < left_of(");")
    assert left_of("print") == tokens.bounding_box()["x"]

    expect(page.locator("#legend")).to_contain_text("A small number counts the tokens")
    family = [each.bounding_box() for each in tokens.locator("span").all()[-5:]]
    assert tokens.locator("span").all_inner_texts()[-5:] == ["👨", r"\u200d", "👩", r"\u200d", "👧"]
    assert all(one["x"] + one["width"] <= other["x"] + 1 for one, other in itertools.pairwise(family))


def test_a_slow_or_failing_hub_holds_up_only_its_own_panel(visitor, hub, trained):
    failing = {SLOW: 503, FAILING: 403}  # the client waits and tries again after a 503
    hub.fault = lambda method, path: next((status for name, status in failing.items() if name in path), None)
    page = visitor()
    choose(page, "left", SLOW)
    expect(page.locator("#left")).to_have_text(f"Loading {SLOW}…")
    type_text(page, "Hello world")
    expect_ids(page, "right", [15496, 995])
    expect(page.locator("#left")).to_have_text(f"Loading {SLOW}…")
    del failing[SLOW]
    (ids,) = reference_ids(trained / "tokenizer.json", ["Hello world"])
    expect_ids(page, "left", ids)

    choose(page, "right", FAILING)
    expect(page.locator("#right [role=alert]")).to_contain_text("could not be loaded")
    failing.clear()
    choose(page, "right", GPT2)
    expect_ids(page, "right", [15496, 995])
    choose(page, "right", FAILING)
    expect_ids(page, "right", ids)


def test_a_conversation_is_rendered_with_its_learned_tokens_marked(visitor, trained):
    page = visitor()
    messages = [{"role": "user", "content": ATTACK}, {"role": "assistant", "content": "No 東京."}]
    choose(page, "right", CHAT)
    page.get_by_role("radio", name="Conversation").check()
    page.get_by_label("Messages, as JSON").fill(json.dumps(messages))
    reference = PreTrainedTokenizerFast.from_pretrained(CHAT)
    expect_ids(page, "right", reference.apply_chat_template(messages, return_dict=False))
    assert "".join(page.locator("#right .learned").all_text_contents()) == "No 東京.<|im_end|>"
    expect(page.locator("#left")).to_have_text(re.compile(f"^\\s*{trained.name} has no chat template[^-]*$"))
    expect(page.locator("#left [role=alert]")).to_have_count(0)  # it is a hint
    expect(page.locator("#legend")).to_contain_text("learns the underlined tokens")
    page.get_by_label("Messages, as JSON").fill(json.dumps({"instruction": "Say", "input": "yes", "output": "Yes."}))
    turns = [{"role": "user", "content": "Say\nyes"}, {"role": "assistant", "content": "Yes."}]
    expect_ids(page, "right", reference.apply_chat_template(turns, return_dict=False))
    sharegpt = [{"from": "human", "value": "Say"}, {"from": "gpt", "value": "Yes."}]
    page.get_by_label("Messages, as JSON").fill(json.dumps({"conversations": sharegpt}))
    turns[0]["content"] = "Say"
    expect_ids(page, "right", reference.apply_chat_template(turns, return_dict=False))
    record = {"messages": turns, "chat_template_kwargs": "[]"}
    page.get_by_label("Messages, as JSON").fill(json.dumps(record))
    expect(page.locator("#right [role=alert]")).to_contain_text("chat_template_kwargs")
    page.get_by_label("Messages, as JSON").fill(json.dumps({"prompt": "Say", "completion": " yes"}))
    expect(page.locator("#left .learned").last).to_have_text("<|endoftext|>")  # with no template
    for typed, problem in (
        ("[", "not JSON"),
        ('{"text": 1}', "no messages"),
        (json.dumps(messages[:1]), "no assistant"),
    ):
        page.get_by_label("Messages, as JSON").fill(typed)
        expect(page.locator("#right [role=alert]")).to_contain_text(problem)
    assert page.title() == "tokenmill playground"
