"""`nads`: parses, calls, prints. Each command imports only what it needs, to start quickly."""

import sys

import typer

from ..errors import NadsError
from .fitting import calibrate, fit, init
from .research import compare, figures
from .scoring import evaluate, export, report, sample, score
from .terminal import console, show_messages

app = typer.Typer(
    help="Learn what normal images are like, and say which new ones do not belong.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

for command in (init, fit, score, evaluate, calibrate, report, sample, compare, figures, export):
    app.command()(command)


def _repeat_outliers_flag(words: list[str]) -> list[str]:
    """`--outliers A B` as `--outliers A --outliers B`: Click has no option of many values."""
    result: list[str] = []
    for word in words:
        if result[-2:-1] == ["--outliers"] and not word.startswith("-"):
            result.append("--outliers")
        result.append(word)
    return result


def main(arguments: list[str] | None = None) -> None:
    show_messages()
    try:
        app(
            _repeat_outliers_flag(sys.argv[1:] if arguments is None else arguments),
            prog_name="nads",
        )
    except NadsError as error:
        console.print(f"Error: {error}", style="red")
        sys.exit(1)
