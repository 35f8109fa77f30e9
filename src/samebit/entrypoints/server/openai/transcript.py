"""Joins the outputs of a stream, so that its record can have the form of a whole reply."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace

from samebit.engine.outputs.request_output import CompletionOutput, RequestOutput


class Transcript:
    """Collects the new output of each choice of some prompts."""

    def __init__(self, prompts: int) -> None:
        self._unfinished = prompts
        self._last: dict[int, RequestOutput] = {}
        self._choices: dict[int, dict[int, tuple[CompletionOutput, list[str]]]] = {}

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    def add(self, outputs: Iterable[tuple[int, RequestOutput]]) -> None:
        for index, output in outputs:
            self._last[index] = output
            self._unfinished -= output.finished
            choices = self._choices.setdefault(index, {})
            for new in output.outputs:
                if new.index not in choices:
                    own = replace(new, token_ids=[*new.token_ids], logprobs=copy(new.logprobs))
                    choices[new.index] = (own, [new.text])
                else:
                    _extend(*choices[new.index], new)

    def outputs(self) -> list[tuple[int, RequestOutput]]:
        return [
            (index, replace(self._last[index], outputs=[_joined(*own[n]) for n in sorted(own)]))
            for index, own in sorted(self._choices.items())
        ]


def _extend(choice: CompletionOutput, texts: list[str], new: CompletionOutput) -> None:
    texts.append(new.text)
    choice.token_ids += new.token_ids
    choice.finish_reason, choice.stop_reason = new.finish_reason, new.stop_reason
    if choice.logprobs is not None and new.logprobs:
        choice.logprobs.extend(new.logprobs)


def _joined(choice: CompletionOutput, texts: list[str]) -> CompletionOutput:
    return replace(choice, text="".join(texts))
