"""The nodes of a format-1 file, which are in its manifest, beside `arrays/` and `foreign.skops`.

An "instance" node gives the module and the name that its class had then. These are only looked up
in a table, and never imported.
"""

import io
import json
import re
import zipfile
from datetime import UTC, timedelta, timezone
from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.archive import nodes
from bpd_prob.archive.foreign import Trust
from bpd_prob.archive.format1.migration import migrate
from bpd_prob.archive.values import CODECS, dateutil_zone_name

_BOOSTING = ["instance", "bpd_prob.estimators.debiased.learners", "Boosting"]
_SCHEMA = "schema.json"


def read(
    archive: zipfile.ZipFile, listed: list[Any], trust: Trust, builders: nodes.Builders
) -> Any:
    """The estimator that the `listed` nodes describe."""
    foreign = []
    if nodes.FOREIGN in archive.namelist():
        foreign = _read_foreign(archive.read(nodes.FOREIGN), _default_trees(listed), trust)
    special: nodes.Builders = {
        "instance": lambda module, name, fields: migrate(f"{module}.{name}", fields),
        "foreign": foreign.__getitem__,
        "timestamp": lambda instant, zone: CODECS["timestamp"].build(instant, zone and _zone(zone)),
        "extension": _extension_array,
    }
    return nodes.restore(archive, "", listed, {**builders, **special})


def _zone(text: str) -> Any:
    """A time zone from its str, which for dateutil's zones is not a name that pandas knows."""
    if offset := re.fullmatch(r"tzoffset\(.*, (-?\d+)\)", text):
        return timezone(timedelta(seconds=int(offset[1])))
    return (dateutil_zone_name(text) or UTC) if text.startswith("tz") else text


def _extension_array(dtype: str, *items: Any) -> Any:
    if zoned := re.fullmatch(r"datetime64\[(\w+), (.+)\]", dtype):
        return pd.array(list(items), dtype=pd.DatetimeTZDtype(zoned[1], _zone(zoned[2])))
    return CODECS["extension"].build(dtype, *items)


def _default_trees(listed: list[Any]) -> set[int]:
    """The positions, among the third-party objects, of the default learner's boosted trees."""
    found = set()
    for node in listed:
        if node[:3] == _BOOSTING:
            _, *items = listed[node[3]["node"]]
            found.add(listed[items[items.index("trees_") + 1]["node"]][1])
    return found


def _read_foreign(content: bytes, trees: set[int], trust: Trust) -> list[Any]:
    """The third-party objects. Those at the positions `trees` are read as data, without skops.

    Only the scikit-learn that wrote its histogram boosting is sure to restore it.
    """
    if not trees:
        return trust.load(content)
    with zipfile.ZipFile(io.BytesIO(content)) as payload:
        schema = json.loads(payload.read(_SCHEMA))
        states = schema["content"]
        objects = {at: _boosting_arrays(payload, states[at]) for at in trees}
        if others := [at for at in range(len(states)) if at not in trees]:
            rest = _with_schema(payload, schema | {"content": [states[at] for at in others]})
            objects |= dict(zip(others, trust.load(rest), strict=True))
    return [objects[at] for at in range(len(states))]


def _boosting_arrays(payload: zipfile.ZipFile, state: Any) -> tuple[float, list[np.ndarray]]:
    """A `HistGradientBoostingRegressor`'s starting value, and each of its trees' nodes."""

    def attribute(of: Any, name: str) -> Any:
        return of["content"]["content"][name]

    def array(of: Any, name: str) -> np.ndarray:
        return np.load(io.BytesIO(payload.read(attribute(of, name)["file"])), allow_pickle=False)

    rounds = attribute(state, "_predictors")["content"]
    tables = [array(each["content"][0], "nodes") for each in rounds]
    return array(state, "_baseline_prediction").item(), tables


def _with_schema(payload: zipfile.ZipFile, schema: Any) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as copy:
        for name in payload.namelist():
            copy.writestr(name, json.dumps(schema) if name == _SCHEMA else payload.read(name))
    return content.getvalue()
