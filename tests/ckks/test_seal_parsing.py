from pathlib import Path

from tenseal import sealapi as seal

import hushfleet as hf
from circuits import head, uniform


def test_seal_parses_nothing(monkeypatch, tmp_path):
    """`load` is the binding's only parser."""
    parsed = []

    def recording(load):
        def record(self, *context_and_path):
            parsed.append(Path(context_and_path[-1]).read_bytes())
            return load(self, *context_and_path)

        return record

    plan = hf.compile(head(), uniform(64, 32))
    for kind in vars(seal).values():
        if isinstance(kind, type) and hasattr(kind, "load"):
            monkeypatch.setattr(kind, "load", recording(kind.load))

    key = hf.SecretKey.from_bytes(hf.SecretKey.generate(plan).to_bytes())
    runner = hf.Runner(plan, key.evaluation_keys())
    key.decrypt(runner.run(key.encrypt(uniform(1, 32))))
    assert not parsed

    settings, path = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS), str(tmp_path / "settings")
    settings.save(path)
    settings.load(path)
    assert parsed  # so a parse would have been seen
