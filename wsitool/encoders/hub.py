"""Fetching a model's files from the Hugging Face hub, or from its cache."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants, errors, snapshot_download

from wsitool.errors import DownloadError, SetupError, UsageError, WsitoolError

log = logging.getLogger(__name__)

CONFIG_FILE, PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"
# Weight file patterns, in order of preference. The * matches a suffix such as -00001-of-00002.
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


def find_weight_files(directory: Path) -> list[Path]:
    return next(filter(None, (sorted(directory.glob(pattern)) for pattern in WEIGHT_PATTERNS)), [])


class RepositoryLayout(NamedTuple):
    """The files that a repository needs for one kind of model."""

    patterns: Sequence[list[str]]  # alternative sets of files; the first complete one is used
    is_complete: Callable[[Path], bool]
    description: str
    flag: str  # the option that takes a local copy


def has_weights(directory: Path) -> bool:
    """Return whether `directory` has the configuration and every shard of the weights."""
    weights = find_weight_files(directory)
    shard_count_match = re.search(r"-of-(\d+)\.", weights[0].name) if weights else None
    if shard_count_match and (
        len(weights) < int(shard_count_match[1]) or not any(directory.glob("*.index.json"))
    ):
        return False
    return bool(weights) and (directory / CONFIG_FILE).exists()


def has_weights_and_preprocessing(directory: Path) -> bool:
    """Return whether `directory` has the weights and a preprocessing configuration.

    timm stores the preprocessing in CONFIG_FILE, and transformers in PREPROCESSOR_FILE.
    """
    return has_weights(directory) and (
        (directory / PREPROCESSOR_FILE).exists()
        or "architecture" in read_json(directory / CONFIG_FILE)
    )


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


ENCODER_LAYOUT = RepositoryLayout(
    [[CONFIG_FILE, PREPROCESSOR_FILE, glob, f"{glob}.index.json"] for glob in WEIGHT_PATTERNS],
    has_weights_and_preprocessing,
    f"timm model, nor a transformers model with its {PREPROCESSOR_FILE}",
    "--encoder-weights",
)
# For an encoder whose preprocessing is in the registry or in a recipe.
WEIGHTS_LAYOUT = ENCODER_LAYOUT._replace(
    is_complete=has_weights, description=f"{CONFIG_FILE} with timm or transformers weights"
)


def make_file_layout(name: str) -> RepositoryLayout:
    """Return the layout of a repository of which only the file `name` is needed."""
    return ENCODER_LAYOUT._replace(
        patterns=[[name]], is_complete=lambda path: (path / name).exists(), description=name
    )


def fetch_snapshot(hub_id: str, revision: str | None, layout: RepositoryLayout) -> Path:
    """Return the directory of a model's snapshot, whose name is the commit hash.

    The cache is tried first, so that this works offline, and so that an upstream update cannot
    change the results halfway through a cohort.
    """
    url = f"https://huggingface.co/{hub_id}"
    hint = f"point {layout.flag} at a local copy"
    # Validate `revision`, because the hub's cache uses it as a path.
    if revision is not None and not re.fullmatch(r"\w+([./-]\w+)*", revision):
        raise SetupError(f"{revision!r} is not a branch, tag or commit of {hub_id}")
    try:
        directory = _download_snapshot(hub_id, revision, layout, cache_only=True)
        if directory is None:
            log.info("downloading %s", hub_id)
            # Cap the timeout: some proxies' documentation recommends a value that sockets reject.
            constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
            directory = _download_snapshot(hub_id, revision, layout, cache_only=False)
    except WsitoolError:
        raise
    except errors.HFValidationError as error:
        raise UsageError(f"{hub_id!r} is neither a model directory nor a hub id") from error
    except errors.GatedRepoError as error:
        raise DownloadError(
            f"{hub_id} is gated: ask for access at {url}, then run `hf auth login` or set "
            f"HF_TOKEN; or {hint}"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise SetupError(
            f"the hub has no model {hub_id}, or it is private: check the name, or run "
            "`hf auth login`"
        ) from error
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        cause = re.sub(r"(: None)?\.?$", "", cause)  # "None" is a missing HTTP reason phrase
        raise DownloadError(
            f"{hub_id} is not cached and cannot be downloaded ({cause}); get it from {url} on "
            f"another machine and {hint}"
        ) from error
    if directory is None:
        raise SetupError(f"{url} has no {layout.description}")
    return directory


def _download_snapshot(
    hub_id: str, revision: str | None, layout: RepositoryLayout, cache_only: bool
) -> Path | None:
    for patterns in layout.patterns:
        try:
            directory = snapshot_download(
                hub_id, revision=revision, allow_patterns=patterns, local_files_only=cache_only
            )
        except errors.LocalEntryNotFoundError:
            if cache_only:
                continue
            raise
        if layout.is_complete(Path(directory)):
            return Path(directory)
    return None
