"""The rules that grade replies. A rule only reads replies, and sends no request."""

import math
from collections.abc import Callable, Mapping
from itertools import combinations, takewhile
from statistics import fmean
from typing import NamedTuple

from samebit.commands.audit.answers import Answer
from samebit.commands.audit.collapse import sign_of_a_loop, sign_of_noise
from samebit.commands.audit.context import AuditContext
from samebit.commands.audit.deployment import CannotRunError
from samebit.commands.audit.distances import Excerpt, compare_vectors, excerpts
from samebit.commands.audit.grading import (
    MAX_ROUNDING_SHIFT,
    Grade,
    compare,
    compare_scores,
    corrupt,
    passes_over_likeliest,
    shift_at,
    skipped,
)
from samebit.commands.audit.requests import AuditRequest
from samebit.commands.audit.vectors import VectorExchange
from samebit.errors import brief

_COINCIDENCE = 1e-9  # two samples are not equal by chance if each is less likely than this
_MIN_SCORED_TOKENS = 4
_STRAY_SHARE = 0.2  # of greedy tokens far below the likeliest, which no penalty would explain
_NO_EMBEDDINGS = "The server ignores prompt_embeds."
_NO_SAMPLING = "The samples are equal, and may be greedy, as under a default top_k of 1."
_NO_HIT = (
    "The answers are equal, but the cache could not be shown to hit. vLLM reports hits with "
    "--enable-prompt-tokens-details, and SGLang with --enable-cache-report."
)


class Exchange(NamedTuple):
    """A request and the choices of its reply."""

    request: AuditRequest
    choices: list[Answer]

    @property
    def answer(self) -> Answer:
        return self.choices[0]

    @property
    def cached(self) -> int:
        return self.answer.cached_tokens or 0


class RuleResult(NamedTuple):
    """What a grading function (a rule) returns: a grade, and the answers that support it."""

    grade: Grade
    shown: dict[str, Answer]  # one or two, by their labels
    vectors: Mapping[str, Excerpt] = {}  # in their place, if vectors were compared


def _result(grade: Grade, *exchanges: Exchange) -> RuleResult:
    return RuleResult(grade, {exchange.request.label: exchange.answer for exchange in exchanges})


def equal(context: AuditContext, first: Exchange, second: Exchange) -> RuleResult:
    """Requires two replies to have the same tokens and logprobs."""
    penalised = any(context.server_of(e.request).target.penalises for e in (first, second))
    is_greedy = first.request.temperature == 0 and not penalised
    grade = compare(first.answer, second.answer, is_greedy=is_greedy)
    lengths = [first.answer.prompt_tokens, second.answer.prompt_tokens]
    if grade.verdict == "corrupt" and all(lengths) and lengths[0] != lengths[1]:
        grade.reason += " The prompt became {} tokens in one and {} in the other.".format(*lengths)
    return _result(grade, first, second)


def equal_on_a_hit(context: AuditContext, first: Exchange, second: Exchange) -> RuleResult:
    """Like `equal`, but passes only if the replies show that the prefix cache was hit."""
    result = equal(context, first, second)
    if result.grade.verdict == "exact" and first.cached == second.cached:
        return result._replace(grade=skipped(_NO_HIT))
    return result


def isolated(context: AuditContext, same_salt: Exchange, other_salt: Exchange) -> RuleResult:
    """Requires a cache hit under the same salt, and none under another."""
    leak = f"A request found {other_salt.cached} tokens that were cached under another salt."
    if other_salt.cached and context.target.promises_salts:
        grade = corrupt(leak)
    elif other_salt.cached:
        grade = skipped(f"The server ignores cache_salt, and does not claim to know it. {leak}")
    elif not same_salt.cached:
        grade = skipped(_NO_HIT)
    else:
        grade = Grade(verdict="exact", reason="Only the same salt hits the cache.")
    return _result(grade, same_salt, other_salt)


