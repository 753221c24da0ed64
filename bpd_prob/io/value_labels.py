"""The words that Stata, SPSS and SAS files attach to a column's codes."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from bpd_prob.data.cells import refuse_cells, to_text
from bpd_prob.data.names import folded, listing, notify

Words = dict[float | str, str]

# Surveys code a reason for no answer below zero, or as 8, 9, 77, 98, 999 and the like.
_SURVEY_CODE = re.compile(r"-\d+|9|9[5-9]|99+\d|7+|8+")


def without(codes: pd.Series, words: Words, missing: Collection) -> tuple[pd.Series, Words]:
    """The codes and their words, less those whose number or word is `missing`."""
    stated = set(map(folded, missing))
    gone = [code for code, word in words.items() if code in missing or folded(word) in stated]
    return codes.mask(codes.isin(gone)), {c: word for c, word in words.items() if c not in gone}


def has_a_word_for_all(codes: pd.Series, words: Words) -> bool:
    return bool(words) and bool(codes.dropna().isin(list(words)).all())


def as_categories(codes: pd.Series, words: Words, fitted: Collection[str] = ()) -> pd.Series:
    """Each code's word. A code stays if it has none, or if it is one of the `fitted` levels."""
    names = pd.Series(words, dtype="str")
    own = to_text(names.index.to_series())
    # Two places may share a name, and must stay apart.
    names = names.mask(names.duplicated(keep=False), names + " " + own)
    names = names[names.map(folded).isin(list(map(folded, fitted))) | ~own.isin(fitted)]
    return codes.map(names).astype("str").fillna(to_text(codes)).astype("category")


def as_label(codes: pd.Series, words: Words) -> pd.Series:
    """The words if there are two answers, unless they are coded 0 and 1, and else the numbers."""
    unused = set(_apart(codes, words)) - set(codes.unique())
    answers = {code: word for code, word in words.items() if code not in unused}
    is_yes_no = len(answers) == 2 and has_a_word_for_all(codes, answers)
    return as_categories(codes, answers) if is_yes_no and answers.keys() != {0, 1} else codes


def check_numbers(codes: pd.Series, words: Words) -> None:
    """Ask whether a labelled code apart from the scale is an answer, and tell of any others."""
    if (doubtful := codes.isin(_apart(codes, words)).to_numpy()).any():
        found = np.unique(codes[doubtful]).astype(int).tolist()
        remedy = (
            f"the file has {listing(f'{code}: {words[code]}' for code in found)}, so pass "
            f"missing={{{codes.name!r}: {found}}} for those that mean no answer, or list none"
        )
        refuse_cells(to_text(codes), doubtful, "is used as numbers", remedy)
    if not has_a_word_for_all(codes, words) and (used := sorted(words.keys() & {*codes.unique()})):
        found = listing(f"{code:g}: {words[code]}" for code in used)
        notify(f"{codes.name!r} keeps its numbers for {found}; missing= makes such a code a blank")


def _apart(codes: pd.Series, words: Words) -> list[float]:
    """Labelled survey codes at an end of the scale, which a gap parts from its other values."""
    if codes.dtype.kind not in "fiu":
        return []
    values = np.union1d(codes.dropna(), list(words))
    runs = np.split(values, np.flatnonzero(np.diff(values) > 1) + 1)
    suspect = [all(v in words and _SURVEY_CODE.fullmatch(f"{v:.0f}") for v in run) for run in runs]
    outer = np.cumprod(suspect) | np.cumprod(suspect[::-1])[::-1]
    return [value for run, is_outer in zip(runs, outer, strict=True) if is_outer for value in run]
