"""All that a record says reaches the tokens, or the run stops."""

import json
import shutil

import pytest
from chat_encoders import CHATML, each_turn, encode_records
from chat_samples import TEMPLATES, assistant, learned_texts, masked_documents, system, user, write_records
from helpers import ROOT, encode, encoded, failed_checks, validate
from transformers import AutoTokenizer

from tokenmill import TokenmillError

PLAIN = each_turn(CHATML)
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
TOOLS = "{{ tools | tojson if tools }}" + each_turn(
    "<|im_start|>{{ m.role }}\n{{ m.content + '' }}" + CALLS + "<|im_end|>"
)
THINKING = PLAIN.replace("m.content", "(m.reasoning_content if loop.last and m.reasoning_content else '') + m.content")
FUNCTION = {"name": "tide", "description": "Looks it up.", "parameters": {"properties": {"port": {"type": "string"}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "tide", "arguments": {"port": "Oban", "depth": 0.123456789012345}}
CALL_AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
ANSWERED = [user("Tide?"), assistant("High.")]
REASONED = [user("1?"), assistant("High.", reasoning_content="Moon."), user("2?"), assistant("Low.", thinking="Later.")]
COLUMNS = {"prompt_column": "q", "completion_column": "a"}


def called(content="", *calls, result="4 m", **more):
    more = more or {"tool_calls": [{"type": "function", "function": call} for call in calls or [CALL]]}
    return [user("Tide?"), assistant(content, **more), {"role": "tool", "content": result}, assistant("High.")]


def parts(key, *texts, kind="text"):
    return [{"type": kind, key: text} for text in texts]


def retried(**flag):
    return [user("1?"), assistant("No idea.", **flag), *ANSWERED]


# Records, each with the plain form that it must equal.
SHAPES = [
    ({"messages": ANSWERED, "system": "Be brief."}, [system("Be brief."), *ANSWERED]),
    ({"messages": [system("Be brief."), *ANSWERED], "system": "Be brief."}, [system("Be brief."), *ANSWERED]),
    ({"messages": [user(parts("text", "Ti", "de?")), assistant(parts("text", "High.", kind="output_text"))]}, ANSWERED),
    ({"messages": [user(parts("value", "Tide?")), assistant(parts("value", "High."))]}, ANSWERED),
    ({"messages": [user("Tide?"), assistant(None, refusal="High.")]}, ANSWERED),
    ({"messages": called("", CALL_AS_TEXT)}, called()),
    ({"messages": called(None)}, called()),
    ({"messages": called(tool_calls=[CALL])}, called()),
    ({"messages": called(None, function_call=CALL_AS_TEXT)}, called()),
    ({"messages": called(parts("value", json.dumps(CALL), kind="tool_call"), id=1)}, called()),
    ({"messages": called(result={"height": True})}, called(result='{"height": true}')),
    *(({"messages": retried(**{name: 0})}, retried(weight=0)) for name in ("loss_mask", "loss_weight")),
    *(({"messages": retried(**{name: False})}, retried(weight=0)) for name in ("train", "training", "trainable")),
]


def test_each_shape_of_record_gives_what_the_plain_one_does(chat_model, theirs):
    records = [*(record for record, _ in SHAPES), {"messages": ANSWERED, "functions": [FUNCTION]}]
    plain = [*({"messages": messages} for _, messages in SHAPES), {"messages": ANSWERED, "tools": [TOOL]}]
    documents = encode_records(chat_model, TOOLS, records)
    assert documents == encode_records(chat_model, TOOLS, plain)
    assert learned_texts(theirs, *documents[5])[0] == f"tide {CALL_AS_TEXT['arguments']}<|im_end|>"
    assert learned_texts(theirs, *documents[-2]) == ["High.<|im_end|>"]


def test_prompts_and_completions(chat_model):
    records = [
        {"q": "Say it.", "input": "Tide?", "a": "High.", "system": "Be brief.", "history": [["1?", "No."]]},
        {"q": [user("Tide?")], "a": assistant("High.")},
    ]
    first = [system("Be brief."), user("1?"), assistant("No."), user("Say it.\nTide?"), assistant("High.")]
    expected = encode_records(chat_model, PLAIN, [{"messages": first}, {"messages": ANSWERED}])
    assert encode_records(chat_model, PLAIN, records, **COLUMNS) == expected
    record = {"q": "Tide?", "input": "Noise", "a": "High.", "what": "Tide"}
    assert encode_records(chat_model, PLAIN, [record], drop_fields="input", **COLUMNS) == expected[1:]
    assert encode_records(chat_model, PLAIN, [record], text_template="{what}?", completion_column="a") == expected[1:]


def test_a_completion_needs_no_template(tmp_path, trained):
    options = {"tokenizer_name": trained, "val_fraction": 0, **COLUMNS}
    options["train_file"] = write_records(tmp_path / "a.jsonl", [{"q": "The tide is", "a": " high."}])
    ((ids, mask),) = masked_documents(encoded(tmp_path, **options).train)
    theirs = AutoTokenizer.from_pretrained(trained)
    assert theirs.decode(ids) == f"The tide is high.{theirs.eos_token}"
    assert learned_texts(theirs, ids, mask) == [f" high.{theirs.eos_token}"]
    assert not failed_checks(tmp_path, **options)


@pytest.mark.parametrize(
    "template",
    [
        TOOLS.replace("m.content + ''", "m.content | map(attribute='text') | join"),
        TOOLS.replace("{{ c.function.arguments | tojson }}", "{{ c.function.arguments }}"),
        TOOLS.replace("m.content + ''", "m.content or ''").replace("or [] %}", "or [] if m.content is none %}"),
    ],
)
def test_a_template_gets_the_form_that_it_expects(chat_model, template):
    records = [{"messages": called()}]
    assert encode_records(chat_model, template, records) == encode_records(chat_model, TOOLS, records)


@pytest.mark.parametrize(
    ("template", "record", "field"),
    [
        (PLAIN, {"messages": called("Let me look.")}, "tool_calls"),
        (
            TOOLS.replace("or [] %}", "or [] if c == m.tool_calls[0] %}"),
            {"messages": called("", CALL, CALL | {"name": "f"})},
            "tool_calls",
        ),
        (
            TOOLS.replace("| tojson }}{% endfor", "| length }}{% endfor"),
            {"messages": called("", CALL | {"arguments": {"days": 2}})},
            "tool_calls",
        ),
        (TOOLS.replace("m.content + ''", "m.content if not m.tool_calls"), {"messages": called("Look.")}, "content"),
        (PLAIN, {"messages": ANSWERED, "tools": [TOOL]}, "tools"),
        (TOOLS.replace("tools | tojson", "tools[0].function.name"), {"messages": ANSWERED, "tools": [TOOL]}, "tools"),
        (PLAIN, {"messages": REASONED}, "reasoning_content"),
        (
            TEMPLATES["qwen"].read_text(),
            {"messages": [user("1?"), assistant("<think>Hm</think>No."), *ANSWERED]},
            "reasoning_content",
        ),
        (PLAIN.replace("messages", "messages if m.role != 'system'"), {"messages": ANSWERED, "system": "Hm"}, "system"),
        (TOOLS.replace("in messages", "in messages if m.role != 'tool'"), {"messages": called()}, "tool"),
        (PLAIN, {"messages": ANSWERED, "images": ["a.png"]}, "images"),
    ],
)
def test_a_loss_stops_the_run_unless_it_is_chosen(tmp_path, chat_model, template, record, field):
    (tmp_path / "a.jinja").write_text(template)
    stamped = {"messages": [user(" Tide?\n", sent="Monday"), assistant("High.", id=7)], "source": "log"}
    options = {"tokenizer_name": chat_model, "messages_column": "messages", "chat_template": tmp_path / "a.jinja"}
    options |= {"train_file": write_records(tmp_path / "a.jsonl", [stamped, record]), "val_fraction": 0}
    with pytest.raises(TokenmillError, match=f"a.jsonl, line 2: .*--drop_fields {field} .*--on_bad_record skip"):
        encode(tmp_path, **options)
    assert encoded(tmp_path / "skipped", on_bad_record="skip", **options).train.num_documents == 1
    assert encoded(tmp_path / "dropped", drop_fields=[field], **options).train.num_documents == 2


def test_each_assistant_learns_each_answer_with_its_reasoning(chat_model, theirs):
    with pytest.raises(TokenmillError, match=r'"reasoning_content" of message 2.*--loss_on each_assistant'):
        encode_records(chat_model, THINKING, [{"messages": REASONED}])
    documents = encode_records(chat_model, THINKING, [{"messages": REASONED}], loss_on="each_assistant")
    assert [learned_texts(theirs, *each) for each in documents] == [["Moon.High.<|im_end|>"], ["Later.Low.<|im_end|>"]]
    assert "Moon" not in theirs.decode(documents[1][0])


@pytest.mark.parametrize(
    "packing", [{}, {"pack_length": 150, "on_overlong": "split"}, {"pack_length": 150, "on_overlong": "drop"}]
)
def test_the_documents_of_a_conversation_share_its_split_and_origin(tmp_path, chat_options, chats, packing):
    options = chat_options | {"val_fraction": 0.3}
    chats = [[*ANSWERED, *chat[len(chat) % 2 :]] for chat in chats[:60]]  # so that all begin with the same document
    options["train_file"] = write_records(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    tokens = encoded(tmp_path, loss_on="each_assistant", shuffle=True, deduplicate=True, **options, **packing)
    train, val = ([split.origin(at).line for at in range(split.num_documents)] for split in (tokens.train, tokens.val))
    assert val and set(train).isdisjoint(val)
    assert packing or sorted(train + val) == [line for line, chat in enumerate(chats, 1) for _ in chat[::2]]
    assert not failed_checks(tmp_path, max_eval_documents=5, **options)


def test_what_is_rendered_decides_duplicates_and_splits(tmp_path, chat_options):
    records = [{"messages": [user(f"{number % 20}?", sent=number), assistant("High.")]} for number in range(200)]
    options = chat_options | {"train_file": write_records(tmp_path / "a.jsonl", records), "val_fraction": 0.3}
    tokens = encoded(tmp_path / "all", **options)
    train, val = ({tuple(ids) for ids, _ in masked_documents(split)} for split in (tokens.train, tokens.val))
    assert val and train.isdisjoint(val)
    tokens = encoded(tmp_path / "once", deduplicate=True, **options)
    assert tokens.train.num_documents + tokens.val.num_documents == 20
    options |= {"validation_file": write_records(tmp_path / "b.jsonl", records[:5]), "val_fraction": None}
    assert encoded(tmp_path / "named", **options).train.num_documents == 150
    assert not failed_checks(tmp_path / "named", max_eval_documents=5, **options)


def test_a_dataset_s_numbers_stay_as_its_file_has_them(tmp_path, chat_model):
    records = [{"messages": called("", CALL | {"arguments": {"depth": depth}})} for depth in (3, 0.123456789012345)]
    options = {"dataset_name": "json", "data_files": str(write_records(tmp_path / "a.jsonl", records))}
    assert encode_records(chat_model, TOOLS, None, **options) == encode_records(chat_model, TOOLS, records)


def test_a_conversation_that_is_longer_than_a_row_stops_the_run(tmp_path, chat_options):
    with pytest.raises(TokenmillError, match=r"chats.jsonl, line \d+: .*--pack_length 100.*--on_overlong"):
        encode(tmp_path, pack_length=100, **chat_options)


def test_files_from_before_the_loss_check_are_still_proved(tmp_path):
    """The first release wrote these from records of which it lost a part, with a mask that ran into the next turn."""
    folder = shutil.copytree(ROOT / "tests/fixtures/version_1_lossy", tmp_path / "stored")
    options = {"train_file": folder / "chats.jsonl", "messages_column": "messages", "tokens_dir": folder / "tokens"}
    result = validate(tmp_path, tokenizer_name=ROOT / "tests/fixtures/version_1_full/base", **options)
    assert {"documents_in_corpus", "masks_of_corpus"} <= {check.name for check in result.checks if check.passed}
