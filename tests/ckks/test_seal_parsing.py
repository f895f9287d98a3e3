from pathlib import Path

from tenseal import sealapi as seal

import hushfleet as hf
from circuits import head, uniform


def test_what_seal_parses_is_the_same_whatever_a_peer_sends(monkeypatch):
    """`load` is the binding's only parser. Two peers' keys and messages share no random bytes."""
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

    def parsed_for_a_peer(seed):
        parsed.clear()
        key = hf.SecretKey.from_bytes(hf.SecretKey.generate(plan).to_bytes())
        runner = hf.Runner(plan, key.evaluation_keys())
        key.decrypt(runner.run(key.encrypt(uniform(1, 32, seed=seed))))
        return set(parsed)

    first, second = parsed_for_a_peer(1), parsed_for_a_peer(2)
    assert len(first) == len(first | second) == len(second) > 0
