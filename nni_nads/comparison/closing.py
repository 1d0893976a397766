"""What a finished comparison prints. It imports no torch, so that a tuner can print it."""

from pathlib import Path

TITLE = "# Results of nads compare"
PLOT = "![Each method's figure for each seed](results.png)"


def closing_words(folder: Path) -> str:
    """Return the verdicts and the table with which results.md starts, and the plot's place."""
    text = (folder / "results.md").read_text(encoding="utf-8")
    answer = text.removeprefix(TITLE).partition(PLOT)[0].strip()
    return f"{answer}\n\nThe plot is {folder / 'results.png'}, and results.md has the details."
