"""Detokenizes a sequence inside the step loop, in order to find where it stops."""

from collections.abc import Iterable

from samebit.engine.inputs.processor import Request
from samebit.engine.model_info import ModelInfo
from samebit.processing.grammars.matchers import Matcher
from samebit.processing.replies.call_masks import allows
from samebit.processing.tokenization.detokenizer import Detokenizer
from samebit.processing.tokenization.special_stops import stand_in, without_stand_ins
from samebit.processing.tokenization.stop_strings import StopStrings
from samebit.scheduler.sequence import Finish


def detokenizer_for(model: ModelInfo, request: Request) -> Detokenizer:
    """Returns a new detokenizer for the output of one of the request's choices."""
    # Under a grammar, the text must be exactly what the grammar matched. With end-of-sequence as
    # its context, the detokenizer neither drops a leading space nor completes a character that the
    # prompt began.
    is_exact = request.constraints.layout.holds_all
    return Detokenizer(
        model.tokenizer,
        [min(model.eos_token_ids)] if is_exact else request.real_ids,
        skip_special_tokens=request.params.skip_special_tokens and not is_exact,
        markers=request.constraints.markers,
    )


class TextStopChecker:
    """Detokenizes one choice's tokens as they arrive, and detects stop tokens and strings."""

    def __init__(self, model: ModelInfo, request: Request) -> None:
        params, constraints = request.params, request.constraints
        self._model = model
        self._request = request
        self._eos_token_ids = model.eos_token_ids - set(params.stop_token_ids or ())
        self._detokenizer = detokenizer_for(model, request)
        self._stops = StopStrings([*constraints.stops.spellings], include_stop=False)
        self._shown_ids: list[int] = []  # all but a stop token that the text leaves out
        self._text = ""
        self._written_bytes = 0
        self._cut = False  # at a stop string
        self._may_be_incomplete = False  # something other than the grammar ended it
        self._completeness_matcher: Matcher | None = None

    def accept(self, token_id: int) -> Finish | None:
        request = self._request
        is_traced = len(self._shown_ids) + 1 < len(request.params.trace_decode_token_ids or ())
        if token_id in request.stop_ids and not is_traced:  # a trace ends only at its last token
            return self._stop_at(token_id)
        self._shown_ids.append(token_id)
        piece = self._detokenizer.push(token_id)
        if token_id in request.constraints.stops.token_ids:
            piece = stand_in(token_id)
        may_stop = len(self._shown_ids) > request.params.min_tokens and not is_traced
        text, spelling = self._stops.push(piece, may_stop=may_stop)
        self._write(text)
        if spelling is None:
            return None
        stop = request.constraints.stops.spellings[spelling]
        if request.params.include_stop_str_in_output:
            self._write(stop)
        self._cut = self._may_be_incomplete = True
        return Finish("stop", stop)

    def replay(self, output_ids: Iterable[int]) -> None:
        """Restores the state after `output_ids`, discarding the text that was already sent.

        None of these tokens may have ended the choice.
        """
        for token_id in output_ids:
            self.accept(token_id)
        self.take_text(last=False)

    def take_text(self, *, last: bool) -> str:
        """Returns the text that has become final since the previous call."""
        if last and not self._cut:
            self._write(self._stops.flush() + self._detokenizer.flush())
        text, self._text = self._text, ""
        return text

    def final_finish(self, finish: Finish) -> Finish | None:
        """Returns `finish`, with the reason "length" if a stop cut structured output short.

        Returns None while the grammar has not yet said whether the output is complete.
        """
        constraints = self._request.constraints
        if not (self._may_be_incomplete and constraints.grammar and constraints.layout.structured):
            return finish
        self._completeness_matcher = self._completeness_matcher or Matcher(
            constraints.grammar, (*constraints.given, *self._grammar_input())
        )
        if not self._completeness_matcher.is_ready([], []):
            return None
        is_complete = allows(
            self._completeness_matcher.allowed_bits([], []) or b"", min(self._model.eos_token_ids)
        )
        return finish if is_complete else finish._replace(reason="length")

    def close(self) -> None:
        if self._completeness_matcher:
            self._completeness_matcher.close()

    def _stop_at(self, token_id: int) -> Finish:
        request, model = self._request, self._model
        ends_grammar = request.constraints.layout.holds_all and token_id in model.eos_token_ids
        if request.params.include_stop_str_in_output and not ends_grammar:
            self._shown_ids.append(token_id)
            self._write(self._stops.push(self._detokenizer.push(token_id), may_stop=False)[0])
        self._may_be_incomplete = not (ends_grammar and token_id in model.tokenizer.special_ids)
        return Finish("stop", None if token_id in self._eos_token_ids else token_id)

    def _write(self, text: str) -> None:
        self._text += (text := without_stand_ins(text))
        self._written_bytes += len(text.encode())

    def _grammar_input(self) -> list[int | bytes]:
        """Returns the output as tokens, ending in the bytes of any token that a stop string cut."""
        if not self._cut:
            return [*self._shown_ids]
        kept, left = list[int | bytes](), self._written_bytes
        for token_id in self._shown_ids:
            if len(data := self._model.tokenizer.token_bytes(token_id)) > left:
                return [*kept, data[:left]]
            kept.append(token_id)
            left -= len(data)
        return kept
