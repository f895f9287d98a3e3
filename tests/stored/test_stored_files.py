"""The files and values that version 0.1.0 let a user keep, opened as the manual says."""

import numpy as np
import polars as pl
import pytest
from PIL import Image
from polars.testing import assert_frame_equal

import hushfleet as hf
from hushfleet.codecs.anomaly import Detector, Monitor
from hushfleet.codecs.cells import Unpacker
from hushfleet.codecs.segments import Segment
from support import ROOT, hushfleet

SAMPLE = ROOT / "tests/stored/0.1.0-fleet"
FILES = SAMPLE / "files"
CELL_BYTES = 1024


def stored(name):
    return (FILES / name).read_bytes()


@pytest.fixture(scope="module")
def values():
    """What went into the samples, and what version 0.1.0 got out of them."""
    return dict(np.load(FILES / "values.npz"))


def test_a_table_that_holds_its_own_model(tmp_path):
    hushfleet("decompress", FILES / "pump.hfz", "-o", tmp_path / "back.parquet")
    back, expected = map(pl.read_parquet, (tmp_path / "back.parquet", FILES / "pump.parquet"))
    assert_frame_equal(back, expected, check_exact=True)


def test_an_image_that_holds_its_own_codebook(tmp_path):
    hushfleet("decompress", FILES / "tiles.hfz", "-o", tmp_path / "back.png")
    with Image.open(tmp_path / "back.png") as back, Image.open(FILES / "tiles.png") as expected:
        np.testing.assert_array_equal(back, expected)


@pytest.mark.parametrize("codec", ["linear", "vae", "vq", "temporal"])
def test_a_learned_codec_opens_its_file_and_compresses_another(codec, tmp_path):
    model = "--model", FILES / f"{codec}.model"
    old, new = (SAMPLE / f"labelled/{device}/walk.csv" for device in ("home-1", "home-2"))
    options = "--max-error", 0.05, "--block", 64, "--codec", codec
    hushfleet("compress", new, *options, *model, "-o", tmp_path / "new.hfz")
    for source, compressed in ((old, FILES / f"{codec}.hfz"), (new, tmp_path / "new.hfz")):
        hushfleet("decompress", compressed, *model, "-o", tmp_path / "back.csv", "--force")
        back, original = map(pl.read_csv, (tmp_path / "back.csv", source))
        assert_frame_equal(back, original, abs_tol=0.05 + 1e-12, rel_tol=0)


def test_a_segment_and_its_cells(values):
    cells = stored("cells")
    cells = [cells[start : start + CELL_BYTES] for start in range(0, len(cells), CELL_BYTES)]
    assert list(Unpacker().blocks(cells)) == [stored("segment")] * 3
    rows, times = Segment.from_bytes(stored("segment")).rows()
    np.testing.assert_allclose(rows, values["rows"], atol=0.01, rtol=0)
    np.testing.assert_array_equal(times, values["times"])


def test_an_anomaly_detector(values):
    monitor = Monitor(Detector.from_bytes(stored("detector")), threshold=1)
    scores, alerts = monitor.feed(values["rows"])
    np.testing.assert_allclose(scores, values["scores"], rtol=1e-5)
    np.testing.assert_array_equal(alerts, values["alerts"])
    assert alerts.any()


def test_a_ckks_reply(values):
    key = hf.SecretKey.from_bytes(stored("secret-key"))
    np.testing.assert_array_equal(key.decrypt(stored("reply")), values["decrypted"])


def test_ckks_evaluation_keys_and_a_request(values):
    key = hf.SecretKey.from_bytes(stored("secret-key"))
    runner = hf.Runner(hf.Plan.load(FILES / "plan"), stored("evaluation-keys"))
    decrypted = key.decrypt(runner.run(stored("request")))
    np.testing.assert_allclose(decrypted, values["decrypted"], atol=0.01, rtol=0)


def test_an_authority_its_keys_and_its_envelopes():
    authority = hf.Authority.from_bytes(stored("authority"))
    doctor = authority.issue(["role:doctor", "on-call", "clearance=3"])
    auditor = authority.issue_auditor("site:leeds", "answer")
    old_doctor = type(doctor).from_bytes(stored("attribute-key"))
    old_auditor = type(auditor).from_bytes(stored("auditor-key"))
    public = type(authority.public).from_bytes(stored("public-key"))

    for sealed in (stored("sealed"), hf.seal(b"data", "role:doctor and clearance > 2", public)):
        assert hf.unseal(sealed, old_doctor) == hf.unseal(sealed, doctor) == b"data"
    for sealed in (
        stored("tagged"),
        hf.seal_tagged(b"data", ["site:leeds", "kind:answer"], public),
    ):
        assert hf.unseal(sealed, old_auditor) == hf.unseal(sealed, auditor) == b"data"
    with pytest.raises(hf.AccessDenied):
        hf.unseal(stored("sealed"), authority.issue(["role:doctor", "on-call", "clearance=2"]))
