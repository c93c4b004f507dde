"""Encode one conversation in memory, under any template."""

from chat_samples import assistant, calling, result, system, user

from tokenmill.conversations.encoding import ChatEncoder
from tokenmill.conversations.spec import Chat, ChatTemplate
from tokenmill.corpus.conversations import conversation_of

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


def encoder_of(tokenizer, template, loss_on="assistant", roles=ROLES):
    return ChatEncoder(tokenizer, Chat(template=ChatTemplate(default=template, special_tokens=roles), loss_on=loss_on))


def encode_one(encoder, messages, tools=None, **variables):
    """Ids and mask from the kernels, which must be those from the reference's offsets too."""
    rendered = encoder.render(conversation_of({"messages": messages}, tools, variables))
    encoded = encoder.encode([rendered])
    ids, mask = encoded.ids[0].tolist(), encoded.mask[0].tolist()
    assert [ids, mask] == [each.tolist() for each in encoder.by_reference(rendered)]
    return ids, mask
