"""Places that hold a model's files. Hub libraries are imported on use, so that a local folder costs nothing.

Files are downloaded one at a time on the calling thread, where Ctrl-C interrupts them at once.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ascend_ray.console import log, progress
from ascend_ray.errors import UserError

_T = TypeVar("_T")

_TIMEOUT_S = 20.0
_TIMEOUT_WITH_CACHE_S = 3.0
# The hub's own refusals have classes of their own. A mirror that lacks a route or a file answers with one of these.
_NO_LISTING_ERRORS = ("HfHubHTTPError", "BadRequestError", "JSONDecodeError", "LookupError")
_NO_FILE_ERRORS = ("HfHubHTTPError", "RemoteEntryNotFoundError")


class Repository(ABC):
    folder: Path
    files: Collection[str]
    unlisted: UserError | None = None  # why `files` holds only what happens to be cached

    @abstractmethod
    def fetch(self, names: Sequence[str]) -> None:
        """Bring these files into `folder`."""


class LocalFolder(Repository):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = {path.name for path in folder.iterdir() if path.is_file()}

    def fetch(self, names: Sequence[str]) -> None:
        pass


class _Hub(Repository):
    """One revision of a repository, in the cache that the hub's own library keeps."""

    title: str
    token_variable: str
    endpoint_variable: str

    def __init__(self, name: str, revision: str) -> None:
        self._name, self._revision = name, revision

    def fetch(self, names: Sequence[str]) -> None:
        sizes = {}
        for name in names:
            if not self._is_cached(name):
                with self._explained(name):
                    sizes[name] = self._size(name)
        with progress(f"Downloading {self._name}", sum(sizes.values()), in_bytes=True, show=bool(sizes)) as advance:
            for name in sizes:
                with self._explained(name):
                    self._download(name, advance)

    @abstractmethod
    def _is_cached(self, name: str) -> bool: ...

    @abstractmethod
    def _size(self, name: str) -> int: ...

    @abstractmethod
    def _download(self, name: str, advance: Callable[[int], None]) -> None: ...

    def _use_cache(self, error: Exception, *, warn: bool = True) -> None:
        """Go on without a listing, if anything is cached."""
        self.files = {path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()}
        self.unlisted = self._explain(error)
        if not self.files:
            raise self.unlisted from None
        if warn:
            log.warning("Using the cached copy of %s: %s gave no listing (%s).", self._name, self.title, _cause(error))

    @contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the libraries and their transports share no base class
            raise self._explain(error, file) from None

    def _explain(self, error: Exception, file: str | None = None) -> UserError:
        name, hub, kind, status = repr(self._name), self.title, type(error).__name__, _status(error)
        subject = f"{file!r} of {name}" if file else name
        log_in = f"set {self.token_variable} to the token of an account that has access"
        if kind == "OfflineModeIsEnabled":
            return UserError(
                f"{subject} is not fully cached, and HF_HUB_OFFLINE is set. Unset it, or name a local folder."
            )
        if kind == "HFValidationError":
            return UserError(f"{name} is neither a folder nor a valid {hub} id. Check the spelling.")
        if kind == "RevisionNotFoundError":
            return UserError(f"{name} has no revision {self._revision!r}. Give --revision a branch, tag or commit.")
        if kind in ("GatedRepoError", "PermissionDeniedError"):
            return UserError(f"{name} is gated. Ask for access on its {hub} page, and {log_in}.")
        if file and (status == 404 or kind == "KeyError"):
            return UserError(f"{subject} is missing from {hub}. Try another --revision.")
        if status in (401, 403, 404) and not file:
            return UserError(
                f"{name} is neither a folder nor a model on {hub} with revision {self._revision!r} (HTTP {status}). "
                f"Check the spelling; if it is private, {log_in}."
            )
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return UserError(
                f"Cannot save {subject} in {self.folder}: {error.strerror}. Choose another --download-dir."
            )
        return UserError(
            f"{subject} is not fully cached and cannot be downloaded from {hub} ({_cause(error)}). "
            f"Check the network, set {self.endpoint_variable} to a mirror, or name a local folder."
        )


