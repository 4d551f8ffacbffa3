import numpy as np
import pytest

from probe._storage import failure


def test_a_damaged_file_is_named(tmp_path):
    whole = failure.encode(failure.SavedStep(7, (np.ones(99),), [], []))
    for data in (b"", whole[:-30], whole.replace(b"\xf0?", b"\xf1?")):
        with pytest.raises(ValueError, match=r"failure\.npz is damaged"):
            (path := tmp_path / failure.FILE_NAME).write_bytes(data)
            failure.decode(path)
