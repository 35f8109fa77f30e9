"""Generates an audit's prompts at random, so that no cache has seen them before."""

import random

_PEOPLE = ("baker", "pilot", "doctor", "farmer", "teacher", "sailor", "painter", "miner", "judge")
_DEEDS = ("bought", "sold", "mended", "counted", "lost", "found", "painted", "borrowed")
_THINGS = ("lamps", "ropes", "maps", "chairs", "clocks", "baskets", "boots", "letters", "keys")
_PLACES = ("harbour", "market", "bridge", "mill", "station", "library", "orchard", "tower")
_COUNTRIES = ("France", "Italy", "Japan", "Spain", "Egypt", "Germany", "Canada", "Greece")
_WORKS = ("a story", "a poem", "a letter", "a song", "a diary entry", "a riddle")


class Prompts:
    """A seeded generator of prompts and sampling seeds."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)

    def seed(self) -> int:
        return self._random.getrandbits(30)

    def passage(self, sentences: int) -> str:
        """Returns a text with about 17 tokens in each sentence."""
        pick, number = self._random.choice, self._random.randrange
        lines = (
            f"On day {day}, the {pick(_PEOPLE)} {pick(_DEEDS)} {number(2, 99)} {pick(_THINGS)} "
            f"at the {pick(_PLACES)}."
            for day in range(1, sentences + 1)
        )
        return f"Town record {number(10**6)}. {' '.join(lines)}"

    def about_a_passage(self, sentences: int) -> str:
        return f"{self.passage(sentences)}\n\nDescribe life in this town."

    def creative(self) -> str:
        """Returns a prompt whose answer has many near-ties."""
        pick = self._random.choice
        return (
            f"Write {pick(_WORKS)} about a {pick(_PEOPLE)} who {pick(_DEEDS)} "
            f"{self._random.randrange(2, 99)} {pick(_THINGS)} at the {pick(_PLACES)}."
        )

    def copying(self) -> str:
        """Returns a task of copying similar sentences, on which only some n-gram drafts pass."""
        pick = self._random.choice
        start = f"On that day the {pick(_PEOPLE)} {pick(_DEEDS)} the"
        lines = (f"{start} {thing}." for thing in self._random.sample(_THINGS, 5))
        return f"Copy this text exactly.\n\n{' '.join(lines)}"

    def mixed_lengths(self) -> list[str]:
        """Returns unlike texts of 3 to about 110 tokens: some embedding models take only 128."""
        pick = self._random.choice
        few_words = f"{self._random.randrange(2, 99)} {pick(_THINGS)}"
        return [self.creative(), self.passage(6), few_words, self.copying(), self.passage(1)]

    def short_questions(self) -> list[str]:
        a, b = self._random.randrange(2, 9), self._random.randrange(2, 9)
        country = self._random.choice(_COUNTRIES)
        return ["hello", f"What is the capital of {country}?", f"What is {a} plus {b}? Be brief."]
