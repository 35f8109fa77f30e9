"""Renders a chat's messages to its prompt, for the HTTP routes, `LLM.chat` and `samebit chat`."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from samebit.engine.inputs.adapters import LoadedAdapter
from samebit.engine.model_info import ModelInfo
from samebit.errors import InvalidRequestError, brief
from samebit.processing.chat.message_forms import without_later_system
from samebit.processing.chat.messages import IMAGE, Message, PartReaders, clean_messages, notes_on
from samebit.processing.chat.template import Chat, ChatTemplate
from samebit.processing.chat.thinking import (
    check_effort,
    closing_of_reasoning,
    turns_thinking_off,
    with_effort,
)
from samebit.processing.images.processor import GivenImage
from samebit.processing.tokenization.tokenizer import checked_text


class RenderedChat(NamedTuple):
    """A chat after its template is applied: pieces of text, with prompt embeddings between.

    There is one more text than there are arrays.
    """

    texts: Sequence[str]
    masked: Sequence[str]  # the same texts, with only the template's own markers in them
    arrays: Sequence[Any]
    continued: str  # the start of the reply, if the final message gives one
    clock_date: str | None  # if the template was given today's date
    images: Sequence[GivenImage] = ()  # one for each placeholder that the template wrote
    image_options: Mapping[str, Any] | None = None  # the request's mm_processor_kwargs


def render_chat(
    model: ModelInfo,
    messages: Any,
    decode: Callable[[str, Any], Any] | None = None,
    *,
    adapter: LoadedAdapter | None = None,
    tools: Sequence[Message] = (),
    variables: Mapping[str, Any] | None = None,
    reasoning_effort: str | None = None,
    content_format: str = "auto",
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    later_system_as_user: bool = False,
    image_options: Mapping[str, Any] | None = None,
) -> RenderedChat:
    """Validates and renders a chat. `tools` come from `clean_tools`.

    `decode` takes a `prompt_embeds` part's place and data, and returns its array.
    `later_system_as_user` is for templates that cannot show a system message after the start.
    """
    if adapter and adapter.chat_conflict:
        raise InvalidRequestError(adapter.chat_conflict, "messages")
    if not isinstance(variables := {} if variables is None else variables, Mapping):
        message = f"chat_template_kwargs must be a mapping, not {brief(variables)}."
        raise InvalidRequestError(message, "chat_template_kwargs")
    template = model.chat_template(with_tools=bool(tools)).with_content_format(content_format)
    check_effort(variables, reasoning_effort, template.efforts)
    can_close = add_generation_prompt and template.cannot_stop_thinking
    skips_reasoning = can_close and turns_thinking_off(
        {**template.given_defaults, **variables}, reasoning_effort
    )
    variables = with_effort(variables, reasoning_effort, template.variables)
    variables = template.screened(variables, "chat_template_kwargs")
    if clock_date := template.clock_date(variables):  # read once, for all renderings
        variables = {**variables, "today": clock_date}
    mark, arrays = uuid.uuid4().hex, []  # no text can imitate the mark, and no token keeps it

    def embed(where: str, data: Any) -> str:
        assert decode
        arrays.append(decode(where, data))
        return f"{mark}{len(arrays) - 1}{mark}"

    def take_image(where: str, source: object) -> None:
        model.require_images(where)
        images.append(GivenImage(where, source))

    images: list[GivenImage] = []
    cleaned = clean_messages(messages, PartReaders(embed if decode else None, take_image))
    if continue_final_message and cleaned[-1]["content"][-1] == IMAGE:
        message = "continue_final_message needs a final message that ends in text."
        raise InvalidRequestError(message, "continue_final_message")
    notes = [*map(notes_on, messages)]
    if later_system_as_user and not template.keeps_later_system:
        assert not any(notes)
        cleaned, notes = without_later_system(cleaned), []
    chat = Chat(cleaned, tools, variables, add_generation_prompt, continue_final_message)
    text = checked_text(template.render(chat))
    template.require_all_shown(chat)
    _require_notes_unread(template, chat, notes, text)
    closing = closing_of_reasoning(text, model.reasoning_parser) if skips_reasoning else ""
    pieces = masked = (text + closing).split(mark)  # text, number, text, ...
    if model.markers and (masked_chat := model.markers.masked(chat)) != chat:
        masked = (template.render(masked_chat) + closing).split(mark)
    is_whole = len(pieces) % 2 and {*pieces[1::2]} == {*map(str, range(len(arrays)))}
    if not is_whole or masked[1::2] != pieces[1::2]:
        raise InvalidRequestError("The chat template leaves out a prompt_embeds part.", "messages")
    final = "\n".join(cleaned[-1]["content"]) if continue_final_message else ""
    continued = "".join(final.split(mark)[::2]).replace(IMAGE, "")
    ordered = [arrays[int(number)] for number in pieces[1::2]]
    return RenderedChat(
        pieces[::2], masked[::2], ordered, continued, clock_date, images, image_options
    )


def _require_notes_unread(
    template: ChatTemplate, chat: Chat, notes: Sequence[Message], text: str
) -> None:
    """Refuses a client's own keys on messages, if the template would have written another text."""
    if not any(notes):
        return
    noted = [{**own, **message} for own, message in zip(notes, chat.messages, strict=True)]
    if template.render(chat._replace(messages=noted)) != text:
        names = dict.fromkeys(name for own in notes for name in own)
        read = [name for name in names if str(name) in template.source] or [*names]
        raise InvalidRequestError(
            f"The chat template reads the message keys {brief(read)}, which samebit does not pass "
            "to it. Leave them out, or put their text in the content.",
            "messages",
        )
