"""TRANSITION: import these from netfit.text."""

from netfit.text import GZIP_MAGIC, LINE_END, TextFile, read_text, unreadable, with_lf

__all__ = ["GZIP_MAGIC", "LINE_END", "TextFile", "read_text", "unreadable", "with_lf"]
