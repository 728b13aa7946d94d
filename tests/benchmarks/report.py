"""Turns the rounds' figures into rows, and the rows into a Markdown table and an SVG chart."""

from dataclasses import dataclass
from html import escape
from statistics import median

from .contenders import BASELINE, CONTENDERS, MODULES, SERVERS, WORKERS

_MORE_IS_BETTER = {"runs_per_s"}
_COLOURS = dict(zip(MODULES, ["#0969da", "#bf8700", "#bf3989", "#6e7781", "#1a7f37", "#4ac26b"], strict=True))


@dataclass(frozen=True, kw_only=True)
class Row:
    """One figure of one workload."""

    workload: str
    title: str
    metric: str
    medians: dict[str, float]
    ratio: float | None
    """How many times better Agentdock did than the best peer, or than the peer that the target names."""
    to_baseline: float | None
    """Agentdock's figure divided by the baseline's."""
    target: str
    met: bool | None


def rows(workload, rounds):
    """`rounds` has each contender's list of figures by name."""
    for metric in dict.fromkeys(name for figures in rounds.values() for name in figures[0]):
        medians = {
            contender: median(each[metric] for each in figures) for contender, figures in rounds.items()
        }
        target, ours = workload.targets.get(metric), medians.get("agentdock")
        rivals = [target.peer] if target and target.peer else medians.keys() - {"agentdock", BASELINE}
        theirs = [medians[name] for name in rivals if name in medians]
        ratio, text, met = None, "", None
        if ours and theirs:
            ratio = ours / max(theirs) if metric in _MORE_IS_BETTER else min(theirs) / ours
        if target and target.at_most:
            text, met = f"at most {target.at_most:,g}", None if ours is None else ours <= target.at_most
        elif target:
            text = f"{target.times:g}x {target.peer or ''}".strip()
            # The best of some peers says nothing of a target against the best of all.
            needed = {target.peer} if target.peer else set(workload.contenders)
            met = ratio >= target.times if ratio and needed <= medians.keys() else None
        yield Row(
            workload=workload.name,
            title=workload.title,
            metric=metric,
            medians=medians,
            ratio=ratio,
            to_baseline=ours / medians[BASELINE] if ours and medians.get(BASELINE) else None,
            target=text,
            met=met,
        )


def markdown(all_rows):
    """One table each for the runtimes, the servers, the workers, and the workloads with no peer."""
    kinds = [
        {row.workload for row in all_rows if row.medians.keys() & set(names) - {"agentdock"}}
        for names in (MODULES, SERVERS, WORKERS)
    ]
    kinds.append({row.workload for row in all_rows}.difference(*kinds))
    groups = [[row for row in all_rows if row.workload in names] for names in kinds]
    return "\n".join(_table(group) for group in groups if group)


def chart(all_rows):
    """CPU for each run, on the workloads with a CPU target. Each workload has its own scale."""
    shapes, y = [], 44
    for row in all_rows:
        medians = {name: value for name, value in row.medians.items() if name != BASELINE}
        if row.metric == "cpu_ms" and row.target and len(medians) > 2:
            shapes.append(f'<text x="16" y="{y + 12}" font-weight="600">{escape(row.title)}</text>')
            for contender, value in medians.items():
                width = 330 * value / max(medians.values())
                shapes += [
                    f'<text x="294" y="{y + 11}" text-anchor="end">{contender}</text>',
                    f'<path d="M300 {y + 1}h{width:.1f}v12H300z" fill="{_COLOURS[contender]}"/>',
                    f'<text x="{306 + width:.1f}" y="{y + 11}">{_figure(value)}</text>',
                ]
                y += 15
            y += 12
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{y}"',
        'font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="16" y="24" font-size="14" font-weight="600">CPU ms for each run (less is better)</text>',
    ]
    return "\n".join([*head, *shapes, "</svg>\n"])


def _table(group):
    contenders = [name for name in CONTENDERS if any(name in row.medians for row in group)]
    ratios, earlier = any(row.ratio for row in group), BASELINE in contenders
    figures = [*contenders, *["Ratio"] * ratios, *["Of the baseline"] * earlier]
    lines = [["Workload", "Figure", *figures, "Target", "Met"]]
    lines.append(["---", "---", *["---:"] * len(figures), "---", "---"])
    for previous, row in zip([None, *group], group, strict=False):
        title = "" if previous and previous.workload == row.workload else row.title
        figures = [_figure(row.medians[name]) if name in row.medians else "" for name in contenders]
        figures += [f"{row.ratio:.2f}x" if row.ratio else ""] * ratios
        figures += [f"{row.to_baseline:.0%}" if row.to_baseline else ""] * earlier
        lines.append(
            [title, row.metric, *figures, row.target, {True: "yes", False: "**no**", None: ""}[row.met]]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
