"""An ablation's results as Markdown, CSV, LaTeX and a plot."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

from protodiff_jax.errors import counted
from protodiff_jax.evaluation.results import plus_minus
from protodiff_jax.files import read_json, write_csv, write_json, write_text
from protodiff_jax.reporting.figures import GREY, colour, new_figure, save_figure

FORMAT = 1
KIND = "ablation"
Result = dict[str, Any]
_CSV_COLUMNS = (
    *("setting", "series", "method", "shot", "accuracy", "ci95", "gain", "gain_ci95"),
    *("seed_sd", "episodes", "ms", "cpu_ms", "untrained", "published", "fallback"),
)
_AFTER_ACCURACY = ("Gain", "SD of seeds", "ms a task", "Paper")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
    "∞": r"$\infty$",
    "ᾱ": r"$\bar\alpha$",
}
# pdfLaTeX stops at a Greek letter. Those left out here look like Latin ones, and have no command.
_LATEX |= {
    letter: f"$\\{name.capitalize() if letter.isupper() else name}$"
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
    for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}


def free_name(folder: Path, name: str, result: Result) -> str:
    """The name, or a longer one if its files hold the same ablation on other data or features."""
    subject = [str(result[key]) for key in ("dataset", "encoder", "frozen")]
    file = folder / f"{name}.json"
    stored = read_json(file, FORMAT) if file.is_file() else result
    if subject == [str(stored.get(key)) for key in ("dataset", "encoder", "frozen")]:
        return name
    words = [name, *subject[:2]]
    if result["frozen"]:
        words.append("frozen")
    return re.sub(r"[^\w-]+", "-", "-".join(words))


def write_ablation(folder: Path, name: str, result: Result) -> None:
    """Writes `<name>` with the endings json, md, csv, tex and png."""
    write_json(folder / f"{name}.json", {"format": FORMAT, "kind": KIND, **result})
    write_text(folder / f"{name}.md", markdown(result))
    write_text(folder / f"{name}.tex", latex(result))
    cells = [[row[column] for column in _CSV_COLUMNS] for row in result["rows"]]
    write_csv(folder / f"{name}.csv", _CSV_COLUMNS, cells)
    save_figure(plot(result), folder / f"{name}.png")


def _distinct(rows: list[Result], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def table(result: Result) -> list[list[str]]:
    """A header, and a line for each setting, with its shots side by side. No column is empty."""
    rows = result["rows"]
    lines = list(dict.fromkeys((row["series"], row["setting"]) for row in rows))
    columns = [
        ["Series", *(series for series, _ in lines)],
        [result["title"], *(s for _, s in lines)],
    ]
    for shot in _distinct(rows, "shot"):
        cells = [_cells(row) for row in rows if row["shot"] == shot]
        header = (f"{shot}-shot", *_AFTER_ACCURACY)
        columns += map(list, zip(header, *cells, strict=True))
    return _without_empty_columns([*map(list, zip(*columns, strict=True))])


def _without_empty_columns(lines: list[list[str]]) -> list[list[str]]:
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [*map(list, zip(*columns, strict=True))]


def _cells(row: Result) -> list[str]:
    def number(key: str) -> str:
        return "" if row[key] is None else f"{row[key]:.2f}"

    accuracy = plus_minus(row["accuracy"], row["ci95"])
    if row.get("fallback"):
        accuracy += " ‡"
    elif row["untrained"]:
        accuracy += " †"
    gain = plus_minus(row["gain"], row["gain_ci95"], signed=True)
    return [accuracy, gain, number("seed_sd"), number("ms"), number("published")]


def caption(result: Result) -> str:
    """What the table's figures are."""
    rows, seeds = result["rows"], len(result["seeds"])
    encoder = f"{result['encoder']} (frozen)" if result["frozen"] else result["encoder"]
    text = (
        f"Accuracy in % with its 95% interval: {result['dataset']} ({result['split']}), "
        f"{result['way']}-way, encoder {encoder}, "
        f"{rows[0]['episodes']} episodes, {counted(seeds, 'seed')}. The gain is over "
        f"the row '{result['reference']}', on the same episodes. Times leave out the encoder."
    )
    if any(row["published"] for row in rows):
        text += " The paper's figures are for its own encoder and scale."
    if any(row["untrained"] and not row.get("fallback") for row in rows):
        text += " † For one seed or more, validation kept the untrained weights."
    if any(row.get("fallback") for row in rows):
        text += (
            " ‡ For one seed or more, the generator did not beat its baseline on fresh validation "
            "episodes, and the baseline's prototypes were used."
        )
    return text


