"""The audit's checks. Each sends requests, and applies rules to the replies."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from samebit.commands.audit import rules
from samebit.commands.audit.connection import RefusedError
from samebit.commands.audit.deployment import CannotRunError
from samebit.commands.audit.prompts import Prompts
from samebit.commands.audit.requests import (
    MAX_TOKENS,
    AuditRequest,
    Embeddings,
    Picture,
    VectorRequest,
)
from samebit.commands.audit.trial import Trial
from samebit.commands.audit.vectors import VectorExchange


def _sampled(prompts: Prompts, **changes: object) -> AuditRequest:
    return AuditRequest.chat(prompts.creative()).replace(
        **{"temperature": 1, "seed": prompts.seed()} | changes
    )


def _seeds_repeat(trial: Trial, prompts: Prompts) -> bool:
    """Whether a seeded request repeats. If not, `seeds` reports it and other checks avoid seeds."""
    request = _sampled(prompts, max_tokens=12)
    return trial.send(request).answer.text == trial.send(request).answer.text


def cache(trial: Trial, prompts: Prompts) -> None:
    """Compares cold and warm chat turns. Each quotes the last answer, so outputs hit too."""
    sampling = {"temperature": 0.8, "seed": prompts.seed()} if _seeds_repeat(trial, prompts) else {}
    turns: list[str] = []
    for number, (question, settings) in enumerate(
        [(prompts.about_a_passage(12), {}), (prompts.creative(), {}), ("Go on.", sampling)], 1
    ):
        request = AuditRequest.chat(*turns, question).replace(max_tokens=24, **settings)
        state = "partly warm" if turns else "cold"
        first = trial.send(request, f"turn {number}, {state}", cache="chat")
        warm = trial.send(request, f"turn {number}, warm", cache="chat")
        if not turns:
            trial.judge(rules.equal_on_a_hit, first, warm)
        else:
            trial.judge(rules.equal, first, warm)  # a short turn may not fill another block
            trial.judge(rules.equal_on_a_hit, trial.send(request, f"turn {number}, cold"), first)
        turns += [question, first.answer.text[:1000] or "Yes."]


def salts(trial: Trial, prompts: Prompts) -> None:
    """Checks that a request cannot hit cache entries that were made under another `cache_salt`."""
    if not trial.context.target.takes_salts:
        raise CannotRunError("The server refuses cache_salt.")
    request = AuditRequest.chat(prompts.about_a_passage(12)).replace(max_tokens=1)
    trial.send(request, cache="one")
    same = trial.send(request, "the same salt", cache="one")
    trial.judge(rules.isolated, same, trial.send(request, "another salt", cache="other"))


def neighbours(trial: Trial, prompts: Prompts) -> None:
    """Compares requests that run alone with the same requests in a batch of others."""
    subjects = {
        "greedy": AuditRequest.chat(prompts.creative()),
        "greedy copying": AuditRequest.chat(prompts.copying()),
    }
    if _seeds_repeat(trial, prompts):
        subjects["seeded"] = _sampled(prompts)
    alone = [trial.send(request, f"{name}, alone") for name, request in subjects.items()]
    others = [
        _sampled(prompts, max_tokens=40),
        _sampled(prompts, max_tokens=40, temperature=0.7, top_p=0.9),
        _sampled(prompts, max_tokens=24, seed=None),
        _sampled(prompts, max_tokens=40, temperature=0),
        AuditRequest.chat(prompts.about_a_passage(6)).replace(max_tokens=16),
    ]
    # Interleaved, so that each subject has neighbours on a server with few slots too.
    crowd = list(others)
    for place, (name, request) in enumerate(subjects.items()):
        crowd.insert(2 * place + 1, request.replace(label=f"{name}, in a crowd"))
    crowded = (exchange for exchange in trial.send_concurrently(*crowd) if exchange.request.label)
    for pair in zip(alone, crowded, strict=True):
        trial.judge(rules.equal, *pair)


def seeds(trial: Trial, prompts: Prompts) -> None:
    """Checks that a seed repeats its sample, and that another seed gives another."""
    request = _sampled(prompts)
    first = trial.send(request, "a seed")
    trial.judge(rules.distinct, first, trial.send(request, "another seed", seed=prompts.seed()))
    trial.judge(rules.equal, first, trial.send(request, "the seed again"))
    request = _sampled(prompts, temperature=0.7, top_p=0.9)
    trial.judge(
        rules.equal, trial.send(request, "with top_p"), trial.send(request, "with top_p again")
    )


def choices(trial: Trial, prompts: Prompts) -> None:
    """Checks that the `n` choices of one request are independent samples."""
    trial.judge(rules.distinct, trial.send(_sampled(prompts, n=4), "n=4"))


def stream(trial: Trial, prompts: Prompts) -> None:
    """Compares streamed and whole replies, with a stop string and with multi-token characters."""
    requests = {
        "a stop string": AuditRequest.chat(prompts.creative()).replace(
            stop=", and the", max_tokens=40
        ),
        "emoji": AuditRequest.chat("Copy this line exactly: 潮汐 🌊 приливы 🌙 ज्वार").replace(
            max_tokens=24
        ),
    }
    for name, request in requests.items():
        whole = trial.send(request, f"{name}, whole")
        trial.judge(rules.equal, whole, trial.send(request, f"{name}, streamed", stream=True))


def scoring(trial: Trial, prompts: Prompts) -> None:
    """Compares the logprobs of decoded tokens with those of the same tokens in a prompt."""
    prompt = f"{prompts.passage(2)} It was a town where"
    decoded = trial.send(AuditRequest(prompt=prompt), "decoded")
    whole = AuditRequest(prompt=prompt + decoded.answer.text[:1000], echo=True, max_tokens=1)
    trial.judge(rules.scores_alike, decoded, trial.send(whole, "scored"))


def embeddings(trial: Trial, prompts: Prompts) -> None:
    """Checks that the prefix cache tells the prompt embeddings E from their negation -E."""
    rows = Embeddings(seed=prompts.seed(), rows=65, width=trial.context.embedding_width())
    plus, minus = (
        AuditRequest(embeddings=rows.model_copy(update={"sign": s}), max_tokens=8) for s in (1, -1)
    )
    first = trial.send(plus, "E", cache="rows")
    after = trial.send(minus, "-E after E", cache="rows")
    trial.judge(rules.follows_embeddings, first, after, trial.send(minus, "-E, cold"))
    # A server may keep such prompts out of its cache. Without a hit, the above proves nothing.
    trial.judge(rules.equal_on_a_hit, first, trial.send(plus, "E again", cache="rows"))


def images(trial: Trial, prompts: Prompts) -> None:
    """Checks that no cache answers a picture with what it kept of a similar one."""
    if not trial.context.target.has_chat:
        raise CannotRunError("The model has no chat template.")
    bare = AuditRequest.chat(f"Describe the colours. {prompts.passage(2)}").replace(max_tokens=8)
    request = bare.replace(picture=Picture(seed=(seed := prompts.seed())))
    first = trial.send(request, "a picture", cache="pictures")
    trial.judge(rules.equal_on_a_hit, first, trial.send(request, "it again", cache="pictures"))
    without = trial.send(bare, "no picture")
    for variant in ("recoloured", "reshaped"):
        other = request.replace(picture={"seed": seed, "variant": variant})
        after = trial.send(other, f"it {variant}", cache="pictures")
        cold = trial.send(other, f"it {variant}, cold")
        trial.judge(rules.follows_images, first, after, cold, without)


def sanity(trial: Trial, prompts: Prompts) -> None:
    """Checks that answers to easy questions are not noise, do not loop, and end."""
    questions = prompts.short_questions()
    short = [trial.send(AuditRequest.chat(text), text, max_tokens=128) for text in questions]
    long = trial.send(
        AuditRequest.chat(prompts.about_a_passage(12)), "a long prompt", max_tokens=48
    )
    for exchange in (*short, long):
        trial.judge(rules.sane, exchange)
    if trial.context.target.has_chat:
        if all(exchange.answer.finish_reason == "length" for exchange in short):
            # The template may have opened a reasoning block that the reply does not mark.
            short.append(trial.send(short[0].request, "with room to reason", max_tokens=MAX_TOKENS))
        trial.judge(rules.stops, *short)


def vectors(trial: Trial, prompts: Prompts) -> None:
    """Compares each text's embedding alone with the same text's in other company."""
    _repeated_vectors(trial, prompts)
    texts = prompts.mixed_lengths()
    alone = [trial.embed(text, label=f"text {i}, alone") for i, text in enumerate(texts)]
    orders = {
        "a batch": texts,
        "the batch reversed": texts[::-1],
        "the batch sorted": sorted(texts, key=len),
    }
    for label, order in orders.items():
        batch = trial.embed(*order, label=label)
        for exchange in alone:
            trial.judge(rules.equal_vectors, exchange, batch)
    crowd = [VectorRequest(texts=(t,), label=f"text {i}, in a crowd") for i, t in enumerate(texts)]
    for place in (0, 3):
        crowd.insert(place, VectorRequest(texts=tuple(prompts.mixed_lengths())))
    crowded = (exchange for exchange in trial.embed_concurrently(*crowd) if exchange.request.label)
    for pair in zip(alone, crowded, strict=True):
        trial.judge(rules.equal_vectors, *pair)
    _encoded_vectors(trial, alone[0])


def _repeated_vectors(trial: Trial, prompts: Prompts) -> None:
    """Compares texts of several blocks in a cold, a warm and a partly warm prefix cache."""
    text = prompts.passage(5)
    longer = f"{text} {prompts.creative()}"
    first = trial.embed(text, label="a long text", cache="text")
    trial.judge(rules.equal_vectors, first, trial.embed(text, label="repeated", cache="text"))
    warm = trial.embed(longer, label="continued, partly warm", cache="text")
    trial.judge(rules.equal_vectors, trial.embed(longer, label="continued, cold"), warm)


def _encoded_vectors(trial: Trial, as_float: VectorExchange) -> None:
    with suppress(RefusedError):
        encoded = trial.embed(*as_float.request.texts, label="as base64", encoding="base64")
        if encoded.is_base64 or encoded.fault:
            trial.judge(rules.equal_vectors, as_float, encoded)
            trial.notes.append("Floats and base64 agree.")
            return
    trial.notes.append("The server gives no base64 to compare.")


def _assorted(prompts: Prompts) -> dict[str, AuditRequest]:
    return {
        "a short prompt": AuditRequest.chat(prompts.creative()).replace(max_tokens=48),
        "a long prompt": AuditRequest.chat(prompts.about_a_passage(12)).replace(max_tokens=48),
        "copying": AuditRequest.chat(prompts.copying()).replace(max_tokens=48),
    }


def reference(trial: Trial, prompts: Prompts) -> None:
    """Compares the server's logprobs with those of the reference model."""
    for name, request in _assorted(prompts).items():
        trial.judge(rules.agrees_with_reference, trial.send(request, name))


