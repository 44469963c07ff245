"""Downloads from ModelScope."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from modelscope_hub import HubApi, HubConfig, ProgressCallback, _download, errors

from ascend_ray.checkpoint.hubs import Hub, recall, remember
from ascend_ray.errors import UserError

# Otherwise the library draws its own bars, and logs each download and each failure that we report.
vars(_download)["tqdm"] = partial(vars(_download)["tqdm"], disable=True)
_download.logger.addFilter(lambda record: record.levelno not in (logging.INFO, logging.ERROR))


class ModelScope(Hub):
    """Its cache keeps a folder per branch, not per commit, so files are pinned by the checksums of one listing."""

    title, token_variable, endpoint_variable = "ModelScope", "MODELSCOPE_API_TOKEN", "MODELSCOPE_ENDPOINT"
    gated_error = errors.PermissionDeniedError

    def __init__(self, name: str, revision: str | None, cache: Path | None) -> None:
        # Otherwise the library asks the cloud's metadata service for its region.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        self._name, self._revision = name, revision or "master"
        self._api = HubApi(config := HubConfig())
        self._cache = (cache or config.cache_dir).absolute()
        self.folder = cached_folder(name, revision, self._cache)
        self._checksums = self.folder / ".checksums"  # or the library would hash every cached file at each start
        try:
            listing = self._list(partial(self._api.list_repo_files, name, "model", revision=self._revision))
        except Exception as error:
            self._use_cache(error)
            return
        self.files = self._listed = {file.path: file for file in listing if file.type != "tree"}
        if not self.files:
            raise UserError(f"{name!r} has no files at revision {self._revision!r} on ModelScope. Check --revision.")
        for record in self._checksums.glob("*"):  # a file that the branch has dropped must not be loaded
            if record.is_file() and record.name not in self.files:
                with suppress(OSError):
                    (self.folder / record.name).unlink()

    def _is_cached(self, name: str) -> bool:
        listed = None if self.unlisted else self._listed.get(name)
        return super()._is_cached(name) and (not listed or recall(self._checksums / name) == listed.sha256)

    def _size(self, name: str) -> int:
        if self.unlisted:
            raise ConnectionError
        return self._listed[name].size

    def _download(self, names: Sequence[str], advance: Callable[[int], None]) -> None:
        class Meter(ProgressCallback):
            def update(self, size: int) -> None:
                advance(size)

        files = [self._listed[name] for name in names]
        try:
            self._api.download_repo(
                self._name,
                "model",
                revision=self._revision,
                cache_dir=self._cache,
                local_dir=self.folder,
                file_list=[{"path": file.path, "size": file.size, "sha256": file.sha256} for file in files],
                progress_callbacks=[Meter],
            )
        except errors.FileDownloadError as error:
            name = min(error.failed_files)
            raise self._explain(error.failed_files[name], name) from None
        for file in files:
            remember(self._checksums / file.path, file.sha256 or "")


def cached_folder(name: str, revision: str | None, cache: Path | None) -> Path:
    """Where the library keeps that revision, or would."""
    root: Path = (cache or HubConfig().cache_dir).absolute()
    folder = root / "models" / name.replace("/", "--") / "snapshots" / (revision or "master")
    # Earlier releases of the library kept only master, elsewhere.
    earlier = (root / parent / name.replace(".", "___") for parent in ("models", "hub/models"))
    return next((each for each in earlier if (revision or "master") == "master" and each.is_dir()), folder)
