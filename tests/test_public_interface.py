"""What a release has offered stays. Lines may be added to public_interface.txt, never removed."""

from tests.public_interface import facts, recorded


def test_everything_on_record_is_still_there(tmp_path):
    missing = recorded() - facts(tmp_path)
    assert not missing, "\n".join(sorted(missing))
