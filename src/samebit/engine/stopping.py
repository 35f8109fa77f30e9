"""The stop checker that the engine hands the scheduler. It writes the choice's text as it goes."""

from collections.abc import Iterable

from samebit.engine.admission import Request
from samebit.engine.served import ServedModel
from samebit.scheduler.sequence import Finish
from samebit.text.detokenizer import Detokenizer
from samebit.text.stop_strings import StopStrings


class TextStopChecker:
    def __init__(self, model: ServedModel, request: Request) -> None:
        params = request.params
        self._request = request
        self._eos_token_ids = model.eos_token_ids - set(params.stop_token_ids or ())
        self._detokenizer = Detokenizer(
            model.tokenizer,
            request.real_ids,
            skip_special_tokens=params.skip_special_tokens,
            markers=request.form.markers,
        )
        self._stops = StopStrings(
            params.stop_strings, include_stop=params.include_stop_str_in_output
        )
        self._count = 0
        self._text = ""
        self._cut = False  # at a stop string

    def accept(self, token_id: int) -> Finish | None:
        params = self._request.params
        self._count += 1
        if token_id in self._request.stop_ids:
            if params.include_stop_str_in_output:
                self._text += self._stops.push(self._detokenizer.push(token_id), may_stop=False)[0]
            return Finish("stop", None if token_id in self._eos_token_ids else token_id)
        piece = self._detokenizer.push(token_id)
        text, stop = self._stops.push(piece, may_stop=self._count > params.min_tokens)
        self._text += text
        self._cut = stop is not None
        return Finish("stop", stop) if self._cut else None

    def replay(self, output_ids: Iterable[int]) -> None:
        """Of tokens that ended nothing, and whose text has been taken as far as it was final."""
        for token_id in output_ids:
            self.accept(token_id)
        self.take_text(last=False)

    def take_text(self, *, last: bool) -> str:
        """The text that has become final since the previous call."""
        text, self._text = self._text, ""
        if last and not self._cut:
            text += self._stops.flush() + self._detokenizer.flush()
        return text
