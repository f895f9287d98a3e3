from pathlib import Path

from tenseal import sealapi as seal

import hushfleet as hf
from circuits import head, uniform
from hushfleet.ckks.ring.seal import Ring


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

    ring, path = Ring(4096, plan.contract.parameters.primes[:1]), str(tmp_path / "plaintext")
    ring.encode(uniform(4), 1).save(path)
    seal.Plaintext().load(ring.context, path)
    assert parsed  # so a parse would have been seen