def against(trial: Trial, prompts: Prompts) -> None:
    """Compares two servers. Only samebit promises a seed's sample under other settings."""
    requests, context = _assorted(prompts), trial.context
    if not context.server.generates:
        _vectors_against(trial, prompts)
        return
    if context.against and context.target.owner == context.against.target.owner == "samebit":
        requests["seeded"] = _sampled(prompts)
    for name, request in requests.items():
        first = trial.send(request, f"{name}, first server")
        trial.judge(rules.equal, first, trial.send(request, f"{name}, second server", to="against"))


def _vectors_against(trial: Trial, prompts: Prompts) -> None:
    for number, text in enumerate(prompts.mixed_lengths()):
        first = trial.embed(text, label=f"text {number}, first server")
        second = trial.embed(text, label=f"text {number}, second server", to="against")
        trial.judge(rules.equal_vectors, first, second)


class Check(NamedTuple):
    """A check's function, and the claim that is reported when it passes."""

    run: Callable[[Trial, Prompts], None]
    claim: str


CHECKS = {
    "cache": Check(cache, "Three turns are the same cold, partly warm and warm."),
    "salts": Check(salts, "Only the same salt hits the cache."),
    "neighbours": Check(neighbours, "Answers are the same alone and in a crowd."),
    "seeds": Check(seeds, "A seed repeats, and another one differs."),
    "choices": Check(choices, "The choices of one request differ."),
    "stream": Check(stream, "A stream adds up to the whole reply."),
    "scoring": Check(scoring, "Scoring an answer gives the logprobs of decoding it."),
    "embeddings": Check(embeddings, "The cache tells E from -E."),
    "images": Check(images, "The caches tell similar pictures apart."),
    "sanity": Check(sanity, "No answer is noise, loops or runs on."),
    "vectors": Check(
        vectors, "A vector has the same bits alone, repeated, batched and in a crowd."
    ),
    "reference": Check(reference, "The logprobs are those of the reference."),
    "against": Check(against, "Both servers give the same answers."),
}
