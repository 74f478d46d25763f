"""Building blocks of LaTeX tables. They need only the `booktabs` package."""

import textwrap
from collections.abc import Sequence

_ESCAPES = str.maketrans(
    dict.fromkeys(map(chr, range(32)), " ")
    | {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "≤": r"$\leq$"}
    | {"†": r"$\dagger$", "‡": r"$\ddagger$"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # at the start of a row these would be read as arguments of \\
)


def escape_text(text: str) -> str:
    """Return LaTeX that typesets `text` literally."""
    return text.translate(_ESCAPES)


def wrap_text(text: str, line_length: int, alignment: str = "l") -> str:
    """Return a table cell with `text` escaped and wrapped to `line_length` characters."""
    lines = [*map(escape_text, textwrap.wrap(text, line_length))]
    return "".join(lines) if len(lines) < 2 else _wrap_tabular(f"[t]{{@{{}}{alignment}@{{}}}}", r" \\ ".join(lines))


def format_tabular(layout: str, header: Sequence[str], *blocks: Sequence[Sequence[str]]) -> str:
    """Return a `tabular` with the column `layout`, and a rule between `header` and each block of rows."""
    parts = ("".join(" & ".join(row) + " \\\\\n" for row in rows) for rows in ([header], *blocks))
    return _wrap_tabular(f"{{{layout}}}", "\n\\toprule\n" + "\\midrule\n".join(parts) + "\\bottomrule\n") + "\n"


def format_table(caption: str, tabular: str, font_size: str = "small") -> str:
    """Return a `table` float with the plain text `caption` above `tabular`."""
    setup = rf"\centering\{font_size}\setlength{{\tabcolsep}}{{3pt}}"
    return f"\\begin{{table}}\n\\caption{{{escape_text(caption)}}}\n\\smallskip{setup}\n{tabular}\\end{{table}}\n"


def _wrap_tabular(arguments: str, body: str) -> str:
    return rf"\begin{{tabular}}{arguments}{body}\end{{tabular}}"