def follows_embeddings(
    context: AuditContext, plus: Exchange, minus: Exchange, cold: Exchange
) -> RuleResult:
    """Requires the prompt embeddings -E to get their own answer after E has been cached."""

    def is_like_plus(exchange: Exchange) -> bool:
        return compare(plus.answer, exchange.answer, is_greedy=True).verdict == "exact"

    rows = plus.request.embeddings and plus.request.embeddings.rows
    if plus.answer.prompt_tokens not in (None, rows):
        return _result(skipped(_NO_EMBEDDINGS))
    grade, shown, _ = equal(context, cold, minus)
    if minus.cached and not plus.cached:  # E and -E differ from the first row on
        reason = f"After E, the embeddings -E found {minus.cached} tokens in the cache."
    elif not is_like_plus(minus):
        return RuleResult(grade, shown)
    elif (
        is_like_plus(cold) and plus.answer.prompt_tokens is None
    ):  # a token count would show that it read them
        return _result(skipped(_NO_EMBEDDINGS))
    else:
        reason = "After E, the embeddings -E got the very answer of E."
    return RuleResult(grade.model_copy(update={"verdict": "corrupt", "reason": reason}), shown)


def follows_images(
    context: AuditContext, first: Exchange, after: Exchange, cold: Exchange, without: Exchange
) -> RuleResult:
    """Requires a picture to get its own answer after a similar one has been cached.

    A cache of images may ignore salts, and so confuse the `cold` request too.
    """

    def is_like_first(exchange: Exchange) -> bool:
        return compare(first.answer, exchange.answer, is_greedy=True).verdict == "exact"

    if is_like_first(without) and first.answer.prompt_tokens == without.answer.prompt_tokens:
        return _result(skipped("The server ignores images."))
    if not is_like_first(after):
        return equal(context, cold, after)
    if is_like_first(cold) and not first.answer.logprobs:
        return _result(skipped("Two pictures got one text, and there are no logprobs to compare."))
    return _result(corrupt("A picture got the very answer of the one before it."), first, after)


def distinct(context: AuditContext, *exchanges: Exchange) -> RuleResult:
    """Requires samples to differ, unless they could be equal by chance."""
    answers = {
        f"{request.label}, choice {index}" if request.n else request.label: answer
        for request, choices in exchanges
        for index, answer in enumerate(choices)
    }
    if len(answers) < (asked := sum(exchange.request.n or 1 for exchange in exchanges)):
        return _result(skipped(f"The server gave {len(answers)} of {asked} choices."))
    are_equal = len({answer.text for answer in answers.values()}) == 1
    if are_equal and not any(map(passes_over_likeliest, answers.values())):
        return _result(skipped(_NO_SAMPLING))
    for (one, a), (other, b) in combinations(answers.items(), 2):
        if a.text == b.text and a.logprobs and (total := sum(a.logprobs)) < math.log(_COINCIDENCE):
            reason = (
                f"Two samples are equal, and each had a chance of 1e{total / math.log(10):.0f}."
            )
            return RuleResult(corrupt(reason), {one: a, other: b})
    if are_equal:
        return _result(skipped("The samples are equal, and nothing shows that this is not chance."))
    return _result(Grade(verdict="exact", reason="The samples differ."))


def scores_alike(context: AuditContext, decoded: Exchange, echoed: Exchange) -> RuleResult:
    """Requires an answer to get the same logprobs when it is sent back as a prompt.

    The prompt may be tokenized differently. The tokens before that point are still compared.
    """
    start, tokens = decoded.answer.prompt_tokens or 0, decoded.answer.tokens
    if not decoded.answer.logprobs:
        return _result(skipped("The server gives no logprobs for completions."))
    if not start or len(echoed.answer.tokens) <= start:
        return _result(skipped("The server does not score a prompt: echo has no logprobs."))
    pairs = zip(tokens, echoed.answer.tokens[start:], strict=False)
    scores = [b for _, b in takewhile(lambda pair: pair[0].text == pair[1].text, pairs)]
    if len(scores) < _MIN_SCORED_TOKENS:
        return _result(skipped("As a prompt, the answer was cut into other tokens."))
    scored = Answer(text="".join(token.text for token in scores), tokens=scores)
    shown = {decoded.request.label: decoded.answer, echoed.request.label: scored}
    return RuleResult(compare_scores(tokens, scores), shown)


def sane(context: AuditContext, exchange: Exchange) -> RuleResult:
    """Rejects noise, and in a chat model a loop. A healthy base model may loop."""
    answer = exchange.answer
    if sign := sign_of_noise(answer) or (context.target.has_chat and sign_of_a_loop(answer)):
        return _result(corrupt(sign), exchange)
    if not answer.text.strip():
        return _result(skipped("The answer is empty."))
    return _result(Grade(verdict="exact", reason="Neither noise nor a loop."))


