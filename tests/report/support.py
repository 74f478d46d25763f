"""A name that needs escaping in every format, and a LaTeX compiler."""

import shutil
import subprocess

HOSTILE = "=<img src=x onerror=alert(1)></script>$a_b$ & 50%"


def compile_latex(require, *paths):
    """Compile an article that inputs `paths`, and return its log. `require` is the fixture of that name."""
    require(shutil.which("pdflatex"), "pdflatex with booktabs")
    body = "\n\n".join(path.read_text() for path in paths)
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (source := paths[0].with_name("paper.tex")).write_text(f"{preamble}\n{body}\n\\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", source.name]
    result = subprocess.run(command, cwd=source.parent, capture_output=True, text=True, errors="replace", timeout=120)
    assert result.returncode == 0, result.stdout
    assert source.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    return result.stdout
