"""Every paper, run as a user would, but in this process: the imports are slow."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import hushfleet as hf
from hushfleet_cli.main import hushfleet
from hushfleet_lab.vae.experiment import rooms


@pytest.fixture
def lab(tmp_path):
    def run(paper, *arguments):
        command = ["lab", paper, "--quick", "--json", "--out", tmp_path, *arguments]
        done = CliRunner().invoke(hushfleet, [*map(str, command)], catch_exceptions=False)
        found = json.loads(done.stdout)
        page = (tmp_path / f"{paper}.html").read_text()
        assert "data:image/svg+xml" in page
        assert "quick run" in page
        assert all(row["ours"] is not None for row in found["comparisons"])
        return found

    return run


def column(found, table, key, value):
    return {row[key]: row[value] for row in found["tables"][table]}


def test_ohem(lab):
    found = lab("ohem")
    assert "scikit-learn" in found["data"]
    accuracy = column(found, "Accuracy, in per cent", "model", "biopsies")
    assert len(accuracy) == 9
    assert min(accuracy.values()) > 85
    assert {row["paper"] for row in found["comparisons"]} == {None}  # it has none for this table
    polynomial, exact = found["tables"]["On ciphertext"]
    assert (polynomial["round trips"], exact["round trips"]) == (1, 9)
    assert 0 < polynomial["largest error"] < 0.01
    assert 0 < exact["largest error"] < 0.01
    sizes = column(found, "ECC, HE, ABE and HE with ABE", "scheme", "ciphertext bytes")
    assert sizes["ECC"] < sizes["ABE"] < sizes["HE"] < sizes["HE with ABE"]


def test_cce(lab):
    found = lab("cce")
    rows = found["tables"]["Error by ratio: Bessel functions and sinusoids"]
    assert [row["latent"] for row in rows] == [30, 20, 15, 12, 10, 6]
    assert all(r["MSE, solved exactly"] < r["MSE, paper's training"] for r in rows)
    assert all(row["CoD, paper's training"] > 0 for row in rows)
    assert rows[0]["MSE, solved exactly"] < 1e-9 < rows[-1]["MSE, solved exactly"]


def test_vae_on_a_folder(lab, tmp_path):
    (tmp_path / "data/intel_lab").mkdir(parents=True)
    np.savetxt(tmp_path / "data/intel_lab/temperature_grid.txt", rooms()[::4, :16], "%.2f")
    found = lab("vae", "--data", tmp_path / "data")
    assert found["data"].endswith("temperature_grid.txt")
    codecs = found["tables"]["Ratio and quality"]
    assert (codecs[0]["codec"], codecs[0]["ratio"]) == ("VAE", 2)
    assert codecs[0]["quality"] > 0.5
    bounded = [row for row in codecs if row["setting"].startswith("bound")]
    assert {row["codec"] for row in bounded} == {"LTC", "Hushfleet's codec"}
    assert all(row["largest error"] <= float(row["setting"][6:]) + 1e-9 for row in bounded)
    lives = column(found, "Lifetime, at the VAE's quality", "codec", "half dead, s")
    assert lives["no compression"] < lives["VAE"] < lives["Hushfleet's codec"]


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
def test_vq_on_a_file_whose_name_stays_text(lab, tmp_path, depth):
    shades = np.random.default_rng(0).integers(8, size=(20, 16)) * (np.iinfo(depth).max // 8)
    picture = shades.repeat(4, 0).repeat(4, 1)[:-1, :-3]  # eight kinds of tile, and ragged edges
    Image.fromarray(picture.astype(depth)).save(tmp_path / "<b>.png")
    found = lab("vq", "--data", tmp_path / "<b>.png")
    [row] = found["tables"]["Each picture at 0.1875 bits a pixel"]
    assert row["hummingbird LBG, dB"] >= row["LBG, dB"] > 55
    assert 0.1875 < row["bits sent"] < 1
    assert "<td>&lt;b&gt;</td>" in (tmp_path / "vq.html").read_text()


def test_cgan(lab):
    found = lab("cgan")
    assert "shipped shoulder" in found["data"]
    distance = column(found, "Sensor windows", "source", "energy distance")
    assert distance["real windows"] < distance["dual GAN"] < distance["total collapse"]
    rmse = column(found, "Sensor windows", "source", "RMSE")
    assert rmse["total collapse"] < rmse["real windows"]
    assert column(found, "HELLO WORLD", "step", "result")["Both undone"] == "HELLO WORLD"
    assert found["tables"]["Real and fake windows through both ciphers"][0]["came back whole"]


@pytest.mark.parametrize(
    ("paper", "data", "message"),
    [
        ("ohem", "absent", "does not exist"),
        ("ohem", "empty", "a folder with tables/*.csv"),
        ("ohem", "small.csv", "is not a diagnosis"),
        ("cce", "small.csv", "a column for each of 10 to 256 sensors"),
        ("vae", "flat.txt", "must vary"),
        ("vq", "small.csv", "as a picture"),
        ("cgan", "small.csv", "gives 0 windows"),
        ("cgan", "empty", "no data files"),
    ],
)
def test_bad_data_is_named(lab, tmp_path, paper, data, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "small.csv").write_text("a,b,c\n1,2,3\n4,5,6\n")
    np.savetxt(tmp_path / "flat.txt", np.ones((200, 10)), "%d")
    with pytest.raises(hf.InputError, match=re.escape(message)):
        lab(paper, "--data", tmp_path / data)
    assert not list(tmp_path.glob("*.html"))
