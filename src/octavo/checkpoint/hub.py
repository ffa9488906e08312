"""Requests to the Hugging Face Hub. Each uses the client's own retries after a rate limit or a server error.

The client is imported late, because `plan` on a local config must answer within a second.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from octavo.errors import OctavoError, from_os_error, summary

PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class HubFile:
    size: int
    sha256: str | None  # The Hub gives it only for large files.


class AbsentError(OctavoError):
    """The repository exists, and does not have the file."""


def download(repo: str, revision: str | None, names: Iterable[str]) -> list[Path]:
    """The files' paths in the cache. A file that is cached needs no connection."""
    from huggingface_hub import hf_hub_download, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import tqdm

    class TransientBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "leave": False})

    def download_one(name: str) -> Path:
        attempt = partial(hf_hub_download, repo, name, revision=revision, tqdm_class=TransientBar)
        try:
            return Path(str(attempt()))
        except HfHubHTTPError as error:
            if error.response.status_code < 500:
                raise
        # The client does not retry a transfer after a server error, so wait it out with a request that does retry.
        _get(hf_hub_url(repo, name, revision=revision), {"Range": "bytes=0-0"})
        return Path(str(attempt()))

    with _explained(repo, revision), ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        return list(pool.map(download_one, names))


def list_files(repo: str, commit: str) -> dict[str, HubFile]:
    return describe(repo, commit)[1]


def describe(repo: str, revision: str | None) -> tuple[str, dict[str, HubFile]]:
    """The revision's commit, and its files."""
    from huggingface_hub import constants

    # This is the request of `HfApi.model_info`, which does not retry.
    with _explained(repo, revision):
        path = f"{repo}/revision/{quote(revision or 'main', safe='')}"
        reply = _get(f"{constants.ENDPOINT}/api/models/{path}?blobs=true", {}).json()
        return reply["sha"], {
            file["rfilename"]: HubFile(file.get("size") or 0, (file.get("lfs") or {}).get("sha256"))
            for file in reply["siblings"]
        }


def snapshot_folder(repo: str, revision: str | None) -> Path:
    """Where the cache keeps the revision's files, if it has any."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    ref = root / "refs" / (revision or "main")
    return root / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision or "main")


def read_start(repo: str, commit: str, name: str, count: int) -> bytes:
    """The first `count` bytes of a file, without downloading the rest."""
    return read_range(repo, commit, name, 0, count)


def read_range(repo: str, commit: str, name: str, start: int, count: int) -> bytes:
    from huggingface_hub import hf_hub_url

    with _explained(repo, commit):
        reply = _get(hf_hub_url(repo, name, revision=commit), {"Range": f"bytes={start}-{start + count - 1}"})
        return reply.content[0 if reply.status_code == 206 else start :][:count]


def _get(url: str, headers: dict[str, str]) -> Any:
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    # A failed connection is not retried, so that a machine without a network falls back on its cache at once.
    reply = http_backoff("GET", url, headers=build_hf_headers() | headers, retry_on_exceptions=())
    hf_raise_for_status(reply)
    return reply


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    """Turn the client's errors into ones that give the remedy."""
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError:
        raise OctavoError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then log in with `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise OctavoError(f"{repo} has no revision {revision!r}. Give a branch, tag or commit that it has.") from None
    except errors.RepositoryNotFoundError:
        raise OctavoError(
            f"{repo} is neither a folder nor a model on the Hub. Check the spelling; for a private model, log in with "
            "`hf auth login`."
        ) from None
    except errors.RemoteEntryNotFoundError as error:
        name = error.response.url.path.rpartition("/")[2]
        raise AbsentError(f"{repo} has no {name}. Give a complete model in the Hugging Face layout.") from None
    except Exception as error:  # The client passes on its HTTP library's errors, which share no base class.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise from_os_error(error) from None
        if constants.HF_HUB_OFFLINE:
            raise OctavoError(
                f"{repo} is not a folder, the cache does not hold all of it, and HF_HUB_OFFLINE is set. Check the "
                "name, or unset that variable to download it."
            ) from None
        raise OctavoError(
            f"{repo} is not a folder, and could not be downloaded ({summary(error.__cause__ or error)}). Check the "
            "name, your access to it and the connection, then run again."
        ) from None
