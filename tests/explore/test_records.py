import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import redist
from redist import Layout, Mesh, RedistError
from redist.explore import pair_costs, sweep

MESH = Mesh({"dp": 2, "tp": 2})
ROWS, WHOLE = (Layout(MESH, ("seq", 64), tensor_map) for tensor_map in (["dp", "tp"], [None, None]))


def test_a_sweep_has_a_record_for_each_combination():
    meshes = [MESH, {"dp": 4, "tp": 8}]
    records = sweep(
        ROWS, WHOLE, sizes={"seq": np.array([8, 128])}, meshes=meshes, clusters=["h100", "reference"]
    )
    frame = pd.DataFrame(json.loads(json.dumps(records)))
    assert len(frame.drop_duplicates(["seq", "mesh", "cluster"])) == len(frame) == 8
    for row in frame.itertuples():
        mesh = Mesh({"dp": row.dp, "tp": row.tp})
        layouts = (Layout(mesh, (row.seq, 64), tensor_map) for tensor_map in (["dp", "tp"], [None, None]))
        assert row.seconds == redist.plan(*layouts, cluster=row.cluster).cost.seconds
        assert row.tensor_bytes == row.tile_bytes == row.seq * 64 * 2
        assert row.bytes >= row.tensor_bytes * (mesh.size - 1)
        assert row.floor <= row.seconds * (1 + 1e-9) and row.seconds <= row.greedy_seconds * (1 + 1e-9)


def test_one_value_stands_for_a_list_and_sizes_need_not_divide():
    (record,) = sweep(ROWS, WHOLE, sizes={"seq": 7}, meshes={"dp": 4, "tp": 1}, clusters="reference")
    assert (record["seq"], record["mesh"], record["cluster"]) == (7, "dp=4, tp=1", "reference")


def test_a_new_mesh_keeps_pending_sums_and_segments():
    source = Layout(MESH, (48,), ["tp"], unreduced="dp", reduce="max", segments={0: [32, 16]})
    target = Layout(MESH, (48,), ["tp"], segments={0: [32, 16]})
    (record,) = sweep(source, target, meshes=[{"dp": 2, "tp": 4}], clusters="reference")
    assert record["bytes"] == 2 * 48 * 2 and record["tile_bytes"] == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"pass sizes=\{'seq'"),
        ({"sizes": [1, 2]}, "sizes must map symbols"),
        ({"sizes": {"seq": [8], "sq": [8]}}, "unknown symbol 'sq'"),
        ({"sizes": {"seq": [1.5]}}, "whole number"),
        ({"sizes": {"seq": 8}, "meshes": [{"dp": 2}]}, "on dp=2, seq=8: tensor_map: unknown axis 'tp'"),
        ({"sizes": {"seq": 8}, "meshes": [{"dp": 2, "tp": 2, "floor": 1}]}, "two fields named 'floor'"),
    ],
)
def test_a_bad_sweep_is_refused(options, message):
    with pytest.raises(RedistError, match=message):
        sweep(ROWS, WHOLE, **options)


def test_pair_costs_pivot_into_a_matrix():
    layouts = {
        "rows": Layout(MESH, (8, 8), [("dp", "tp"), None]),
        "whole": Layout(MESH, (8, 8), [None, None]),
    }
    frame = pd.DataFrame(pair_costs(layouts, dtype="uint8"))
    assert frame.pivot(index="source", columns="target", values="bytes").to_numpy().tolist() == [
        [0, 192],
        [0, 0],
    ]
    assert [record["source"] for record in pair_costs(layouts.values())][::2] == ["[dp*tp, _]", "[_, _]"]


def test_pair_costs_name_the_pair_that_fails():
    with pytest.raises(RedistError, match=r"from a to b: .* one tensor"):
        pair_costs({"a": Layout(MESH, (8,), [None]), "b": Layout(MESH, (9,), [None])})


def test_importing_loads_no_heavy_library():
    code = "import sys, redist.explore, redist.plot, redist.plot.html; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"sympy", "matplotlib", "pandas"} & set(loaded.split())
