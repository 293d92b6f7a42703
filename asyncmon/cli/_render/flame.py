"""A flame graph's place on the page, with its controls. flame.js draws it."""

import json
from collections.abc import Iterable
from xml.etree.ElementTree import Element

from asyncmon._text.html import tag
from asyncmon._text.values import printable
from asyncmon.runs._report.rows import Plain

_STATES = {"running": "#e8a15c", "waiting": "#8fb4ee", "awaiting": "#7fcfae"}
_FILTERS = ("timer", "rank", "process")


def flame_card(stacks: list[Plain]) -> Element:
    """`stacks` is the report's."""
    names: dict[str, int] = {}
    rows: list[Plain] = []
    for stack in stacks:
        frames = [names.setdefault(printable(name), len(names)) for name in stack["frames"]]
        row = {key: _shown(stack[key]) for key in _FILTERS}
        rows.append(row | {"state": stack["state"], "seconds": stack["seconds"], "frames": frames})
    plot = tag("div", kind="flames")
    plot.set("data-stacks", json.dumps({"names": list(names), "rows": rows, "colours": _STATES}))

    states = [state for state in _STATES if any(row["state"] == state for row in rows)]
    controls = [_menu("state", states, "all states")]
    for key in _FILTERS:
        values = sorted({row[key] for row in rows}, key=lambda value: (len(value), value))
        if len(values) > 1:
            controls.append(_menu(key, values, f"any {key}"))
    search = Element("input", {"placeholder": "Find a frame", "aria-label": "Find a frame"})
    about = tag("span", "Click a frame to zoom in, and the top one to zoom out.")
    caption = tag("figcaption", tag("b", "Stacks"), about)
    bar = tag("div", *controls, search, tag("output"), kind="controls")
    return tag("figure", caption, bar, plot, kind="wide flame")


def _shown(value: object) -> str:
    return "(none)" if value is None else printable(str(value))


def _menu(name: str, values: Iterable[str], all_of_them: str) -> Element:
    menu = Element("select", {"name": name, "aria-label": name})
    menu.append(tag("option", all_of_them))
    for value in values:
        option = tag("option", value)
        option.set("value", value)
        menu.append(option)
    return menu
