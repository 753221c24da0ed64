"""Which columns of a long table, and of its table of labels, describe the bags."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Self

import pandas as pd

from bpd_prob.data.conversion import Column, Conversion, named_columns, numeric_columns
from bpd_prob.data.names import Names, as_list, find_columns, present
from bpd_prob.data.schema import Schema
from bpd_prob.data.survey import LongTable


@dataclass(frozen=True)
class Roles:
    """Labels and covariates are `facts` if they are beside the samples, and else `joined`.

    `reserved` gives the role of each of the long table's columns that cannot be a feature.
    """

    keys: dict
    facts: list[Column]
    joined: list[Column]
    weight: list[Column]
    labels: list
    covariates: list
    categorical: list
    reserved: dict[Hashable, str]

    @classmethod
    def find(
        cls,
        frame: pd.DataFrame,
        second: pd.DataFrame | None,
        bag: Names,
        label: Names | None,
        weight: str | None,
        covariates: Names | None,
        categorical: Names | None,
        schema: Schema | None,
    ) -> Self:
        names, columns = as_list(bag), list(frame.columns)
        if not names:
            raise ValueError("bag= needs the column that says which bag each row belongs to")
        keys = dict(zip(find_columns(names, columns, "bag"), names, strict=True))
        weights = numeric_columns(weight, columns, "weight")
        wanted = as_list(covariates) if schema is None else list(schema.columns)
        everywhere = columns if second is None else list(dict.fromkeys([*columns, *second]))
        coded = find_columns(as_list(categorical), everywhere, "categorical")

        here = wanted if second is None else [name for name in wanted if present([name], columns)]
        facts = named_columns(frame, here, coded, schema, "covariate")
        if second is None:
            targets, joined = numeric_columns(label, columns, "label"), []
        else:
            there = [name for name in wanted if name not in here]
            targets, joined = [], numeric_columns(label, list(second), "label")
            joined += named_columns(second, there, coded, schema, "covariate")
        if both := present(wanted, as_list(label)):
            raise ValueError(f"{both[0]!r} is the label and cannot also be a covariate")

        reserved = {column.source: "covariate" for column in facts}
        reserved |= {column.source: "weight" for column in weights}
        # A copy of the label beside the samples would give the answer away.
        reserved |= dict.fromkeys(present(as_list(label), columns), "label")
        reserved |= dict.fromkeys(keys, "bag")
        labels = [column.name for column in targets]
        return cls(keys, [*targets, *facts], joined, weights, labels, wanted, coded, reserved)

    def long_table(self, decimals: Mapping[Hashable, str]) -> LongTable:
        facts, weight = Conversion(self.facts, decimals), Conversion(self.weight, decimals)
        return LongTable(self.keys, facts, self.labels, weight)
