"""Search files for ids, as a recipient of those files could."""

import hashlib
import json
from pathlib import Path

import polars as pl


def read_searchable_text(path):
    """Return the file's text in lower case. Parquet is compressed, so its values are decoded."""
    text = Path(path).read_bytes().decode("latin-1")
    if Path(path).suffix == ".parquet":
        text += repr(pl.read_parquet(path).rows())
    return text.lower()


def list_unkeyed_digests(value):
    """Return prefixes of the hashes of `value` that anyone can compute."""
    spellings = {value, value.lower(), value.upper()}
    texts = [text for item in spellings for text in (item, json.dumps(item), json.dumps([item]))]
    return [hashlib.sha256(text.encode()).hexdigest()[:8] for text in texts]


def find_secrets(paths, secrets):
    """Return the `secrets` that occur in `paths`, in any letter case or as an unkeyed hash."""
    text = "\n".join(map(read_searchable_text, paths))
    return {
        secret
        for secret in secrets
        if any(form in text for form in (secret.lower(), *list_unkeyed_digests(secret)))
    }


def read_cohort_ids(labels_path):
    labels = pl.read_csv(labels_path, infer_schema=False)
    return {*labels["slide_id"], *labels["patient_id"]}
