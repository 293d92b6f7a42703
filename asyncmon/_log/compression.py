"""Compressing a finished part of a log, while others may read or delete it."""

import gzip
import os
from pathlib import Path

from asyncmon._log.parts import GZIP_START, forms_of

_LEVEL = 1  # the fastest; the usual one takes five times as long, to save 3%


def compress(log: Path, number: int) -> bool:
    """Gzip a part. False if there is no plain one. After an `OSError` it is still whole.

    Wherever a kill lands, just one visible file has its lines, so `zcat -f` counts none twice
    either. For that it is compressed under its plain name first. Readers go by the content.
    """
    plain, compressed = forms_of(log, number)
    # Without ".jsonl", as DuckDB's globs take hidden files too.
    draft = log.with_name(f".{log.stem}-{os.getpid()}.compressing")
    try:
        text = plain.read_bytes()  # in one go, as each piece would wait for the GIL anew
        if not text.startswith(GZIP_START):
            _write_compressed(draft, text)
            plain.stat()  # or a part that has been deleted meanwhile would come back
            draft.replace(plain)
        plain.replace(compressed)
    except FileNotFoundError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def _write_compressed(path: Path, text: bytes) -> None:
    with path.open("wb") as file:  # first, so that it goes with a folder that is cleared
        file.write(gzip.compress(text, _LEVEL, mtime=0))
        file.flush()
        os.fsync(file.fileno())  # or a power cut could take lines that had long been safe
