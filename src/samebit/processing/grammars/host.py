"""Starts the processes that run llguidance (see worker.py), and reads their responses."""

import ctypes
import os
import pickle
import re
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from samebit.cancellation import check_cancelled
from samebit.processing.grammars import worker as worker_script
from samebit.processing.grammars.time_limit import OutOfTimeError, run_within
from samebit.processing.grammars.worker import Limits, MaskRequest, MaskResponse, Prefix
from samebit.processing.tokenization.tokenizer import Tokenizer

_MFD_CLOEXEC = 1
COMPILE_LIMITS: Limits = (0.8, 96 * 2**20)
MASK_LIMITS: Limits = (5.0, 512 * 2**20)  # llguidance's own limit on lexer states needs as much
# Translation time beyond `_FREE_SECONDS` is deducted from the compile limit, so both fit in 1 s.
TRANSLATE_SECONDS, _FREE_SECONDS = 0.7, 0.1
CHECK_SECONDS = 0.02  # between checks for cancellation
_UNSUPPORTED_ADVICE = re.compile(r"Enable 'coerce_one_of'[^\n]*")


class OverLimitsError(ValueError):
    """Internal: a grammar exceeded its time or memory limit, in translation or in its worker."""


class HostEndedError(OSError):
    """Internal: the fork server died, perhaps before it forked the worker. Worth one retry."""


class GrammarHost:
    """Owns the fork server: the process that indexes the vocabulary and forks grammar workers.

    The process starts on first use, and again if it has died. This class is thread-safe.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = max(vocab_size, tokenizer.size)
        self.eos_token_ids = eos_token_ids
        self._special_ids: frozenset[int] | None = None
        self._indexing: Connection | None = None  # which will give them
        self._commands: socket.socket | None = None  # to the current fork server
        self._forked_by: weakref.WeakKeyDictionary[Connection, socket.socket]
        self._forked_by = weakref.WeakKeyDictionary()
        self._stop: Callable[[], object] = lambda: None
        self._lock = threading.RLock()

    def start_indexing(self) -> None:
        """Starts the process, if this is its first use, and does not wait for it."""
        with self._lock:
            if self._special_ids is None and self._indexing is None and self.eos_token_ids:
                self._indexing = self._start()

    def special_ids(self) -> frozenset[int]:
        """Returns the special token ids, once the vocabulary is indexed. May raise `ValueError`."""
        with self._lock:
            if self._special_ids is None:
                if not self.eos_token_ids:
                    raise ValueError("the model has no end-of-sequence token")
                started, self._indexing = self._indexing, None
                is_alive = self._commands and not _has_closed(self._commands)
                with started if started and is_alive else self._start() as connection:
                    try:
                        response: frozenset[int] | ValueError = connection.recv()
                    except EOFError as error:
                        raise OSError("the process for grammars ended as it started") from error
                if isinstance(response, ValueError):
                    raise response
                self._special_ids = response
            return self._special_ids

    def fork(self, source: str, request: MaskRequest, limits: Limits) -> Connection:
        """Starts a worker that compiles `source` and answers `request`, within `limits`.

        Returns without waiting. Send the worker one request at a time, each with its limits.
        Closing the connection ends the worker, even while it is busy.
        """
        with self._lock:
            if self._commands is None or _has_closed(self._commands):
                self._start().close()
            return self._send_command((source, request, limits))

    def read_response(self, worker: Connection, limits: Limits) -> MaskResponse:
        """Reads a worker's response. A `ValueError` is the grammar's fault, an `OSError` not."""
        try:
            outcome, size = worker.recv()
        except (EOFError, OSError):
            with self._lock:
                if _has_closed(self._forked_by[worker]):
                    return HostEndedError("the process that starts them has ended"), 0
            seconds, memory = limits
            return OverLimitsError(f"it takes over {seconds:g} s of CPU or {memory >> 20} MiB"), 0
        if isinstance(outcome, ValueError):
            message = str(outcome).removesuffix("<non-verbose/>").partition("<backtrace>")[0]
            outcome = ValueError(" ".join(_UNSUPPORTED_ADVICE.sub("", message).split()))
        return outcome, size

    def translate(self, make_source: Callable[[], str]) -> tuple[str, float]:
        """Runs `make_source` under a time limit. Returns its result and the CPU seconds it took."""
        self.special_ids()
        try:
            return run_within(TRANSLATE_SECONDS, make_source)
        except OutOfTimeError:
            raise OverLimitsError(f"it takes over {TRANSLATE_SECONDS:g} s to translate") from None

    def compile(
        self, source: str, prefix: Prefix = (), spent_seconds: float = 0.0
    ) -> tuple[Connection, bytes, int]:
        """Compiles `source`, and returns the new worker, its first mask and its size in bytes.

        Blocks until the worker responds or the caller is cancelled.
        """
        check_cancelled()
        self.special_ids()
        seconds, memory = COMPILE_LIMITS
        seconds -= max(0.0, min(spent_seconds, TRANSLATE_SECONDS) - _FREE_SECONDS)
        with suppress(HostEndedError):
            return self._compile(source, prefix, (seconds, memory))
        return self._compile(source, prefix, (seconds, memory))

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _compile(
        self, source: str, prefix: Prefix, limits: Limits
    ) -> tuple[Connection, bytes, int]:
        worker = self.fork(source, (0, prefix, (), (), ()), limits)
        try:
            while not poll_workers([worker], CHECK_SECONDS):
                check_cancelled()
            outcome, size = self.read_response(worker, COMPILE_LIMITS)
            if isinstance(outcome, Exception):
                raise outcome
        except BaseException:
            worker.close()
            raise
        return worker, outcome, size

    def _start(self) -> Connection:
        self._stop()
        ours, theirs = socket.socketpair()
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            theirs.setblocking(True)
            process = subprocess.Popen(
                [sys.executable, "-P", "-S", worker_script.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a worker that runs out of memory prints there
                env=os.environ | settings | {"RUST_BACKTRACE": "0"},
                start_new_session=True,  # so that Ctrl-C does not reach it
            )
        self._commands = ours
        self._stop = weakref.finalize(self, _stop_process, process, ours)
        eos_token_ids = sorted(self.eos_token_ids)
        return self._send_command((self._tokenizer.as_json(), self._vocab_size, eos_token_ids))

    def _send_command(self, message: object) -> Connection:
        """Sends `message` to the fork server in a memory file, so that a long one never blocks."""
        assert self._commands
        ours, theirs = Pipe()
        with theirs, os.fdopen(_memory_file(), "w+b") as file:
            pickle.dump(message, file)
            file.seek(0)
            with suppress(ConnectionError):  # it has just died, which reading from `ours` shows
                socket.send_fds(self._commands, [b"."], [theirs.fileno(), file.fileno()])
        self._forked_by[ours] = self._commands
        return ours


def _memory_file() -> int:
    """Asks the C library, because a Python that was built for an old one lacks the call."""
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    if (descriptor := int(create(b"samebit-grammar", _MFD_CLOEXEC))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def poll_workers(workers: Iterable[Connection | socket.socket], seconds: float) -> list[int]:
    """Waits up to `seconds` for any worker to respond. Returns the descriptors that are ready."""
    poll = select.poll()
    for worker in workers:
        poll.register(worker, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(max(0.0, seconds) * 1000)]


def _has_closed(commands: socket.socket) -> bool:
    """A fork server never writes to this socket, which closes before its process can be reaped."""
    return commands.fileno() < 0 or bool(poll_workers([commands], 0))


def _stop_process(process: subprocess.Popen[bytes], commands: socket.socket) -> None:
    commands.close()
    process.kill()
    process.wait()
