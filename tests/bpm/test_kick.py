import numpy as np
import pytest

from dacli.bpm.kick import Kick
from dacli.errors import InputError


@pytest.mark.parametrize(
    ("names", "shape", "token"),
    [
        ("aba", (3, 20), "names: a"),
        ("ab", (2, 5), "5 turns"),
        ("ab", (20, 2), r"\(20, 2\)"),
    ],
)
def test_malformed_kick_is_rejected(names, shape, token):
    with pytest.raises(InputError, match=token):
        Kick(list(names), np.ones(shape))
