"""Finds a model's folder, and downloads it from the Hugging Face Hub on first use.

A cached model is used without contacting the Hub. Start-up then needs no network, and a push to the
repository cannot silently change a server's answers.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from samebit.errors import ConfigError, ModelError, brief
from samebit.loading.bad_downloads import download_hint
from samebit.loading.checkpoint import INDEX_FILE, shard_names
from samebit.loading.file_watch import FileWatch
from samebit.loading.hub_cache import CachedRepository

logger = logging.getLogger(__name__)

# Every file that is read from a model's or a tokenizer's folder, except the weights.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    INDEX_FILE,
)


@dataclass(frozen=True)
class Hub:
    """Where downloads go, and the token for them. None means huggingface_hub's default."""

    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants  # slow, and a folder needs none of it

        return Path(os.path.expanduser(self.cache_dir or constants.HF_HUB_CACHE)).absolute()


DEFAULT_HUB = Hub()


class ModelSource:
    """A model's files in a local folder or a Hub repository.

    The constructor downloads those of `files` that the repository has, all from one commit. The
    weights are fetched separately, so that an unsupported model is refused before that download.
    """

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        files: Sequence[str] = SMALL_FILES,
        hub: Hub = DEFAULT_HUB,
    ) -> None:
        if not name.isprintable() and not os.path.isdir(name):
            raise ModelError(f"{brief(name, 200)} is neither a folder nor a Hub id.")
        self._name, local = name, os.path.expanduser(name)
        self._is_local = os.path.isdir(local)
        if self._is_local and revision is not None:
            raise ConfigError(f"--revision applies to a Hub id, and {brief(name)} is a folder.")
        if not self._is_local and (name.startswith((".", "/", "~")) or os.path.isfile(name)):
            wanted = files[0] if files else "config.json, or a GGUF file"
            hint = download_hint(Path(local))
            raise ModelError(
                f"{brief(name, 200)} is not a folder.{hint} Give the one with {wanted}."
            )
        self._files, self._hub = [*files], hub
        self.folder = Path(local) if self._is_local else self._snapshot(revision or "main")

    @property
    def commit(self) -> str | None:
        """The Hub commit, which names the same files in any process. None for a local folder."""
        return None if self._is_local else self.folder.name

    def watch(self) -> FileWatch:
        """Watches `files` for changes. Weight files are watched separately while they are open."""
        return FileWatch(self.folder / name for name in self._files)

    def fetch_weights(self) -> None:
        self.fetch(shard_names(self.folder))

    def fetch(self, files: Sequence[str], *, is_small: bool = False) -> None:
        missing = [name for name in files if not (self.folder / name).exists()]
        if self.commit and missing:
            if not is_small:
                logger.info("Downloading the weights of %s.", self._name)
            with self._hub_errors(self.commit):
                self._download(missing, self.commit, self._listing(self.commit, self.commit))

    def known_files(self) -> tuple[set[str], bool]:
        """Returns the file names known without the network, and whether that list is complete.

        For a folder, the list includes files one level down.
        """
        if self.commit and (listing := self._cached.listing(self.commit)) is not None:
            return listing, True
        paths = (path for pattern in ("*", "*/*") for path in self.folder.glob(pattern))
        return {str(path.relative_to(self.folder)) for path in paths}, self._is_local

    def list_remote_files(self) -> set[str]:
        assert self.commit
        with self._hub_errors(self.commit, self.folder):
            return self._listing(self.commit, self.commit)

    @property
    def _cached(self) -> CachedRepository:
        return CachedRepository(self._hub.cache, self._name)

    def _snapshot(self, revision: str) -> Path:
        """Returns the snapshot's folder. A partly filled cache is completed at its own commit."""
        import huggingface_hub

        cached, commit = self._cached, self._cached.commit_of(revision)
        if not (commit and cached.is_settled(commit, self._files)):
            with self._hub_errors(revision, cached.snapshot(commit) if commit else None):
                ask = huggingface_hub.model_info
                commit = commit or str(
                    ask(self._name, revision=revision, token=self._hub.token).sha
                )
                self._download(self._files, commit, self._listing(revision, commit))
        return cached.snapshot(commit)

    def _listing(self, revision: str, commit: str) -> set[str]:
        """Returns the commit's file names, and caches them along with the revision's commit."""
        import huggingface_hub

        if (listing := self._cached.listing(commit)) is None:
            ask = huggingface_hub.list_repo_files
            listing = {*ask(self._name, revision=commit, token=self._hub.token)}
        self._cached.store(revision, commit, listing)
        return listing

    def _download(self, files: Sequence[str], commit: str, listing: set[str]) -> None:
        """Downloads on this thread, so that Ctrl-C stops it. `snapshot_download` would not stop."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import tqdm

        present, cache, token = [f for f in files if f in listing], self._hub.cache, self._hub.token
        with tqdm(present, "Fetching files", disable=not present) as bar:  # type: ignore[no-untyped-call]
            for file in bar:
                hf_hub_download(self._name, file, revision=commit, cache_dir=cache, token=token)

    @contextmanager
    def _hub_errors(self, revision: str | None, cached: Path | None = None) -> Iterator[None]:
        """Turns every failure into a `ModelError` of one line."""
        from huggingface_hub import constants, errors

        constants.HF_HUB_DISABLE_TELEMETRY = True
        name = brief(self._name, 200)
        try:
            yield
        except Exception as error:  # the Hub's client lets its HTTP library's own errors through
            cause = " ".join(str(error).split())
            if isinstance(token := self._hub.token, str):
                cause = cause.replace(token.strip(), "<token>")
            cause = cause[:300]
            if cached:
                message = (
                    f"The cache may lack files of {name} that affect answers. Start once with "
                    f"access to the Hub, or give the folder {cached} to use it as it is. "
                    f"Asking the Hub failed: {cause}"
                )
            elif isinstance(error, errors.GatedRepoError):
                message = f"{name} is gated. Accept its terms on huggingface.co, and set HF_TOKEN."
            elif isinstance(error, errors.RevisionNotFoundError):
                message = f"{name} has no revision {brief(revision)}."
            elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
                message = (
                    f"{name} is neither a path nor a model on the Hub. If private, set HF_TOKEN."
                )
            else:
                message = f"There is no path {name}, and downloading it failed: {cause}"
            raise ModelError(message) from error
