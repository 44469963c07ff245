"""Downloads from the Hugging Face hub and its mirrors."""

import atexit
import glob
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, thread
from contextlib import suppress
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import huggingface_hub as hf
import psutil
from huggingface_hub import constants, errors
from huggingface_hub.utils._xet import abort_xet_session
from huggingface_hub.utils.tqdm import tqdm

from ascend_ray.checkpoint.hubs import TIMEOUT_S, Hub, in_background, recall, remember
from ascend_ray.console import log
from ascend_ray.errors import UserError

_REFUSALS = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
_NO_LISTING = (errors.HfHubHTTPError, JSONDecodeError, LookupError)  # how a mirror answers a route that it lacks


class HuggingFace(Hub):
    """Pinned to the commit that the revision named when it was listed."""

    title, token_variable, endpoint_variable = "Hugging Face", "HF_TOKEN", "HF_ENDPOINT"
    gated_error = errors.GatedRepoError

    def __init__(self, name: str, revision: str | None, cache: Path | None, usual_names: Sequence[str]) -> None:
        self._name, self._revision = name, revision or "main"
        self._cache = (cache or Path(constants.HF_HUB_CACHE)).expanduser().resolve()
        self._sizes: dict[str, int | None] = {}
        self._note_commit: Callable[[], object] | None = None
        self._pin(self._revision)
        api = hf.HfApi()
        resolve = partial(api.resolve_revision, name, revision=revision, cache_dir=self._cache)
        try:
            with suppress(errors.RevisionResolutionError):
                self._pin(resolve(local_files_only=True).resolved)
            info = self._list(partial(api.model_info, name, revision=revision, files_metadata=True))
            if not (info.sha and info.siblings):
                raise LookupError
            if info.sha != self.folder.name:
                self._note_commit = partial(self._list, resolve)
            had_whole_copy = self._can_serve_from_cache()
            self._pin(info.sha)
            self._note_commit_if(not had_whole_copy or self._can_serve_from_cache())
            self._sizes = {file.rfilename: file.size for file in info.siblings}
        except Exception as error:
            saved = recall(self._listing) if self.folder.is_dir() else None
            if saved or isinstance(error, _REFUSALS) or not isinstance(error, _NO_LISTING):
                self._use_cache(error, warn=not constants.is_offline_mode())
                if saved:
                    self.files, self.unlisted = saved.splitlines(), None
                return
            try:
                self._probe(usual_names)
            except Exception as probe_error:
                self._use_cache(probe_error)
                return
        self.files = self._sizes.keys()
        # Tells a whole cache from an interrupted one later. The library keeps no listing for some mirrors.
        remember(self._listing, "\n".join(self.files))

    def fetch(self, names: Sequence[str]) -> None:
        super().fetch(names)
        with suppress(Exception):  # the next start tries again
            self._note_commit_if(self._can_serve_from_cache())

    def _note_commit_if(self, is_best_copy: bool) -> None:
        """A start without a network takes the commit that the library has noted, so a whole copy keeps its place."""
        if self._note_commit and is_best_copy:
            self._note_commit()
            self._note_commit = None

    def _pin(self, commit: str) -> None:
        if commit != self._revision and not commit.isalnum():
            raise ValueError("not a commit hash")
        storage = self._cache / f"models--{self._name.replace('/', '--')}"
        self._commit = commit
        self.folder, self._listing = storage / "snapshots" / commit, storage / "listings" / commit

    def _probe(self, names: Sequence[str]) -> None:
        """List the files by asking for each one."""
        revision = self._revision
        for name in names:
            try:
                found = self._head(name, revision)
            except errors.HfHubHTTPError as error:
                absent = error.response.status_code in (403, 404) and not isinstance(error, _REFUSALS)
                if not absent or (name == names[-1] and not self._sizes):
                    raise
            else:
                self._pin(revision := found.commit_hash or "")
                self._sizes[name] = found.size
        # A download by the revision's name has the library note its commit.
        self._download_file(next(iter(self._sizes)), self._revision, _meter(lambda _: None))
        log.warning("%s cannot be listed, so only files with the usual names are downloaded.", self._name)

    def _head(self, name: str, revision: str) -> hf.HfFileMetadata:
        return hf.get_hf_file_metadata(hf.hf_hub_url(self._name, name, revision=revision), timeout=TIMEOUT_S)

    def _size(self, name: str) -> int:
        return self._sizes.get(name) or self._head(name, self._commit).size or 0

    def _download(self, names: Sequence[str], advance: Callable[[int], None]) -> None:
        interrupted = threading.Event()

        def advance_or_stop(size: int) -> None:
            if interrupted.is_set():
                raise CancelledError
            advance(size)

        try:
            in_background(partial(self._download_all, names, _meter(advance_or_stop))).result()
        except KeyboardInterrupt:
            interrupted.set()
            self._abandon_downloads()
            raise

    def _download_all(self, names: Sequence[str], meter: type[tqdm]) -> None:
        patterns = [glob.escape(name) for name in names]
        with suppress(errors.EntryNotFoundError, *_NO_LISTING):
            hf.snapshot_download(
                self._name, revision=self._commit, cache_dir=self._cache, allow_patterns=patterns, tqdm_class=meter
            )
        # Left over are the files of a mirror that lists no tree, and any that was refused, whose error now names it.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(self._download_file, revision=self._commit, meter=meter), names))

    def _download_file(self, name: str, revision: str, meter: type[tqdm]) -> None:
        with self._explained(name):
            hf.hf_hub_download(self._name, name, revision=revision, cache_dir=self._cache, tqdm_class=meter)

    def _abandon_downloads(self) -> None:
        """Ctrl-C does not reach the library's threads, and Python would wait for them at exit."""
        abort_xet_session()
        atexit.register(hf.logging.set_verbosity_error)  # or they announce a retry as their sockets close
        for worker in threading.enumerate():
            if worker.daemon:
                thread._threads_queues.pop(worker, None)  # type: ignore[attr-defined]
        for file in psutil.Process().open_files():  # the library never returns to a partial file
            if file.path.endswith(".incomplete") and Path(file.path).is_relative_to(self._cache):
                Path(file.path).unlink(missing_ok=True)

    def _explain(self, error: BaseException, file: str | None = None) -> UserError:
        name = repr(self._name)
        match error:
            case errors.OfflineModeIsEnabled():
                subject = f"{file!r} of {name}" if file else name
                return UserError(
                    f"{subject} is not fully cached, and HF_HUB_OFFLINE is set. Unset it, or name a local folder."
                )
            case errors.HFValidationError():
                return UserError(f"{name} is neither a folder nor a valid {self.title} id. Check the spelling.")
            case errors.RevisionNotFoundError():
                return UserError(f"{name} has no revision {self._revision!r}. Give --revision a branch, tag or commit.")
        return super()._explain(error, file)


def cached_folder(name: str, revision: str | None, cache: Path | None) -> Path | None:
    with suppress(OSError, errors.HFValidationError):
        if isinstance(found := hf.try_to_load_from_cache(name, "config.json", cache, revision), str):
            return Path(found).parent
    return None


def _meter(advance: Callable[[int], None]) -> type[tqdm]:
    """Of the library's three bars, for files, bytes received and bytes written, pass on the last and draw none."""

    class Meter(tqdm):
        def __init__(self, *, unit: str = "", name: str | None = None, **_: Any) -> None:
            super().__init__(disable=True)
            self._counts = unit == "B" and not (name or "").endswith(".transfer")

        def update(self, n: float | None = 1) -> None:
            if self._counts:
                advance(int(n or 0))

    return Meter
