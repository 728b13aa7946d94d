"""The recordings themselves, and the comparison that the other tests rely on."""

import lzma
import re

import pytest

from support.recordings import FOLDER, assert_whole


def test_recordings_are_small_and_name_no_place_on_the_machine_that_made_them():
    paths = list(FOLDER.glob("*/*.xz"))
    assert paths
    for path in paths:
        assert path.stat().st_size < 30_000, path
        text = lzma.decompress(path.read_bytes()).decode()
        assert not re.findall(
            r"(?<![\w>])/(?:tmp|home|root|Users|var|opt|usr)/|127\.0\.0\.1|test_[0-9a-f]{12}", text
        )


@pytest.mark.parametrize(
    "shown", [{}, {"runs": []}, {"runs": [{}]}, {"runs": [{"id": 2}]}, {"runs": [{"id": 1}] * 2}]
)
def test_a_new_field_is_accepted_but_nothing_may_be_lost_changed_or_doubled(shown):
    recorded = {"runs": [{"id": 1}]}
    assert_whole({"runs": [{"id": 1, "new": 0}]}, recorded)
    with pytest.raises(AssertionError):
        assert_whole(shown, recorded)
