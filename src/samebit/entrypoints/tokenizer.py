"""What `get_tokenizer` returns: the engine's tokenizer, with the usual methods of transformers'."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from inspect import signature
from numbers import Integral
from typing import Any, NoReturn, Self

from samebit.engine.inputs.chats import render_chat
from samebit.engine.inputs.prompts import read_chat
from samebit.engine.model_info import ModelInfo
from samebit.errors import InvalidRequestError, brief
from samebit.policy.decisions import ignored, refused
from samebit.policy.requests import TEMPLATE
from samebit.policy.screening import Screen, refuse, typos
from samebit.processing.replies.tools import clean_tools
from samebit.processing.tokenization.detokenizer import Detokenizer
from samebit.processing.tokenization.tokenizer import SPECIAL_TOKEN_NAMES
from samebit.sampling_params import token_id_list

_REMEDY = "Load transformers' AutoTokenizer for that."
_DECISIONS = {
    **TEMPLATE,
    **refused(
        _REMEDY,
        """return_tensors padding! truncation! max_length return_offsets_mapping!
        clean_up_tokenization_spaces! return_assistant_tokens_mask!""",
    ),
    **refused("This tokenizer reads only text.", mm_processor_kwargs=({},)),
    **ignored("Results are plain lists.", "return_attention_mask return_token_type_ids"),
}
_SCREEN = Screen("argument of the tokenizer", _DECISIONS)


class Encoding(dict[str, Any]):
    """A dict of `input_ids` and `attention_mask`, which are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class TransformersTokenizer:
    """Gives the ids and prompts that the engine itself makes. It needs no transformers.

    `eos_token`, `eos_token_id` and their like are None where the model has no such token.
    """

    def __init__(self, model: ModelInfo) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self.name_or_path = model.name
        self.model_max_length = model.max_model_len
        self.vocab_size = model.tokenizer.base_size
        self.all_special_ids = sorted(model.tokenizer.special_ids)
        self.all_special_tokens = [*map(model.tokenizer.token_name, self.all_special_ids)]
        self.special_tokens_map = dict(model.tokenizer.special_tokens)
        for name in SPECIAL_TOKEN_NAMES:
            setattr(self, name, token := self.special_tokens_map.get(name))
            setattr(self, f"{name}_id", token and model.tokenizer.token_id(token))

    @property
    def chat_template(self) -> str | None:
        return self._model.template.source if self._model.template else None

    @chat_template.setter
    def chat_template(self, source: str | None) -> None:
        _SCREEN.check(without_own_template({"chat_template": source}, self._model))

    def __len__(self) -> int:
        return self._tokenizer.size

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"samebit's tokenizer has no {brief(name)}. {_REMEDY}")

    def __deepcopy__(self, memo: object = None) -> "TransformersTokenizer":
        other = TransformersTokenizer(self._model)
        vars(other).update(vars(self))
        return other

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"samebit's tokenizer cannot be sent to another process. {_REMEDY}")

    def __await__(self) -> Generator[None, None, Self]:
        """`AsyncLLM.get_tokenizer` used to be a coroutine in vLLM, and scripts still await it."""
        yield from ()
        return self

    def __call__(
        self, text: str | Sequence[str], add_special_tokens: bool = True, **others: Any
    ) -> Encoding:
        _SCREEN.check(others)
        if isinstance(text, str):
            return _encoding([self.encode(text, add_special_tokens)], is_batch=False)
        return _encoding([self.encode(one, add_special_tokens) for one in text], is_batch=True)

    def encode(self, text: str, add_special_tokens: bool = True, **others: Any) -> list[int]:
        _SCREEN.check(others)
        if not isinstance(text, str):
            raise InvalidRequestError(f"text must be a string, not {brief(text)}.", "text")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return [*map(self._tokenizer.token_name, self.encode(text, add_special_tokens))]

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **others: Any) -> str:
        _SCREEN.check(others)
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=skip_special_tokens)
        return "".join(map(detokenizer.push, self._ids(token_ids))) + detokenizer.flush()

    def batch_decode(
        self, sequences: Iterable[Any], skip_special_tokens: bool = False, **others: Any
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens, **others) for ids in sequences]

    def convert_ids_to_tokens(self, ids: Any) -> str | list[str]:
        names = [*map(self._tokenizer.token_name, self._ids(ids))]
        return names[0] if isinstance(ids, Integral) else names

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [*map(self.convert_tokens_to_ids, tokens)]
        found = self._tokenizer.token_id(tokens)
        return self.unk_token_id if found is None else found

    def get_vocab(self) -> dict[str, int]:
        return self._tokenizer.vocabulary()

    def get_added_vocab(self) -> dict[str, int]:
        return {text: token_id for token_id, text in self._tokenizer.added_tokens.items()}

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Returns a chat's ids, or its text without `tokenize`. A list of chats gives a list."""
        variables = without_own_template(variables, self._model)
        variables = _SCREEN.check(variables, variables.keys() - _DECISIONS.keys())
        refuse(typos("argument", variables, signature(self.apply_chat_template).parameters))
        is_batch = is_list_of_chats(conversation)
        chats = [
            render_chat(
                self._model,
                messages,
                tools=clean_tools(tools or ()),
                variables=variables,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for messages in (conversation if is_batch else [conversation])
        ]
        if not tokenize:
            return [chat.texts[0] for chat in chats] if is_batch else chats[0].texts[0]
        rows = [read_chat(self._model, chat, add_special_tokens=False)[0] for chat in chats]
        encoding = _encoding(rows, is_batch=is_batch)
        return encoding if return_dict else encoding.input_ids

    def _ids(self, given: Any) -> list[int]:
        given = given.tolist() if hasattr(given, "tolist") else given
        ids = token_id_list("token_ids", [given] if isinstance(given, int) else given)
        self._model.check_ids("token_ids", ids)
        return ids


def without_own_template(options: Mapping[str, Any], model: ModelInfo) -> dict[str, Any]:
    """Drops a `chat_template` that only repeats the model's."""
    own = ("chat_template", model.template.source if model.template else None)
    return {name: value for name, value in options.items() if (name, value) != own}


def is_list_of_chats(messages: object) -> bool:
    is_list = isinstance(messages, list | tuple)
    return bool(is_list and messages and isinstance(messages[0], list | tuple))  # type: ignore[index]


def _encoding(rows: list[list[int]], *, is_batch: bool) -> Encoding:
    fields = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
    return Encoding(fields if is_batch else {name: value[0] for name, value in fields.items()})
