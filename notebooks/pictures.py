"""Plain pictures for the lessons. Ranks have the colours that they have in lorakit's views."""

import io

import pandas as pd
from IPython.display import Image, display
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

_RANKS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]
# Whatever isn't a rank takes none of their colours.
_OTHERS = ["#332288", "#aa3377", "#1c1c1c", "#999933", "#b9bcc2", "#88ccee"]
_DASHES = ["-", "--", ":", "-."]
_WIDTH = 9.2


def held(title, stages):
    """The numbers on each rank, side by side for each stage: `stages[label][rank]` is a row of them."""
    stages = {label: [[float(x) for x in row] for row in rows] for label, rows in stages.items()}
    ranks = max(map(len, stages.values()))
    axes, left = _axes(title, 0.9 + 0.42 * ranks), 0.0
    for label, rows in stages.items():
        width = max(map(len, rows))
        axes.text(left + width / 2, -0.15, label, ha="center", va="bottom")
        for rank, row in enumerate(rows):
            for at, value in enumerate(row):
                axes.add_patch(
                    Rectangle((left + at, rank), 0.94, 0.88, color=_RANKS[rank % 4], alpha=0.35, lw=0)
                )
                text = f"{value:.0f}" if value.is_integer() else f"{value:.3f}"
                axes.text(left + at + 0.47, rank + 0.46, text, ha="center", va="center", size=9.5)
        left += width + 1
    axes.set(xlim=(-0.1, max(left - 1, 10)), ylim=(ranks, -0.8), xticks=[])
    axes.set_yticks([rank + 0.44 for rank in range(ranks)], [f"rank {rank}" for rank in range(ranks)])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    _show(axes)


def bars(title, unit, parts):
    """A stacked bar for each label: `parts[label]` maps the names of its parts to their sizes."""
    table = pd.DataFrame(parts).fillna(0).T
    axes = _axes(title, 1.4 + 0.42 * len(table))
    table.plot.barh(ax=axes, stacked=True, color=_OTHERS, width=0.7, edgecolor="white", legend=False)
    for place, total in enumerate(table.sum(axis=1)):
        axes.text(total, place, f" {total:,.0f}" if total >= 100 else f" {total:.3g}", va="center")
    axes.set(xlabel=unit, xlim=(0, table.sum(axis=1).max() * 1.1))
    axes.invert_yaxis()
    axes.figure.legend(loc="outside lower center", ncols=len(table.columns), frameon=False)
    _show(axes)


def curves(title, unit, series, x="step"):
    """A line for each label. Steps count from 1, unless the values are a Series, which has its own."""
    axes = _axes(title, 3.2)
    for at, (label, values) in enumerate(series.items()):
        places = values.index if isinstance(values, pd.Series) else range(1, len(values) + 1)
        axes.plot(places, values, _DASHES[at % 4], color=_OTHERS[at % len(_OTHERS)], label=label, linewidth=2)
    axes.set(xlabel=x, ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="#e3e5e8")
    axes.legend(frameon=False)
    _show(axes)


def fsdp_cycle():
    """What each of two ranks holds of one layer, stage by stage. A half has the colour of its owner."""
    stages = [
        "at rest",
        "all-gather",
        "forward",
        "free",
        "all-gather",
        "backward",
        "free, and\nreduce-scatter",
    ]
    axes = _axes("One layer's weight (plain) and gradient (hatched) through a step of FSDP", 2.9)
    for at, stage in enumerate(stages):
        axes.text(at + 0.34, -0.08, stage, ha="center", va="bottom")
        for rank in range(2):
            for half in range(2):
                top, is_there = 1.15 * rank + 0.45 * half, half == rank or at in (1, 2, 4, 5)
                look = {"facecolor": _RANKS[half] if is_there else "none", "edgecolor": "#b9bcc2"}
                axes.add_patch(Rectangle((at + 0.14, top), 0.4, 0.45, **look))
                if at == 5 or (at == 6 and half == rank):
                    axes.add_patch(Rectangle((at + 0.58, top), 0.25, 0.45, fill=False, hatch="////"))
    axes.set(xlim=(0, len(stages)), ylim=(2.1, -0.55), xticks=[])
    axes.set_yticks([0.45, 1.6], ["rank 0", "rank 1"])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    _show(axes)


def gallery(title, columns):
    """A column for each label: `columns[label]` is a batch of pictures with values from -1 to 1."""
    axes = _axes(title, 3.9 + 0.2 * max(label.count("\n") for label in columns))
    for at, batch in enumerate(columns.values()):
        for row, picture in enumerate(batch):
            place = (1.6 * at - 0.5, 1.6 * at + 0.5, 1.05 * row + 1, 1.05 * row)
            axes.imshow((picture.permute(1, 2, 0).clamp(-1, 1) + 1) / 2, extent=place)
    axes.set(xlim=(-0.8, 1.6 * len(columns) - 0.8), ylim=(1.05 * len(batch), 0), yticks=[], anchor="W")
    axes.set_xticks([1.6 * at for at in range(len(columns))], list(columns))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    _show(axes)


def timetable(title, table):
    """A row for each rank, with a box for each piece of work in a `counting.timetable`."""
    ranks = range(table["rank"].nunique())
    axes = _axes(title, 1.1 + 0.42 * len(ranks))
    size = min(10, 270 / table["end"].max())  # A label has to fit in one tick.
    for work in table.itertuples():
        is_forward = work.kind == "forward"
        look = {"color": _RANKS[work.rank % 4], "alpha": 0.3 if is_forward else 0.65, "edgecolor": "white"}
        axes.barh(work.rank, work.end - work.start, left=work.start, linewidth=2, **look)
        text = f"{work.kind[0].upper()}{work.micro_batch}"
        axes.text((work.start + work.end) / 2, work.rank, text, ha="center", va="center", fontsize=size)
    axes.set(xlabel="ticks (F is a forward pass, and B a backward pass)", xlim=(0, table["end"].max()))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_yticks(ranks, [f"rank {rank}" for rank in ranks])
    axes.invert_yaxis()
    _show(axes)


def scores(title, rounds):
    """Attention's scores. `rounds[rank][query, key]` is the round in which that rank needs one, or 0."""
    axes, length = _axes(title, 4.6), len(rounds[0])
    for rank, numbers in enumerate(rounds):
        queries, keys = numbers.nonzero().T.tolist()
        look = {"color": _RANKS[rank % 4], "alpha": 0.45, "label": f"rank {rank}: {len(keys)} scores"}
        axes.barh(queries, 0.92, 0.92, [key - 0.46 for key in keys], **look)
        for query, key in zip(queries, keys, strict=True):
            axes.text(key, query, int(numbers[query, key]), ha="center", va="center", size=140 / length)
    axes.set(xlim=(-0.6, length - 0.4), ylim=(length - 0.4, -0.6), aspect="equal", anchor="W")
    axes.set(xlabel="position of the key", ylabel="position of the query")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(
        title="A square's number is its round.", loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    _show(axes)


def _show(axes):
    """As a picture whose alternative text is its title."""
    figure = axes.figure
    with io.BytesIO() as file:
        figure.savefig(file, format="png")
        display(Image(file.getvalue(), metadata={"alt": figure.get_suptitle()}))


def _axes(title, height):
    figure = Figure(figsize=(_WIDTH, height), layout="constrained", facecolor="white")
    axes = figure.subplots()
    figure.suptitle(title, x=0.01, ha="left", weight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    return axes
