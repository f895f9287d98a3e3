"""A long download comes in batches, and a second process verifies its signatures."""

import pytest

from browsing import until
from histories import Reporter, bout
from hushfleet.access.bundles import ReaderBundle
from hushfleet.access.pki import signing
from hushfleet.records import RecordHeader
from hushfleet.transport import Link
from hushfleet_reader import answers, signatures
from hushfleet_reader.download import Download
from hushfleet_reader.reader import query


@pytest.mark.parametrize("at_once", [5, 1000], ids=["in a second process", "in the first"])
def test_a_forged_signature_is_refused(clinic, monkeypatch, at_once):
    monkeypatch.setattr(signatures, "_AT_ONCE", at_once)
    name = f"long-{at_once}"
    device = Reporter(clinic.enroll(name), clinic.release)
    for number in range(5):
        device.report(bout(1e9 + 100 * number, 1, 12.8))
    with Link(clinic.owner.admin) as cloud:
        items = list(cloud.reading.Read(query([name], reports=True, in_batches=True)))
    [batch] = [item.batch for item in items if item.HasField("batch")]
    forged = batch.items[-2].result
    header = signing.already_verified(RecordHeader, forged.header)
    forged.header = signing.sign(header, signing.new_key())

    bundle = ReaderBundle.load(clinic.folder / "physio.bundle")
    download = Download(bundle, query([name], reports=True), items, lambda _: clinic.release, set())
    if at_once == 5:
        until(lambda: len(download._signatures._signers) == 4)
    assert len(answers.by_window(download)) == 4 * 9
    assert ["not signed by whom" in str(item) for item in download.unread] == [True, False]
