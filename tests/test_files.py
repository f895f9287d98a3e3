import pytest

import hushfleet as hf
from hushfleet.ml.job_file import JobFile
from hushfleet.support import files
from hushfleet_edge.settings import DeviceSettings


@pytest.mark.parametrize(
    ("kind", "text", "hint"),
    [
        (JobFile, "[training]\nRouds = 3", "Did you mean rounds in [training]?"),
        (JobFile, "rounds = 3", "Did you mean rounds in [training]?"),
        (JobFile, "[trainng]", "Did you mean training?"),
        (JobFile, "zzz = 3", ""),
        (DeviceSettings, "[uplink]\nmax_dely = 5", "Did you mean max_delay in [uplink]?"),
    ],
)
def test_an_unknown_key_is_refused_with_the_nearest_known_one(tmp_path, kind, text, hint):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(hf.InputError, match="unknown field") as caught:
        files.read_settings(tmp_path / "a.toml", kind)
    assert caught.value.hint == hint


def test_of_two_writers_at_once_the_first_to_finish_keeps_the_name(tmp_path):
    path = tmp_path / "new" / "folder" / "file"
    with pytest.raises(hf.InputError, match="already exists"), files.drafted(path):
        files.write(path, b"first")
    assert [found.read_bytes() for found in path.parent.iterdir()] == [b"first"]