def stops(context: AuditContext, *exchanges: Exchange) -> RuleResult:
    """Requires at least one answer to the short questions to end by itself."""
    if any(exchange.answer.finish_reason != "length" for exchange in exchanges):
        return _result(Grade(verdict="exact", reason="Short answers end by themselves."))
    if any(e.answer.has_reasoning or "<think>" in e.answer.text for e in exchanges):
        return _result(skipped("The model was still reasoning when it was cut off."))
    return _result(corrupt("No answer ends, though each needs only a few words."), *exchanges[:2])


def agrees_with_reference(context: AuditContext, exchange: Exchange) -> RuleResult:
    """Compares a reply with the reference model's logprobs for the same tokens."""
    if (reference := context.reference) is None:
        raise CannotRunError("It needs a model, from --reference.")
    answer, prompt = (
        exchange.answer,
        reference.prompt_ids(exchange.request, as_chat=context.target.has_chat),
    )
    if answer.prompt_tokens not in (None, len(prompt)):
        lengths = f"{answer.prompt_tokens} tokens of the prompt, and the reference {len(prompt)}"
        return _result(skipped(f"The server made {lengths}: the templates or tokenizers differ."))
    if " " in answer.text.strip() and not any(" " in token.text for token in answer.tokens):
        answer = answer.model_copy(update={"tokens": []})  # " sea" is spelt "sea" or "Ġsea"
    if not (ids := reference.output_ids(answer)):
        return _result(skipped("The answer has no tokens that the reference can score."))
    scores = reference.score(prompt, ids)
    ours = Answer(text="".join(token.text for token in scores), tokens=scores)
    grade = _by_scores(answer, ours) if answer.logprobs else _by_text(ours)
    return RuleResult(grade, {exchange.request.label: answer, "rescored by the reference": ours})


def _by_scores(theirs: Answer, ours: Answer) -> Grade:
    grade = compare_scores(theirs.tokens, ours.tokens)
    for position, (a, b) in enumerate(zip(theirs.tokens, ours.tokens, strict=False)):
        if grade.verdict == "drift" and a.top and a.likeliest != b.likeliest:
            reason = (
                f"At token {position}, the reference prefers {brief(b.likeliest, 30)} to "
                f"{brief(a.likeliest, 30)}, with logprobs that moved by {shift_at(a, b):.2g} there."
            )
            return Grade(verdict="diverged", reason=reason, token=position, shift=grade.shift)
    return grade


def _by_text(ours: Answer) -> Grade:
    strays = [position for position, token in enumerate(ours.tokens) if token.shortfall > 0]
    if not strays:
        return skipped("The text is the reference's own, but has no logprobs to compare.")
    share = fmean(token.shortfall > MAX_ROUNDING_SHIFT for token in ours.tokens)
    reason = f"The reference prefers another token at {len(strays)} of {len(ours.tokens)} places."
    verdict = "corrupt" if share > _STRAY_SHARE else "diverged"
    return Grade.model_validate({"verdict": verdict, "reason": reason, "token": strays[0]})


def equal_vectors(
    context: AuditContext, alone: VectorExchange, other: VectorExchange
) -> RuleResult:
    """Requires the one text of `alone` to get the same bits in `other`, wherever it is there."""
    if fault := alone.fault or other.fault:
        return RuleResult(corrupt(fault), {})
    (text,) = alone.request.texts
    grade = compare_vectors(alone.vectors[0], other.vectors, other.request.texts.index(text))
    return RuleResult(grade, {}, excerpts(text, alone, other))


Rule = Callable[..., RuleResult]

# Reports store these names, so they cannot change.
RULES: dict[str, Rule] = {
    "equal": equal,
    "equal_on_a_hit": equal_on_a_hit,
    "isolated": isolated,
    "follows_embeddings": follows_embeddings,
    "follows_images": follows_images,
    "distinct": distinct,
    "scores_alike": scores_alike,
    "sane": sane,
    "stops": stops,
    "agrees_with_reference": agrees_with_reference,
    "equal_vectors": equal_vectors,
}