class HuggingFace(_Hub):
    """Pinned to the commit that the revision named when it was listed."""

    title, token_variable, endpoint_variable = "Hugging Face", "HF_TOKEN", "HF_ENDPOINT"

    def __init__(self, name: str, revision: str | None, cache: Path | None, usual_names: Sequence[str]) -> None:
        from huggingface_hub import HfApi, constants

        super().__init__(name, revision or "main")
        self._cache = (cache or Path(constants.HF_HUB_CACHE)).expanduser().resolve()
        self._storage = self._cache / f"models--{name.replace('/', '--')}"
        self._sizes: dict[str, int | None] = {}
        ref = self._storage / "refs" / self._revision
        self._pin(_read(ref) or self._revision)
        timeout = _TIMEOUT_WITH_CACHE_S if self.folder.is_dir() else _TIMEOUT_S
        try:
            info = _within(timeout, partial(HfApi().model_info, name, revision=revision, files_metadata=True))
            self._sizes = {file.rfilename: file.size for file in info.siblings or ()}
            if not (info.sha and self._sizes):
                raise LookupError
            self._pin(info.sha)
        except Exception as error:
            saved = _read(self._listing) if self.folder.is_dir() else None
            if saved or type(error).__name__ not in _NO_LISTING_ERRORS:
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
        # With the listing, a later start without a network can tell a whole cache from an interrupted one.
        _remember(self._listing, "\n".join(self.files))
        if self._commit != self._revision:
            _remember(ref, self._commit)

    def _pin(self, commit: str) -> None:
        if commit != self._revision and not commit.isalnum():
            raise ValueError("not a commit hash")
        self._commit = commit
        self.folder = self._storage / "snapshots" / commit
        self._listing = self._storage / "listings" / commit

    def _probe(self, names: Sequence[str]) -> None:
        """List the files by asking for each one."""
        self._sizes, revision = {}, self._revision
        for name in names:
            try:
                found = self._head(name, revision)
            except Exception as error:
                absent = _status(error) in (403, 404) and type(error).__name__ in _NO_FILE_ERRORS
                if not absent or (name == names[-1] and not self._sizes):
                    raise
            else:
                self._pin(revision := found.commit_hash or "")
                self._sizes[name] = found.size
        log.warning("%s cannot be listed, so only files with the usual names are downloaded.", self._name)

    def _head(self, name: str, revision: str) -> Any:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        return get_hf_file_metadata(hf_hub_url(self._name, name, revision=revision), timeout=_TIMEOUT_S)

    def _is_cached(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def _size(self, name: str) -> int:
        return self._sizes.get(name) or self._head(name, self._commit).size or 0

    def _download(self, name: str, advance: Callable[[int], None]) -> None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import tqdm

        class Meter(tqdm):
            def __init__(self, **_: Any) -> None:
                super().__init__(disable=True)

            update = staticmethod(advance)
            # Xet reports network bytes as well as file bytes, through `update` unless these two exist.
            update_transfer = set_transfer_postfix_str = staticmethod(lambda *_, **__: None)

        hf_hub_download(self._name, name, revision=self._commit, cache_dir=self._cache, tqdm_class=Meter)


class ModelScope(_Hub):
    """Its cache keeps a folder per branch, not per commit, so files are pinned by the checksums of one listing."""

    title, token_variable, endpoint_variable = "ModelScope", "MODELSCOPE_API_TOKEN", "MODELSCOPE_ENDPOINT"

    def __init__(self, name: str, revision: str | None, cache: Path | None) -> None:
        super().__init__(name, revision or "master")
        try:
            from modelscope_hub import HubApi, HubConfig, _download
        except ImportError:
            raise UserError('ModelScope support is not installed. Run: pip install ".[modelscope]"') from None
        # Otherwise the library asks the cloud's metadata service for its region, and always draws its own bars.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        vars(_download)["tqdm"] = partial(vars(_download)["tqdm"], disable=True)

        config = HubConfig()
        self._api = HubApi(config)
        self._cache = (cache or config.cache_dir).absolute()
        self.folder = self._cache / "models" / name.replace("/", "--") / "snapshots" / self._revision
        if self._revision == "master":  # earlier releases of the library kept only that, elsewhere
            earlier = (self._cache / parent / name.replace(".", "___") for parent in ("models", "hub/models"))
            self.folder = next((folder for folder in earlier if folder.is_dir()), self.folder)
        self._checksums = self.folder / ".checksums"
        self._listed: dict[str, Any] = {}
        timeout = _TIMEOUT_WITH_CACHE_S if self.folder.is_dir() else _TIMEOUT_S
        try:
            listing = _within(timeout, partial(self._api.list_repo_files, name, "model", revision=self._revision))
        except Exception as error:
            self._use_cache(error)
            return
        self._listed = {file.path: file for file in listing if file.type != "tree"}
        self.files = self._listed.keys()
        if not self.files:
            raise UserError(f"{name!r} has no files at revision {self._revision!r} on ModelScope. Check --revision.")
        for record in self._checksums.glob("*"):  # a file that the branch has dropped must not be loaded
            if record.is_file() and record.name not in self.files:
                with suppress(OSError):
                    (self.folder / record.name).unlink()

    def _is_cached(self, name: str) -> bool:
        listed = self._listed.get(name)
        return (self.folder / name).is_file() and (not listed or _read(self._checksums / name) == listed.sha256)

    def _size(self, name: str) -> int:
        if not self._listed:
            raise ConnectionError
        return int(self._listed[name].size)

    def _download(self, name: str, advance: Callable[[int], None]) -> None:
        from modelscope_hub import ProgressCallback

        class Meter(ProgressCallback):
            def update(self, size: int) -> None:
                advance(size)

        listed = self._listed[name]
        self._api.downloader.download_file(
            self._name,
            "model",
            name,
            revision=self._revision,
            cache_dir=self._cache,
            local_dir=self.folder,
            expected_sha256=listed.sha256,
            file_size=listed.size,
            progress_callbacks=[Meter],
        )
        _remember(self._checksums / name, listed.sha256 or "")


def _within(seconds: float, call: Callable[[], _T]) -> _T:
    """One deadline for name look-up, connection and retries, which the libraries' own timeouts do not give."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)


def _status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", error), "status_code", None) or _status(error.__cause__)


def _cause(error: Exception) -> str:
    """Never the message, which can quote a token or a signed address."""
    return f"HTTP {status}" if (status := _status(error)) else type(error.__cause__ or error).__name__


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return None


def _remember(path: Path, text: str) -> None:
    """Write atomically, since replicas start together, and only if possible, since a cache may be read-only."""
    if _read(path) != text:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
            draft.write_text(text)
            draft.replace(path)
