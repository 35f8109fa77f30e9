"""Finds a model's folder, downloading it the first time.

A model that is in the cache is used without asking the Hub. Start-up then needs no network, and a
push to the repository cannot change a server's answers behind its back.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from samebit.errors import ConfigError, ModelError, brief
from samebit.loading.checkpoint import INDEX_FILE, shard_names

logger = logging.getLogger(__name__)

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
)


class ModelSource:
    """A folder or a Hub id. The weights come last, so that a refusal costs no gigabytes."""

    def __init__(
        self, name: str, revision: str | None = None, files: Sequence[str] = SMALL_FILES
    ) -> None:
        if not name.isprintable() and not os.path.isdir(name):
            raise ModelError(f"{brief(name, 200)} is neither a folder nor a Hub id.")
        self._name, local = name, os.path.expanduser(name)
        self._is_local = os.path.isdir(local)
        if self._is_local and revision is not None:
            raise ConfigError(f"--revision applies to a Hub id, and {brief(name)} is a folder.")
        if not self._is_local and (name.startswith((".", "/", "~")) or os.path.isfile(name)):
            raise ModelError(f"{brief(name, 200)} is not a folder. Give the one with {files[0]}.")
        self.folder = Path(local) if self._is_local else self._snapshot([*files], revision)

    def fetch_weights(self) -> None:
        shards = shard_names(self.folder)
        if not self._is_local and not all((self.folder / shard).exists() for shard in shards):
            logger.info("Downloading the weights of %s.", self._name)
            self._download(shards, revision=self.folder.name)  # a snapshot is named for its commit

    def _snapshot(self, files: list[str], revision: str | None) -> Path:
        """Another program may have cached some of the files. Those that it left would be missed."""
        import huggingface_hub as hub  # slow, and a folder needs none of it
        from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

        with suppress(LocalEntryNotFoundError, HFValidationError):
            # This raises if the cache has the repository's listing and lacks a file that is in it.
            cached = Path(
                hub.snapshot_download(
                    self._name, revision=revision, allow_patterns=files, local_files_only=True
                )
            )
            with suppress(hub.errors.CachedRepoTreeNotFoundError):
                hub.get_cached_repo_tree(self._name, revision=cached.name)
                return cached
            if all(hub.try_to_load_from_cache(self._name, f, revision=cached.name) for f in files):
                return cached  # each is there, or is known not to exist
            if hub.constants.HF_HUB_OFFLINE:
                logger.warning(
                    "Offline, and the cache cannot show that it has all of %s.", self._name
                )
                return cached
            revision = cached.name
        return self._download(files, revision)

    def _download(self, files: list[str], revision: str | None) -> Path:
        from huggingface_hub import constants, errors, snapshot_download

        constants.HF_HUB_DISABLE_TELEMETRY = True
        name = brief(self._name, 200)
        try:
            return Path(snapshot_download(self._name, revision=revision, allow_patterns=files))
        except errors.GatedRepoError as error:
            remedy = "Accept its terms on huggingface.co, and set HF_TOKEN."
            raise ModelError(f"{name} is gated. {remedy}") from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{name} has no revision {brief(revision)}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(
                f"{name} is neither a folder nor a model on the Hub. If private, set HF_TOKEN."
            ) from error
        except Exception as error:  # the Hub's client lets its HTTP library's own errors through
            cause = " ".join(str(error).split())[:300]
            raise ModelError(f"{name} is no folder, and downloading it failed: {cause}") from error
