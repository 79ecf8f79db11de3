import ml_dtypes
import numpy as np
import pytest

import redist
from redist import Layout, RedistError

HALVES, WHOLE = Layout.parse("x of (4) on x=2"), Layout.parse("_ of (4) on x=2")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.float32])
def test_movement_keeps_every_bit(dtype):
    whole = np.array([np.nan, -0.0, np.inf, -1.5]).astype(dtype)
    result = redist.simulate(redist.plan(HALVES, WHOLE, dtype=dtype), dict(enumerate(np.split(whole, 2))))
    assert [shard.tobytes() for shard in result.values()] == [whole.tobytes()] * 2
    assert result.bytes_moved == whole.nbytes


def test_results_share_no_memory_with_inputs():
    shards = {rank: np.zeros(4, "int8") for rank in range(2)}
    result = redist.simulate(redist.plan(WHOLE, WHOLE, dtype="int8"), shards)
    assert not np.shares_memory(result[0], shards[0])


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({0: np.zeros(2, "int8")}, "rank 1 has no shard"),
        (dict.fromkeys(range(3), np.zeros(2, "int8")), "rank 2 is outside"),
        (dict.fromkeys(range(2), np.zeros(3, "int8")), r"is int8\[3\], but the plan needs int8\[2\]"),
        (dict.fromkeys(range(2), np.zeros(2)), r"is float64\[2\], but"),
    ],
)
def test_wrong_shards_are_refused(shards, message):
    with pytest.raises(RedistError, match=message):
        redist.simulate(redist.plan(HALVES, WHOLE, dtype="int8"), shards)
