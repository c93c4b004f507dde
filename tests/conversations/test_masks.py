"""What is learned, in each style of template. The expected texts are written out, and the ids are transformers'."""

import re
from pathlib import Path

import pytest
from chat_encoders import CHATML, CONVERSATIONS, ROLES, each_turn, encode_one, encoder_of
from chat_samples import TEMPLATES, TOOLS, assistant, learned_texts, system, user
from helpers import run_ok, texts
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from tokenmill import TokenmillError
from tokenmill.conversations.encoding import encode_conversation
from tokenmill.conversations.marks import UncertainError
from tokenmill.corpus.conversations import conversation_of
from tokenmill.tokenizer.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("our_date")
CALLS = ['{"city": "\\"Oslo\\""}', '{"days": 2}']
NO_THOUGHT = "<think>\n\n</think>\n\n"


def ending(marker, *contents, start=""):
    return [start + content + marker for content in contents]


def simple_style(marker, *, trims, start=""):
    """What is learned where a template only frames each content."""
    return {
        "plain": ending(marker, "Yes.", "No.", start=start),
        "spaces": ending(marker, *(("Yes.", "No.") if trims else ("\tYes. ", "No. ")), start=start),
        "echoes": ending(marker, "Same", "user", start=start),
        "empty": ending(marker, "", "No.", start=start),
        "reasoning": ending(marker, "Yes.", "No.", start=start),
        "think": ending(marker, "<think>Old</think>\nYes.", "<think>New</think>\nNo.", start=start),
    }


FINAL = "<|channel|>final<|message|>"
LEARNED = {
    "llama": simple_style("<|eot_id|>", trims=True)
    | {"tools": [*(f'{{"name": "weather", "parameters": {call}}}<|eom_id|>' for call in CALLS), "No.<|eot_id|>"]},
    "gemma": simple_style("<end_of_turn>", trims=True),
    "mistral": simple_style("</s>", trims=True, start=" ")
    | {
        "tools": [
            *(f'[TOOL_CALLS] [{{"name": "weather", "arguments": {call}, "id": "123456789"}}]</s>' for call in CALLS),
            " No.</s>",
        ]
    },
    "qwen": {
        "plain": ending("<|im_end|>", "Yes.", NO_THOUGHT + "No."),
        "spaces": ending("<|im_end|>", "\tYes. ", "No. "),
        "echoes": ending("<|im_end|>", "Same", NO_THOUGHT + "user"),
        "empty": ending("<|im_end|>", "", NO_THOUGHT + "No."),
        "reasoning": ending("<|im_end|>", "Yes.", "<think>\nNew\n</think>\n\nNo."),
        "think": ending("<|im_end|>", "Yes.", "<think>\nNew\n</think>\n\nNo."),
        "tools": ending(
            "<|im_end|>",
            *(f'<tool_call>\n{{"name": "weather", "arguments": {call}}}\n</tool_call>' for call in CALLS),
            NO_THOUGHT + "No.",
        ),
    },
    "gpt_oss": {
        "plain": [f"{FINAL}Yes.<|end|>", f"{FINAL}No.<|return|>"],
        "spaces": [f"{FINAL}\tYes. <|end|>", f"{FINAL}No. <|end|>"],
        "echoes": [f"{FINAL}Same<|end|>", f"{FINAL}user<|return|>"],
        "empty": [f"{FINAL}<|end|>", f"{FINAL}No.<|return|>"],
        "reasoning": [
            f"{FINAL}Yes.<|end|>",
            f"<|channel|>analysis<|message|>New<|end|><|start|>assistant{FINAL}No.<|return|>",
        ],
        "tools": [
            *(f" to=functions.weather<|channel|>commentary<|message|>{call}<|call|>" for call in CALLS),
            f"{FINAL}No.<|return|>",
        ],
    },
}


def learned(tokenizer, template, messages, loss_on="assistant", **variables):
    return learned_texts(tokenizer, *encode_one(encoder_of(tokenizer, template, loss_on), messages, **variables))


@pytest.mark.parametrize(("style", "name"), [(style, name) for style in LEARNED for name in LEARNED[style]])
def test_each_style(tokenizer, theirs, style, name):
    template, messages = TEMPLATES[style].read_text(), CONVERSATIONS[name]
    tools = TOOLS if name == "tools" else None
    ids, mask = encode_one(encoder_of(tokenizer, template), messages, tools)
    assert ids == theirs.apply_chat_template(messages, tools=tools, chat_template=template)["input_ids"]
    assert learned_texts(tokenizer, ids, mask) == LEARNED[style][name]
    assert learned(tokenizer, template, messages, "last_assistant", tools=tools) == LEARNED[style][name][-1:]


