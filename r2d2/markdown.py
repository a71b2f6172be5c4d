"""Markdown that also reads well in a terminal."""

from collections.abc import Sequence


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. Cells are not escaped."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    grid = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in grid)
