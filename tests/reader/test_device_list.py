"""The owner's list of devices, which tells a reader of those that the cloud has never heard of."""

import hushfleet as hf
from hushfleet.access.member_config import Standing

ANSWERS = Standing.OPENS_ANSWERS
BOTH = ANSWERS | Standing.OPENS_SIGNAL


def test_a_reader_learns_what_is_enrolled_revoked_and_open_to_it(fleet):
    owner = hf.Fleet(fleet.owner.path)
    nurse = hf.Reader(owner.grant("nurse", "role:nurse"))
    auditor = hf.Reader(owner.grant("auditor", auditor="trial:a"))
    owner.enroll("answers", "role:nurse", tags=["trial:a"])
    owner.enroll("both", "role:doctor", signal="role:nurse", tags=["trial:b"])
    owner.enroll("neither", "role:doctor")
    assert nurse.fleet().is_empty()
    assert nurse.enrolled() == {"answers": ANSWERS, "both": BOTH, "neither": 0}

    owner.revoke("answers")
    auditor.fleet()
    assert auditor.enrolled() == {"answers": ANSWERS | Standing.REVOKED, "both": 0, "neither": 0}
    assert (
        b"neither" not in (fleet.folder / "auditor.bundle").read_bytes()
    )  # nor can the cloud tell