def test_what_the_generation_prompt_supplies_is_not_learned(tokenizer):
    found = learned(tokenizer, TEMPLATES["qwen"].read_text(), CONVERSATIONS["plain"], enable_thinking=False)
    assert found == ending("<|im_end|>", "Yes.", "No.")


PROMPT = "{{ '<|im_start|>assistant\n' }}"
IF_ASKED = "{% if add_generation_prompt %}" + PROMPT + "{% endif %}"
ODD_TEMPLATES = {
    "no generation prompt": (each_turn(CHATML), ending("<|im_end|>", "Yes.", "No.")),
    "always prompts": (each_turn(CHATML, PROMPT), ending("<|im_end|>", "Yes.", "No.")),
    "a prompt that opens a thought": (
        each_turn(CHATML, IF_ASKED.replace("\n", "\n<think>\n")),
        ending("<|im_end|>", "Yes.", "No."),
    ),
    "EOS after all": (
        each_turn(CHATML, "{% if add_generation_prompt %}" + PROMPT + "{% else %}</s>{% endif %}"),
        ending("<|im_end|>", "Yes.", "No."),
    ),
    "an open last turn": (
        each_turn(
            "{{ '<|im_start|>' + m.role + '\n' + m.content }}"
            "{% if not loop.last or add_generation_prompt %}{{ '<|im_end|>\n' }}{% endif %}",
            IF_ASKED,
        ),
        ["Yes.<|im_end|>", "No."],
    ),
    "plain text": (
        each_turn("{{ '### ' + m.role | title + ':\n' + m.content + '\n\n' }}", "### Assistant:"),
        ending("\n\n", "Yes.", "No.", start="\n"),
    ),
    "markers that are no tokens": (
        each_turn("{{ '<' + m.role + '>\n' + m.content + '\n</' + m.role + '>\n' }}"),
        ending("\n</assistant>", "Yes.", "No."),
    ),
    "the header follows the question": (
        each_turn("{{ m.content + ('</s>' if m.role == 'assistant' else '<|start|>' if m.role == 'user' else '') }}"),
        ending("</s>", "Yes.", "No."),
    ),
    "numbered turns": (
        each_turn("{{ '<|start|>' ~ m.role ~ '<|message|>' ~ m.content ~ '\n(end of ' ~ loop.index ~ ')<|end|>' }}"),
        ["Yes.\n(end of 3)<|end|>", "No.\n(end of 5)<|end|>"],
    ),
    "built in a variable": (
        "{% set all = namespace(text='') %}"
        + each_turn("{% set all.text = all.text ~ '<|start|>' ~ m.role ~ '\n' ~ m.content ~ '<|end|>\n' %}")
        + "{{ all.text | trim }}",
        ending("<|end|>", "Yes.", "No."),
    ),
    "JSON": (
        each_turn("{{ m | tojson(ensure_ascii=true) }}</s>"),
        ending('"}</s>', "Yes.", "No."),
    ),
    "a changed case": (
        each_turn(CHATML.replace("m.content", "m.content | upper"), IF_ASKED),
        ["YES.<|im_end|>", "NO.<|im_end|>"],
    ),
    "cut contents": (
        each_turn(CHATML.replace("m.content", "m.content[:2]"), IF_ASKED),
        ["Ye<|im_end|>", "No<|im_end|>"],
    ),
    "only the last exchange": (
        each_turn("{% if loop.revindex < 3 %}" + CHATML + "{% endif %}", IF_ASKED),
        None,
    ),
    "in reverse": ("{% for m in messages | reverse %}" + CHATML + "{% endfor %}" + IF_ASKED, None),
    "all questions first": (
        "{% for m in messages | sort(attribute='role', reverse=true) %}" + CHATML + "{% endfor %}" + IF_ASKED,
        ending("<|im_end|>", "Yes.", "No."),
    ),
    "cut contents, and a count first": (
        "{{ messages | length }}" + each_turn(CHATML.replace("m.content", "m.content[:2]"), IF_ASKED),
        None,
    ),
    "marks around everything": (each_turn("{% generation %}" + CHATML + "{% endgeneration %}"), None),
    "marks around nothing": (each_turn(CHATML + "{% generation %}{% endgeneration %}"), None),
}


@pytest.mark.parametrize("name", ODD_TEMPLATES)
def test_odd_templates_get_the_right_mask_or_none(tokenizer, name):
    template, expected = ODD_TEMPLATES[name]
    encoder = encoder_of(tokenizer, template)
    conversation = conversation_of({"messages": CONVERSATIONS["plain"]})
    if expected is None:
        with pytest.raises(UncertainError):
            encoder.render(conversation)
    else:
        text, edges, *_ = encoder.render(conversation)
        assert [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)] == expected


