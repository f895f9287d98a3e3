"""Pinning the records of revoked devices. `hushfleet.pins` says what that is."""

from pathlib import Path

from hushfleet.access.pki.wrapping import recipient_id
from hushfleet.pins import PinnedRecords
from hushfleet.support import files
from hushfleet.transport import BULK_TIMEOUT_S, Link
from hushfleet_owner.folder import Owner
from hushfleet_protos.members_pb2 import KeyInventory, Signer


def pin_revoked(owner: Owner, cloud: Link) -> bool:
    """Pin what the cloud holds from each revoked device key that has no pin in this folder.

    The cloud must be refusing those keys already. Return whether readers need new grants.
    """
    ledger = owner.ledger
    new_pins = {}
    names = []
    for public_key, name in ledger.device_keys.items():
        member_id = recipient_id(public_key)
        path = _path(owner, public_key)
        if public_key not in ledger.revoked or (member_id in ledger.pins and path.exists()):
            continue
        signer = Signer(name=name, public_key=public_key)
        lists = cloud.members.ListRecords(signer, timeout=BULK_TIMEOUT_S)
        pinned = PinnedRecords({each.key_id: each.digests for each in lists})
        _put(cloud, pinned)
        if pinned.pin != ledger.pins.get(member_id):
            new_pins[member_id] = pinned.pin
            names.append(f"{name} ({pinned.count:,} records)")
        files.write(path, pinned.to_bytes(), replace=True)
    if new_pins:
        ledger.record("pin", ", ".join(names), "no record can be added", pins=new_pins)
        owner.sync(cloud)
    return bool(new_pins)


def publish_again(owner: Owner, cloud: Link) -> None:
    """Send all that is pinned, for a cloud that was restored from a backup."""
    for public_key in owner.ledger.device_keys.keys() & owner.ledger.revoked:
        _put(cloud, PinnedRecords.load(_path(owner, public_key)))


def _put(cloud: Link, pinned: PinnedRecords) -> None:
    items = (
        KeyInventory(key_id=key_id, inventory=inventory.to_bytes())
        for key_id, inventory in pinned.inventories().items()
    )
    cloud.members.PutInventories(items, timeout=BULK_TIMEOUT_S)


def _path(owner: Owner, public_key: bytes) -> Path:
    name = owner.ledger.device_keys[public_key]
    return owner.path / "pins" / f"{name}-{recipient_id(public_key).hex()}"
