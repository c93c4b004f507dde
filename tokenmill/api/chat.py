"""The arguments for conversations and for packing, checked against the corpus, the tokenizer and the format."""

import logging

from ..arguments.scripts import EncodeArguments
from ..conversations.spec import Chat
from ..corpus.spec import Source
from ..encoding.spec import Packing
from ..errors import TokenmillError
from ..formats import FORMATS
from ..storage.locations import local_path
from ..tokenizer.files import TokenizerFiles
from ..tokenizer.settings import named_roles
from ..tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def read_chat_template(arguments: EncodeArguments) -> str | None:
    given = arguments.chat_template
    if given is None:
        return None
    from ..conversations.template import require_valid  # Jinja is slow to import

    if "{%" in given or "{{" in given:
        raise TokenmillError("--chat_template takes the path of a Jinja file, not the template. Save it in a file.")
    try:
        source = local_path(given, "--chat_template").read_text("utf-8-sig")
    except OSError as error:
        raise TokenmillError(f"--chat_template {given} cannot be read: {error.strerror}. Name a Jinja file.") from None
    except UnicodeDecodeError:
        raise TokenmillError(f"--chat_template {given} is not UTF-8. Save it as that.") from None
    if "messages" not in source or given.endswith(".json"):
        raise TokenmillError(
            f"--chat_template {given} is no Jinja file that goes through `messages`. Name one that is."
        )
    require_valid(source, f"--chat_template {given}")
    return source


def chat_of(
    arguments: EncodeArguments, sources: tuple[Source, ...], tokenizer: Tokenizer, copy: dict[str, bytes]
) -> Chat | None:
    """`copy` has the tokenizer's files as they go with the token files, with the template that was asked for."""
    are_conversations = [source.reading.is_conversations for source in sources]
    if not any(are_conversations):
        if arguments.chat_template or arguments.loss_on not in (None, "all"):
            flag = "--chat_template" if arguments.chat_template else "--loss_on"
            raise TokenmillError(f"{flag} is for conversations. Pass --messages_column too, or leave it out.")
        return None
    from ..conversations.encoding import ends_its_turns
    from ..conversations.template import find_template

    chat = Chat(
        template=find_template(TokenizerFiles(tokenizer.name, None, copy)), loss_on=arguments.loss_on or "assistant"
    )
    if chat.loss_on != "all" and not FORMATS[arguments.output_format].holds_mask and not arguments.count_only:
        holders = ", ".join(name for name, kind in FORMATS.items() if kind.holds_mask)
        raise TokenmillError(
            f"The {arguments.output_format} format cannot hold a loss mask. "
            f"Pass --loss_on all to learn every token, or another --output_format: {holders}."
        )
    if chat.loss_on != "all" and not ends_its_turns(chat, tokenizer):
        logger.warning(
            "The chat template has no marker that ends an assistant's turn, so the model will not learn to stop. "
            "Pass a --chat_template that has one, or whose {% generation %} marks cover the token to stop at."
        )
    if all(are_conversations) and (arguments.append_eos or arguments.prepend_bos):
        logger.info("--append_eos and --prepend_bos are for text. Conversations get only their template's.")
    return chat


def packing_of(arguments: EncodeArguments, tokenizer: Tokenizer) -> Packing | None:
    if not arguments.pack_length:
        return None
    if FORMATS[arguments.output_format].trainer_ignores_rows and not arguments.count_only:
        message = "The %s format has no rows, so its own trainer will not keep to them. TokenDataset does."
        logger.info(message, arguments.output_format)
    roles = named_roles(tokenizer.files) | tokenizer.roles
    candidates = (roles.get("pad_token"), arguments.eos_token, roles.get("eos_token"))
    return Packing(
        length=arguments.pack_length,
        pad_id=next((tokenizer.vocab[token] for token in candidates if token in tokenizer.vocab), 0),
        overlong_text=arguments.on_overlong or "split",
        overlong_conversations=arguments.on_overlong or "drop",
    )
