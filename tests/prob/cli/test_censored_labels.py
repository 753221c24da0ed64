import json

import numpy as np
import pandas as pd
import pytest


@pytest.mark.parametrize("bag", ["", "--bag key"], ids=["rows", "bags"])
def test_the_commands_take_a_time_and_an_event(bpd, bag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"key": np.arange(150), "x": rng.normal(size=150)})
    time = np.exp(frame["x"] + 0.3 * rng.normal(size=150))
    frame.assign(t=time.clip(upper=2), died=1 * (time < 2)).to_csv("a.csv", index=False)
    frame.to_csv("new.csv", index=False)
    flags = f"a.csv --label t --event died --features x {bag}"
    assert "above a limit" in bpd("fit", flags, "--target train").out
    assert bpd("predict model.bpd new.csv").table()["median"].max() > 3
    assert bpd("report model.bpd a.csv --cv 0").code == 0
    assert "above a limit; below" in (tmp_path / "report.html").read_text()
    if bag:
        assert len(json.loads(bpd("compare", flags, "--cv 2 --json").out)["rows"]) == 1
        assert "BagRegressor" in bpd("fit", flags, "--model blr").error()
    else:
        found = json.loads(bpd("evaluate", flags, "--cv 2 --json").out)
        assert list(found["metrics"]["rows"]) == ["nll", "coverage"]
