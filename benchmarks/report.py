"""Turns measurements into Markdown tables and a chart."""

from statistics import median


def _middle(runs, metric):
    return median(run[metric] for run in runs)


def _spread(runs, metric, digits=1):
    values = [run[metric] for run in runs]
    middle = f"{median(values):,.{digits}f}"
    return (
        middle if len(values) == 1 else f"{middle} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"
    )


def _by_side(columns, ratios):
    """A row for each side. A ratio above 1 favours flowbridge."""

    def rows(name, sides):
        ours = sides["flowbridge"]
        for side, runs in sides.items():
            leads = [(_middle(runs, metric) / _middle(ours, metric)) ** sign for metric, sign in ratios]
            lead = "" if runs is ours else ", ".join(f"{each:.2f}x" for each in leads)
            yield [name if runs is ours else "", side, *(_spread(runs, *column) for column in columns), lead]

    return rows


def _side_by_side(name, sides):
    ours, theirs = sides.values()
    leads = [
        _middle(theirs, "cpu_us") / _middle(ours, "cpu_us"),
        _middle(ours, "rate") / _middle(theirs, "rate"),
    ]
    yield [name, _spread(ours, "cpu_us"), _spread(theirs, "cpu_us"), *(f"{lead:.2f}x" for lead in leads)]


def _over_the_last(name, sides):
    """What each side costs on top of the last one."""
    *_, base = sides.values()
    for number, (side, runs) in enumerate(sides.items()):
        costs = (
            _middle(runs, "cpu_us") / _middle(base, "cpu_us"),
            _middle(base, "rate") / _middle(runs, "rate"),
        )
        cost = "" if runs is base else ", ".join(f"{each - 1:+.0%}" for each in costs)
        yield ["" if number else name, side, *(_spread(runs, *column) for column in RATE_AND_CPU), cost]


def _alone(name, sides):
    yield [name, *(_spread(sides["flowbridge"], *column) for column in RATE_AND_CPU)]


RATE_AND_CPU = [("rate", 0), ("cpu_us", 1)]
TABLES = {
    "throughput": (
        "Scenario | Side | Events/s | CPU µs/event | Lead by CPU",
        _by_side(RATE_AND_CPU, [("cpu_us", 1)]),
    ),
    "waiting": (
        "Scenario | Side | Events/s | CPU µs/event | Lead by clock",
        _by_side(RATE_AND_CPU, [("rate", -1)]),
    ),
    "latency": (
        "Broker | Side | p50 ms | p99 ms | Lead",
        _by_side([("p50_ms", 2), ("p99_ms", 2)], [("p50_ms", 1), ("p99_ms", 1)]),
    ),
    "inputs": (
        "Input | flowbridge, CPU µs | FastStream tuned, CPU µs | Lead by CPU | By clock",
        _side_by_side,
    ),
    "connectors": (
        "Connector | flowbridge, CPU µs | Client and SDK, CPU µs | Lead by CPU | By clock",
        _side_by_side,
    ),
    "backlog": (
        "Backlog | Peak memory, MB",
        lambda name, sides: [[name, _spread(sides["flowbridge"], "peak_mb")]],
    ),
    "engines": ("Engine | Side | Approvals/s | CPU µs/approval | Cost by CPU, by clock", _over_the_last),
    "features": ("Feature | Side | Events/s | CPU µs/event | Cost by CPU, by clock", _over_the_last),
    "commands": ("Command | Events/s", lambda name, sides: [[name, _spread(sides["flowbridge"], "rate", 0)]]),
    "outbox": ("Outbox or inbox | Events/s | CPU µs/event", _alone),
    "blocking": (
        "Blocking call | Side | Events/s | CPU µs/event | Lead by CPU",
        _by_side(RATE_AND_CPU, [("cpu_us", 1)]),
    ),
    "import": ("Import | Side | ms | Lead", _by_side([("ms", 0)], [("ms", 1)])),
}


def rows(table, name, sides):
    return "\n".join(f"| {' | '.join(row)} |" for row in TABLES[table][1](name, sides))


def tables(results):
    for table, scenarios in results.items():
        head = TABLES[table][0]
        body = "\n".join(rows(table, name, sides) for name, sides in scenarios.items())
        yield f"| {head} |\n|{' --- |' * (head.count('|') + 1)}\n{body}\n"


def chart(results, path):
    from matplotlib import pyplot

    shown = {
        name: sides for name, sides in results["throughput"].items() if name.endswith(("_many", "consume"))
    }
    figure, axes = pyplot.subplots(2, 2, figsize=(10, 4.6), layout="constrained")
    for axis, (name, sides) in zip(axes.flat, shown.items(), strict=True):
        colours = ["#1f6feb" if side == "flowbridge" else "#9aa4af" for side in sides]
        bars = axis.barh(list(sides), [_middle(runs, "cpu_us") for runs in sides.values()], color=colours)
        axis.bar_label(bars, fmt="%.1f", padding=3)
        axis.set(title=name, xticks=[], xmargin=0.2)
        axis.invert_yaxis()
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Client CPU per event, in µs (lower is better)")
    figure.savefig(path, dpi=90, metadata={"Software": None})
