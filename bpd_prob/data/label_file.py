"""Labels and covariates that are kept in a table of their own, with a row for each bag."""

import numpy as np
import pandas as pd

from bpd_prob.data.conversion import Conversion
from bpd_prob.data.keys import comparable, key_index, read_keys
from bpd_prob.data.notices import counted, listing, notify
from bpd_prob.data.survey import Survey, agreed


def join_labels(
    samples: Survey, frame: pd.DataFrame, key: list, convert: Conversion, labels: list
) -> Survey:
    """The bags that have a row in `frame`, with its facts. Unmatched keys are reported.

    Only rows that match a bag are converted, so a fault elsewhere in the table does no harm.
    """
    ids = samples.facts.index
    keys = read_keys(frame, dict(zip(key, key, strict=True)))
    has_key = keys.notna().all(axis=1).to_numpy()
    if not has_key.all():
        notify(f"left out {counted(int(np.sum(~has_key)), 'row')} of the labels without a bag id")
    offered = key_index(keys[has_key])
    wanted, spelled = comparable(ids, offered)
    position = wanted.get_indexer(spelled)
    matched = position >= 0

    found = agreed(convert(frame[has_key][matched]), position[matched], ids)
    has_label = np.isin(np.arange(len(ids)), position)
    has_label &= found[labels].notna().all(axis=1).to_numpy()
    if not has_label.any():
        raise ValueError(
            f"no bag has a label: the samples' ids are {listing(ids)} and the labels' ids are "
            f"{listing(offered)}; check bag= and labels_key="
        )
    if not has_label.all():
        bags, rows = int(np.sum(~has_label)), int(samples.totals[~has_label, 0].sum())
        notify(
            f"left out {counted(bags, 'bag')} ({counted(rows, 'row')}) without a label in the "
            f"labels table: {listing(ids[~has_label])}"
        )
    if not matched.all():
        unused = offered[~matched].unique()
        notify(f"no samples for {counted(len(unused), 'key')} of the labels: {listing(unused)}")
    facts = pd.concat([samples.facts, found], axis=1)[has_label]
    return Survey(facts, samples.totals[has_label], samples.left_out)
