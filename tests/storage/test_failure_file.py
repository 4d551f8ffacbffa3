import collections

import ml_dtypes
import numpy as np
import pytest

from probe._storage import failure

Pair = collections.namedtuple("Pair", "left right")


def test_a_batch_comes_back_nested_and_typed_as_it_was():
    half, text = np.ones((2, 1), ml_dtypes.bfloat16), np.array([b"a", "層".encode()], object)
    batch = ({"x": half, 3: [text, None]}, Pair(np.array(2, np.uint16), 0.5), True, "name")
    saved = failure.SavedStep(7, batch, [[("w", half)]], [])
    assert repr(failure.decode(failure.encode(saved))) == repr(saved)


def test_a_damaged_file_is_named(tmp_path):
    whole = failure.encode(failure.SavedStep(7, (np.ones(99),), [], []))
    for data in (b"", whole[:-30], whole.replace(b"\xf0?", b"\xf1?")):
        with pytest.raises(ValueError, match=r"failure\.npz is damaged"):
            failure.decode(failure.write(tmp_path, data))
