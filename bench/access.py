"""ABE in units of one bare pairing, and what the envelope adds to a request."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import Row, at_most, cpu_ms, main

# isort: split
from py_arkworks_bls12381 import GT, G1Point, G2Point

import hushfleet as hf
from hushfleet import records
from hushfleet.access import one_way
from hushfleet.report import Room
from rig import demo_fleet

# isort: split
from simulated import Device, owners_keys


def measure(_: Path | None) -> Iterator[Row]:
    authority = hf.Authority.create()
    pairing = cpu_ms(partial(GT.pairing, G1Point(), G2Point()), 99)
    yield Row("one pairing: ms", pairing)

    costs = {}
    for rows in (5, 25, 100):
        names = [f"attribute:{n}" for n in range(rows)]
        tags = [*names[1:], "kind:answer"]
        for kind, seal, key in (
            (
                "ciphertext-policy",
                partial(hf.seal, b"", " and ".join(names)),
                authority.issue(names),
            ),
            (
                "key-policy",
                partial(hf.seal_tagged, b"", tags),
                authority.issue_auditor(" and ".join(names[1:]), "answer"),
            ),
        ):
            sealing = partial(seal, authority.public)
            for verb, work in (("seal", sealing), ("open", partial(hf.unseal, sealing(), key))):
                name = f"{kind}, {verb}"
                cost = costs[name, rows] = cpu_ms(work) / pairing
                label = f"{name}, {rows} rows: pairings"
                yield at_most(label, cost, 15) if rows == 5 else Row(label, cost)
                if rows == 100:
                    growth = cost / costs[name, 25]
                    yield at_most(f"{name}: growth from 25 to 100 rows (4 is linear)", growth, 4.4)

    with demo_fleet() as (fleet, release):
        device = Device(fleet.enroll("pi"), release)
        windows = release.windows_per_request
        record, [made] = device.seal(windows), device.keys
        signer, period = device.bundle.credentials, made.period
        key, runner = (
            hf.SecretKey.from_bytes(period.secret_key),
            hf.Runner(release.plan, made.evaluation),
        )
        request = key.encrypt(device.latents[None])
        report = bytes(Room(windows).bytes(len(release.job_config.data.channels)))
        identity = signer.identity
        to_readers, to_cloud = map(one_way.Sender, (period.report_key, period.request_key))
        decrypt = records.checked_note(made.note, identity).open_requests(owners_keys(fleet.owner))

        def there_and_back() -> None:
            extra = to_readers.encrypt(report, record.header)
            header, body = records.wrap(record.metadata, request, to_cloud, signer.key, extra)
            label = records.checked_header(header, identity, body).metadata
            records.unwrap(label, body, decrypt)

        envelope = cpu_ms(there_and_back, 99)
        bare = cpu_ms(lambda: runner.run(key.encrypt(device.latents[None])))
        yield Row("envelope and signature, both ends: ms", envelope)
        yield at_most("envelope: % added to a request's time", 100 * envelope / bare, 5)
        size = len(record.header) + len(record.body)
        yield at_most(
            "envelope and signature: % added in bytes",
            100 * (size / (len(request) + len(report)) - 1),
            5,
        )


if __name__ == "__main__":
    main(__doc__, measure)
