"""What a fuzzing target is, and the list of them all."""

import ast
import importlib
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from random import Random

import samebit

GROUPS = (
    "flags",
    "gguf_files",
    "grammars",
    "model_files",
    "payloads",
    "prompts",
    "records",
    "replies",
    "requests",
    "translations",
)
_SOURCE = str(Path(samebit.__file__).parent)
_TARGETS = {}


@dataclass
class Target:
    check: Callable  # gives an input to a parser, and asserts what must hold of the result
    seeds: list[bytes]
    refusal: type | tuple[type, ...]  # the only exceptions that may escape
    shape: Callable | None  # if `check` takes a JSON value: whether it can take this one

    def run(self, data):
        """Whether the parser accepted the input, or None if it was never given it."""
        if self.shape:
            try:
                data = json.loads(data)
            except (ValueError, RecursionError):
                return None
            if not self.shape(data):
                return None
        try:
            self.check(data)
        except self.refusal:
            return False
        return True

    @cached_property
    def sources(self):
        """The files of samebit that the seeds pass through."""
        for seed in self.seeds:  # what is imported or set up once is no part of the parser
            self.run(seed)
        files, previous = set(), sys.getprofile()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            for seed in self.seeds:
                self.run(seed)
        finally:
            sys.setprofile(previous)
        return {file for file in files if file.startswith(_SOURCE)}

    @cached_property
    def words(self):
        """Their short strings and field names: the keys and markers that the parser knows."""
        return sorted({"a"}.union(*map(_words_in, self.sources)))


@cache
def _words_in(file):
    words = []
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        match node:
            case ast.Constant(str(word)) | ast.AnnAssign(ast.Name(word)):
                words += [word] * (0 < len(word) <= 40 and " " not in word)
    return words


def target(*seeds, refusal=(), shape=None):
    """Registers a check. Seeds are inputs that its parser accepts: bytes, text or JSON values."""

    def encoded(seed):
        if isinstance(seed, bytes):
            return seed
        return (seed if isinstance(seed, str) and not shape else json.dumps(seed)).encode()

    def register(check):
        _TARGETS[check.__name__] = Target(check, [*map(encoded, seeds)], refusal, shape)
        return check

    return register


def all_targets():
    for group in GROUPS:
        importlib.import_module(f"tests.fuzz.{group}")
    return dict(sorted(_TARGETS.items()))


def any_json(_):
    return True


def pieces_of(text):
    """The text, cut at places that follow from it alone, so that a failure repeats."""
    random = Random(ascii(text))
    cuts = sorted(random.choices(range(len(text) + 1), k=random.randint(1, 1 + len(text) // 3)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="samebit-fuzz-")


def folder_for(name):
    """For a parser that reads files. It lasts as long as the process."""
    (folder := Path(_scratch().name, name)).mkdir(exist_ok=True)
    return folder


def written(path, data):
    path.unlink(missing_ok=True)  # ext4 flushes a file that is truncated and written again
    path.write_bytes(data)
    return path
