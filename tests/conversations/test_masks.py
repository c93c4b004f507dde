"""What is learned, in each style of template. The expected texts are written out, and the ids are transformers'."""

import itertools
import re
from pathlib import Path

import pytest
from chat_encoders import CHATML, CONVERSATIONS, ROLES, each_turn, encode_one, encode_records
from chat_samples import TEMPLATES, TOOLS, assistant, learned_texts, system, user, write_chats
from helpers import encoded, ids_of, run_ok, texts
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from tokenmill import TokenmillError
from tokenmill.conversations import Chat
from tokenmill.conversations.rendering import make_renderers
from tokenmill.corpus.conversations import Conversation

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
        "reasoning": ending("<|im_end|>", "<think>\nNew\n</think>\n\nNo."),
        "think": ending("<|im_end|>", "<think>\nNew\n</think>\n\nNo."),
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
            f"<|channel|>analysis<|message|>New<|end|><|start|>assistant{FINAL}No.<|return|>",
        ],
        "tools": [
            *(f" to=functions.weather<|channel|>commentary<|message|>{call}<|call|>" for call in CALLS),
            f"{FINAL}No.<|return|>",
        ],
    },
}


def learned(theirs, template, messages, **options):
    return learned_texts(theirs, *encode_one(theirs.name_or_path, template, messages, **options))


@pytest.mark.parametrize("style", LEARNED)
@pytest.mark.parametrize("loss_on", ["assistant", "last_assistant"])
def test_each_style(theirs, style, loss_on):
    """Where only one of two answers is expected, the template drops earlier reasoning, and the first is context."""
    template = TEMPLATES[style].read_text()
    records = [
        {"messages": CONVERSATIONS[name], "tools": TOOLS if name == "tools" else None} for name in LEARNED[style]
    ]
    for record, expected in zip(records, LEARNED[style].values(), strict=True):
        if len(expected) == 1:
            record["messages"] = [each | {"weight": int(at > 1)} for at, each in enumerate(record["messages"])]
    documents = encode_records(theirs.name_or_path, template, records, loss_on=loss_on)
    for record, (ids, mask), expected in zip(records, documents, LEARNED[style].values(), strict=True):
        assert (
            ids == theirs.apply_chat_template(record["messages"], record["tools"], chat_template=template)["input_ids"]
        )
        assert learned_texts(theirs, ids, mask) == expected[0 if loss_on == "assistant" else -1 :]


def test_what_the_generation_prompt_supplies_is_not_learned(theirs):
    found = learned(theirs, TEMPLATES["qwen"].read_text(), CONVERSATIONS["plain"], variables={"enable_thinking": False})
    assert found == ending("<|im_end|>", "Yes.", "No.")


UNCERTAIN = "cannot be found with certainty"
LOST = 'leaves out "content" of message 1'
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
        ["Yes.<|im_end|>", "No.<|im_end|>"],
    ),
    "plain text": (
        each_turn("{{ '### ' + m.role | title + ':\n' + m.content + '\n\n' }}", "### Assistant:"),
        "no special token, so the model would never learn to stop",
    ),
    "markers that are no tokens": (
        each_turn("{{ '<' + m.role + '>\n' + m.content + '\n</' + m.role + '>\n' }}"),
        "</assistant>, which is not a token.*--extend_tokenizer .* --special_tokens .*</assistant>",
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
        LOST,
    ),
    "only the last exchange": (
        each_turn("{% if loop.revindex < 3 %}" + CHATML + "{% endif %}", IF_ASKED),
        LOST,
    ),
    "in reverse": ("{% for m in messages | reverse %}" + CHATML + "{% endfor %}" + IF_ASKED, UNCERTAIN),
    "all questions first": (
        "{% for m in messages | sort(attribute='role', reverse=true) %}" + CHATML + "{% endfor %}" + IF_ASKED,
        ending("<|im_end|>", "Yes.", "No."),
    ),
    "masked contents, and a count first": (
        "{{ messages | length }}" + each_turn(CHATML.replace("m.content", "m.content[:9]"), IF_ASKED),
        UNCERTAIN,
    ),
    "marks around everything": (each_turn("{% generation %}" + CHATML + "{% endgeneration %}"), UNCERTAIN),
    "marks around nothing": (each_turn(CHATML + "{% generation %}{% endgeneration %}"), UNCERTAIN),
    "marks that leave out the stop token": (
        each_turn(
            "<|im_start|>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}<|im_end|>"
        ),
        ending("<|im_end|>", "Yes.", "No."),
    ),
    "two markers": (
        each_turn(CHATML.replace("<|im_end|>", "<|end|><|im_end|>"), IF_ASKED),
        ending("<|end|><|im_end|>", "Yes.", "No."),
    ),
    "no marker but the next header": (each_turn(CHATML.replace("<|im_end|>", ""), IF_ASKED), "never learn to stop"),
    "a header that is EOS": (
        each_turn("{{ '<|start|>' if m.role == 'assistant' else '</s>' }}{{ m.content }}"),
        ending("</s>", "Yes.", "No."),
    ),
}


@pytest.mark.parametrize("name", ODD_TEMPLATES)
def test_odd_templates_get_the_right_mask_or_none(theirs, name):
    template, expected = ODD_TEMPLATES[name]
    if isinstance(expected, str):
        with pytest.raises(TokenmillError, match=expected):
            learned(theirs, template, CONVERSATIONS["plain"])
    else:
        found = learned(theirs, template, CONVERSATIONS["plain"])
        assert [text.removeprefix(' "').removeprefix('"') for text in found] == expected


