"""Draws downtime by phase, as a job sees it from inside under any launcher."""

from collections.abc import Mapping, Sequence

PHASES = {"until a new worker": "#d55e00", "imports": "#9aa5b1", "set-up and first step": "#0072b2"}
TITLES = {"kill": "A killed worker", "hang": "A hang, less the timeout", "trainer": "A killed Trainer worker"}
WIDTH, LEFT, RIGHT, ROW = 720, 110, 70, 24


def svg(results: Mapping[str, Mapping[str, Sequence[Mapping[str, float]]]]) -> str:
    """Each bar is the run with the median downtime."""
    medians = {
        fault: {name: sorted(own, key=lambda run: run["downtime"])[len(own) // 2] for name, own in runs.items()}
        for fault, runs in results.items()
    }
    scale = (WIDTH - LEFT - RIGHT) / max(run["downtime"] for runs in medians.values() for run in runs.values())
    parts, y = [], 14
    for index, (phase, colour) in enumerate(PHASES.items()):
        x = LEFT + 170 * index
        parts += [_bar(x, y, 14, colour), _text(x + 20, y, phase)]
    for fault, runs in medians.items():
        y += ROW + 12
        parts.append(_text(12, y, TITLES[fault], 'font-weight="bold"'))
        for name, run in runs.items():
            y, x = y + ROW, LEFT
            parts.append(_text(LEFT - 8, y, name, 'text-anchor="end"'))
            for phase, colour in PHASES.items():
                width = max(run[phase], 0) * scale
                parts.append(_bar(x, y, width, colour))
                x += width
            parts.append(_text(x + 6, y, f"{run['downtime']:.2f} s"))
    size = f'width="{WIDTH}" height="{y + ROW + 8}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="16" fill="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + 13}" {attributes}>{text}</text>'