MARKED = each_turn(
    "{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content | trim }}{% endgeneration %}{% generation %}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}",
    IF_ASKED,
)


def without_marks(template):
    return re.sub(r"(\{%-?\s*(?:end)?)generation", r"\1with", template)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3), st.booleans())
def test_any_text_gets_transformers_mask_with_or_without_marks(tokenizer, theirs, exchanges, has_name):
    more = {"name": "Ada"} if has_name else {}  # which takes the long way round
    messages = [each for question, answer in exchanges for each in (user(question, **more), assistant(answer))]
    assume(not any("<|" in message["content"] for message in messages))
    expected = theirs.apply_chat_template(messages, chat_template=MARKED, return_assistant_tokens_mask=True)
    for template in (MARKED, without_marks(MARKED)):
        ids, mask = encode_one(encoder_of(tokenizer, template), messages)
        assert (ids, mask) == (expected["input_ids"], expected["assistant_masks"])


def test_marks_are_followed_for_some_turns_only(tokenizer):
    assert learned(tokenizer, MARKED, CONVERSATIONS["empty"], "last_assistant") == ["No.<|im_end|>"]
    weighted = [user("1?"), assistant("Yes."), user("2?"), assistant("No.", weight=0)]
    assert learned(tokenizer, MARKED, weighted) == learned(tokenizer, without_marks(MARKED), weighted)
    assert learned(tokenizer, MARKED, weighted) == ["Yes.<|im_end|>"]


def test_one_conversation(tokenizer):
    ids, mask = encode_conversation(tokenizer, CONVERSATIONS["plain"])
    assert learned_texts(tokenizer, ids, mask) == LEARNED["qwen"]["plain"]
    with pytest.raises(TokenmillError, match="no assistant turn"):
        encode_conversation(tokenizer, [user("Hi")])
    with pytest.raises(TokenmillError, match="Roles must alternate"):
        encode_conversation(tokenizer, [assistant("Hi")], chat_template=TEMPLATES["gemma"].read_text())


@pytest.mark.slow
def test_smollm3_with_and_without_its_marks():
    """Its marks also cover the header, the empty thought and the line end after the marker."""
    name = "HuggingFaceTB/SmolLM3-3B"
    tokenizer, theirs = Tokenizer.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    marked = encoder_of(tokenizer, theirs.chat_template)
    stripped = encoder_of(tokenizer, without_marks(theirs.chat_template))
    for messages in [*CONVERSATIONS.values(), [system("/no_think"), *CONVERSATIONS["plain"][1:]]]:
        expected = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True)
        ids, mask = encode_one(marked, messages)
        assert (ids, mask) == (expected["input_ids"], expected["assistant_masks"])
        header = r"^<\|im_start\|>assistant\n(<think>\n\n</think>\n)?|\n$"
        bare = [re.sub(header, "", text) for text in learned_texts(tokenizer, ids, mask)]
        assert learned_texts(tokenizer, *encode_one(stripped, messages)) == bare


def test_trl_s_templates(tokenizer, full_python):
    """With marks, the mask is transformers'. Without them, it has each answer and no question."""
    found = run_ok([full_python, "-c", "import importlib.util; print(importlib.util.find_spec('trl').origin)"])
    paths = sorted((Path(found.stdout.strip()).parent / "chat_templates").glob("*.jinja"))
    messages = [user("Question 1"), assistant("Answer 1"), user("Question 2"), assistant("Answer 2")]
    compared = 0
    for path in paths:
        template = path.read_text("utf-8")
        if re.search(r"_v\d|llava|idefics|smolvlm", path.name):  # revisions, and those that take only lists of parts
            continue
        has_marks = "endgeneration" in template
        (text,), blocks = render_jinja_template(
            [messages], chat_template=template, return_assistant_tokens_mask=has_marks, **ROLES
        )
        for source in {template, without_marks(template)}:
            rendered = encoder_of(tokenizer, source).render(conversation_of({"messages": messages}))
            runs = [text[start:end] for start, end in zip(rendered.edges[::2], rendered.edges[1::2], strict=True)]
            assert rendered.text == text
            assert re.findall(r"(?:Question|Answer) \d", "".join(runs)) == ["Answer 1", "Answer 2"], path.name
            if has_marks:
                marked = "".join(text[start:end] for start, end in blocks[0])
                assert "".join(runs) == marked if source == template else all(run.strip() in marked for run in runs)
                compared += 1
    assert compared > 40