def test_an_open_call_learns_nothing_of_the_next_turn(theirs):
    body = "<|im_start|>{{ m.role }}\n{{ m.content }}"
    body += "{{ m.tool_calls[0].function | tojson if m.tool_calls else '<|im_end|>' }}"
    template = each_turn(body, "<|im_start|>system\nAnswer.<|im_end|>" + IF_ASKED)
    calls = [f'{{"name": "weather", "arguments": {call}}}' for call in CALLS]
    assert learned(theirs, template, CONVERSATIONS["tools"]) == [*calls, "No.<|im_end|>"]


READERS_OF_CONTENT = [
    "m.content | trim",
    "m.content.strip('a')",
    "m.content[:40]",
    "m.content ~ m.content | length",
    "m.content | replace('a', 'aa')",
    "m.content ~ ('!' if 'b' in m.content)",
    "m.content ~ ('!' if m.content == 'a')",
    "m.content ~ ('!' if m.content in ['a'])",
    "m.content ~ ('!' if ('a' ~ m.content).startswith('ab'))",
    "m.content ~ ('!' if m.content == messages[0].content)",
    "m.content ~ messages | selectattr('content', 'eq', 'b') | list | length",
    "m.content or 'nothing'",
    "m.content | tojson",
    "[m.content]",
    "'' | safe + m.content",
]


@pytest.mark.parametrize("expression", READERS_OF_CONTENT)
def test_a_template_runs_whenever_it_could_tell_one_text_from_another(tmp_path, theirs, expression):
    """For the others, a skeleton stands in. A conversation of which the template loses a part is skipped."""
    template = each_turn("<|start|>{{ " + expression + " }}</s>")
    (tmp_path / "a.jinja").write_text(template)
    contents = ["a", "b", "x", " x\n", "", 'it\'s "<"\n', "x" * 50]
    chats = [[user(question), assistant(answer)] for question, answer in itertools.product(contents, contents)]
    options = {"messages_column": "messages", "loss_on": "all", "on_bad_record": "skip", "val_fraction": 0}
    options |= {"tokenizer_name": theirs.name_or_path, "chat_template": tmp_path / "a.jinja"}
    split = encoded(tmp_path, train_file=write_chats(tmp_path / "a.jsonl", chats), **options).train
    assert split.num_documents >= 25
    for number, ids in enumerate(ids_of(split)):
        assert (
            ids == theirs.apply_chat_template(chats[split.origin(number).line - 1], chat_template=template)["input_ids"]
        )


MARKED = each_turn(
    "{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content | trim }}{% endgeneration %}{% generation %}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}",
    IF_ASKED,
)


def without_marks(template):
    return re.sub(r"(\{%-?\s*(?:end)?)generation", r"\1with", template)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3), st.booleans())
def test_any_text_gets_transformers_mask_with_or_without_marks(theirs, exchanges, has_name):
    more = {"name": "Ada"} if has_name else {}  # which takes the long way round
    messages = [each for question, answer in exchanges for each in (user(question, **more), assistant(answer))]
    assume(not any("<|" in message["content"] for message in messages))
    expected = theirs.apply_chat_template(messages, chat_template=MARKED, return_assistant_tokens_mask=True)
    for template in (MARKED, without_marks(MARKED)):
        assert encode_one(theirs.name_or_path, template, messages) == (
            expected["input_ids"],
            expected["assistant_masks"],
        )


def test_marks_are_followed_for_some_turns_only(theirs):
    assert learned(theirs, MARKED, CONVERSATIONS["empty"], loss_on="last_assistant") == ["No.<|im_end|>"]
    weighted = [user("1?"), assistant("Yes."), user("2?"), assistant("No.", weight=0)]
    assert learned(theirs, MARKED, weighted) == learned(theirs, without_marks(MARKED), weighted)
    assert learned(theirs, MARKED, weighted) == ["Yes.<|im_end|>"]


@pytest.mark.slow
def test_smollm3_with_and_without_its_marks():
    """Its marks also cover the header, the empty thought and the line end after the marker."""
    name = "HuggingFaceTB/SmolLM3-3B"
    theirs = AutoTokenizer.from_pretrained(name)
    chats = [CONVERSATIONS[name] for name in ("plain", "spaces", "echoes", "empty", "think")]
    records = [{"messages": chat} for chat in (*chats, [system("/no_think"), *CONVERSATIONS["plain"][1:]])]
    marked, stripped = (encode_records(name, each, records) for each in (None, without_marks(theirs.chat_template)))
    for record, (ids, mask), document in zip(records, marked, stripped, strict=True):
        expected = theirs.apply_chat_template(record["messages"], return_assistant_tokens_mask=True)
        assert (ids, mask) == (expected["input_ids"], expected["assistant_masks"])
        header = r"^<\|im_start\|>assistant\n(<think>\n\n</think>\n)?|\n$"
        bare = [re.sub(header, "", text) for text in learned_texts(theirs, ids, mask)]
        assert learned_texts(theirs, *document) == bare


def test_trl_s_templates(full_python):
    """With marks, the mask is transformers'. Without them, it has each answer and no question.

    No tokenizer has all their tokens, so this goes below the check for a stop token.
    """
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
            renderer, _ = make_renderers(Chat(template=source, special_tokens=ROLES, verbatim=True), ROLES.values(), [])
            (rendered,) = renderer.render(Conversation(messages))
            runs = [text[start:end] for start, end in zip(rendered.edges[::2], rendered.edges[1::2], strict=True)]
            assert rendered.text == text
            assert re.findall(r"(?:Question|Answer) \d", "".join(runs)) == ["Answer 1", "Answer 2"], path.name
            if has_marks:
                marked = "".join(text[start:end] for start, end in blocks[0])
                assert "".join(runs) == marked if source == template else all(run.strip() in marked for run in runs)
                compared += 1
    assert compared > 40
