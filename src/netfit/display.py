"""What lets a result be printed, shown in a notebook and saved as a page."""

from __future__ import annotations

import html
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar


class Displayable(ABC):
    """Base of every result. Reports are built on results, so `netfit/__init__.py` supplies the two renderers."""

    render_text: ClassVar[Callable[[Any], str]]
    render_page: ClassVar[Callable[[Any], str]]

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The result as JSON holds it, with sizes in bytes."""

    def __str__(self) -> str:
        return self.render_text()

    def to_html(self) -> str:
        """The report as one page that works offline."""
        return self.render_page()

    def _repr_html_(self) -> str:
        page = html.escape(self.to_html())
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:720px;border:0" srcdoc="{page}"></iframe>'
