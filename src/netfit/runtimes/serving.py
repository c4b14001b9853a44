"""Requests that run at once in one process, and worker processes side by side."""

from __future__ import annotations


def shares(count: int, most: int) -> list[int]:
    """`count` split as evenly as can be into at most `most` parts, none of them empty."""
    parts = min(count, most)
    return [(count + part) // parts for part in range(parts)]