def verdict(result: Result) -> str:
    """A sentence on the row that gains most over the reference, at each shot."""
    sentences = []
    for shot in _distinct(result["rows"], "shot"):
        rows = [row for row in result["rows"] if row["shot"] == shot and row["gain"] is not None]
        if not rows:
            continue
        best = max(rows, key=lambda row: row["gain"])
        winner = best["setting"] if best["gain"] > 0 else result["reference"]
        loser = result["reference"] if best["gain"] > 0 else best["setting"]
        lead, interval = abs(best["gain"]), best["gain_ci95"]
        relation = "more than" if lead > interval else "within"
        sentences.append(
            f"At {counted(shot, 'shot')}, '{winner}' leads '{loser}' by {lead:.2f} points, which "
            f"is {relation} the 95% interval of ±{interval:.2f}."
        )
    return " ".join([f"{result['title']}:", *sentences])


def markdown(result: Result) -> str:
    """The table and its caption."""

    def plain(text: str) -> str:
        return re.sub(r"[\\|`*<>\[\]]", r"\\\g<0>", " ".join(text.split()))

    header, *lines = ([*map(plain, line)] for line in table(result))
    text = tabulate(lines, header, "github", disable_numparse=True)
    return f"{text}\n\n{plain(caption(result))}\n"


def latex(result: Result) -> str:
    """A `table` environment. It needs booktabs. With graphicx, a wide one shrinks to fit."""

    def plain(text: str) -> str:
        text = re.sub(r"(?<!\S)-(?=\d)", "−", " ".join(text.split()))
        text = "".join(_LATEX.get(character, character) for character in text)
        return re.sub(r"(?<!\S)'(?=\S)", "`", text)

    def line(cells: list[str]) -> str:
        # A dagger hangs in the margin, so that the figures of a column stay in line.
        text = " & ".join(map(plain, cells))
        return re.sub(r" \$(\\d?dagger)\$ &", r"\\rlap{$^\1$} &", text) + r" \\"

    # Shots side by side are too wide for a page, so each shot and series is a block of lines.
    blocks: dict[str, list[int]] = {}
    for number, row in enumerate(result["rows"]):
        heading = ", ".join(filter(None, [f"{row['shot']}-shot", row["series"]]))
        blocks.setdefault(heading, []).append(number)
    header, *lines = _without_empty_columns(
        [[result["title"], "Accuracy", *_AFTER_ACCURACY]]
        + [[row["setting"], *_cells(row)] for row in result["rows"]]
    )
    body = []
    for heading, numbers in blocks.items():
        title = rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{plain(heading)}}}}} \\"
        body += [r"\midrule", title, *(line(lines[number]) for number in numbers)]
    alignment = "l".ljust(len(header), "r")
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}. With graphicx too, a wide table shrinks to fit.",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{plain(caption(result))}}}",
            r"\medskip",
            rf"\sbox0{{\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", line(header), *body, r"\bottomrule"),
            r"\end{tabular}}",
            r"\ifdim\wd0>\linewidth\ifdefined\resizebox",
            r"\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
            r"\usebox0",
            r"\end{table}",
            "",
        ]
    )


def plot(result: Result) -> Figure:
    """Accuracy against the setting: a panel for each shot, and one for the paper's figures."""
    rows, shots = result["rows"], _distinct(result["rows"], "shot")
    settings, series = _distinct(rows, "setting"), _distinct(rows, "series")
    published = [
        row | {"accuracy": row["published"], "ci95": 0} for row in rows if row["published"]
    ]
    panels = {f"{shot}-shot": [row for row in rows if row["shot"] == shot] for shot in shots}
    panels |= {"In the paper, 1-shot": published} if len(published) > 1 else {}
    figure, axes = new_figure(1, len(panels), max(3.6, 0.6 * len(settings)), 3.2)
    for panel, (title, shown) in zip(axes[0], panels.items(), strict=True):
        for number, name in enumerate(series):
            shade = GREY if shown is published else colour(number)
            points = [row for row in shown if row["series"] == name]
            shift = 0 if shown is published else 0.14 * (number - (len(series) - 1) / 2)
            places = [settings.index(row["setting"]) + shift for row in points]
            heights, errors = ([row[key] for row in points] for key in ("accuracy", "ci95"))
            panel.errorbar(places, heights, errors, fmt="o", ms=4, color=shade, label=name)
            # Only numbers have an order that a line can follow.
            numbers = [n for n, row in enumerate(points) if row["setting"][:1].isdigit()]
            panel.plot([places[n] for n in numbers], [heights[n] for n in numbers], color=shade)
        slanted = sum(map(len, settings)) > 28
        style: dict[str, Any] = {"rotation": 25, "ha": "right"} if slanted else {}
        panel.set_xticks(range(len(settings)), settings, **style)
        panel.set(title=title, xlabel=result["title"], xlim=(-0.5, len(settings) - 0.5))
    axes[0, 0].set_ylabel("Accuracy (%)")
    if len(series) > 1:
        entries = axes[0, 0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside upper center", ncols=len(series), frameon=False)
    return figure
