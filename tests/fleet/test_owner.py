"""A fleet's life, from the owner's side."""

import os
import pty
import shutil
import socket
import ssl
import subprocess
import sys
import termios
import time
from datetime import timedelta
from unittest import mock

import pytest

import hushfleet as hf
from hushfleet import records
from hushfleet.access.abe import envelope
from hushfleet.access.bundles import CloudBundle, DeviceBundle, ReaderBundle
from hushfleet.access.pki import certificates, signing
from hushfleet.support.clock import SYSTEM_CLOCK
from hushfleet.support.errors import Refused, Unreachable
from hushfleet.transport import Link
from hushfleet_cli.demo.machines import free_address
from hushfleet_cloud.store import Store
from hushfleet_cloud.store.backup import back_up, restore
from hushfleet_owner import backup, changes, members, releases
from hushfleet_owner.folder import Owner
from hushfleet_owner.status import status
from simulated import Device
from support import POLICY, Fleet, hushfleet, json_lines


def test_fifty_devices_at_once_or_none(tmp_path):
    hushfleet("init", cwd=tmp_path)
    rows = [f"{n:03};role:physio;site:leeds ward=2" for n in range(50)]
    table = tmp_path / "devices.csv"
    table.write_text("\n".join(["Name;Read;Tags", *rows, "bad;a or b and c;"]))
    arguments = "enroll", "--from", table, "--out", "bundles"
    assert "data row 51" in hushfleet(*arguments, cwd=tmp_path, check=False).stderr
    assert not list(tmp_path.glob("bundles/*"))

    table.write_text("\n".join(["Name;Read;Tags", *rows]))
    hushfleet(*arguments, cwd=tmp_path)
    assert len(list(tmp_path.glob("bundles/*.bundle"))) == 50
    access = DeviceBundle.load(tmp_path / "bundles/007.bundle").device_policy.access
    assert (access.read, access.tags) == ("role:physio", ("site:leeds", "ward=2"))
    assert "is taken" in hushfleet(*arguments, cwd=tmp_path, check=False).stderr


@pytest.mark.parametrize("damage", ["changed", "swapped", "removed", "cut short"])
def test_the_ledger_shows_tampering(tmp_path, damage):
    fleet = Fleet(tmp_path)
    fleet.enroll("a"), fleet.grant("b", "x"), fleet.enroll("c")
    listed = json_lines(hushfleet("audit", "--offline", "--json", cwd=tmp_path).stdout)
    assert [event["what"].split()[0] for event in listed] == ["init", "enroll", "grant", "enroll"]

    _, second, third, last = sorted(tmp_path.glob("owner/actions/*"))
    data = second.read_bytes()
    match damage:
        case "changed":
            second.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        case "swapped":
            second.write_bytes(third.read_bytes()), third.write_bytes(data)
        case "removed":
            second.unlink()
        case "cut short":
            last.unlink()
    with pytest.raises(hf.IntegrityError):
        Owner.open(tmp_path / "owner")


def test_a_passphrase_locks_the_folder_and_its_backups(tmp_path, monkeypatch):
    owner = Owner.create(tmp_path / "owner", free_address(), tmp_path / "cloud.bundle", "horse")
    backup.back_up(owner, tmp_path / "backup")
    stored = (tmp_path / "backup").read_bytes()
    for secret in (owner.keys.signing_key[40:80], owner.ledger.generations[0].ciphertext_policy):
        assert secret not in stored

    monkeypatch.setenv("HUSHFLEET_PASSPHRASE", "donkey")
    with pytest.raises(hf.AccessDenied):
        Owner.open(owner.path)
    monkeypatch.setenv("HUSHFLEET_PASSPHRASE", "horse")
    assert backup.restore(tmp_path / "backup", tmp_path / "again").keys == owner.keys


def at_a_terminal(*arguments, typed, cwd):
    """Run a command on a terminal of its own, and type a line at each prompt."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "hushfleet_cli", *arguments]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, cwd=cwd, start_new_session=True, **streams) as running:
        os.close(theirs)
        for line in typed:
            shown = b""
            # What is typed before the echo goes off is thrown away.
            while not shown.rstrip().endswith(b":"):
                shown += os.read(ours, 1000)
            while termios.tcgetattr(ours)[3] & termios.ECHO:
                time.sleep(0.01)
            os.write(ours, line.encode() + b"\n")
        assert running.wait(120) == 0
    os.close(ours)


def test_at_a_terminal_init_asks_for_a_passphrase(tmp_path, monkeypatch):
    monkeypatch.delenv("HUSHFLEET_PASSPHRASE", raising=False)
    at_a_terminal("init", typed=["sesame"] * 2, cwd=tmp_path)
    with pytest.raises(hf.InputError, match="passphrase"):
        hf.Fleet(tmp_path / "owner")
    hf.Fleet(tmp_path / "owner", passphrase="sesame")

    at_a_terminal("init", "--owner", "a", "-o", "a.bundle", typed=[""], cwd=tmp_path)
    at_a_terminal(
        "init", "--owner", "b", "-o", "b.bundle", "--no-passphrase", typed=[], cwd=tmp_path
    )
    hf.Fleet(tmp_path / "a"), hf.Fleet(tmp_path / "b")


def test_one_command_replaces_the_clouds_keys_and_members_refuse_the_old(fleet):
    release = fleet.release_untrained()
    device, reader = (
        Device(fleet.enroll("pi"), release),
        fleet.grant("physio", *POLICY.split(" and ")),
    )
    device.send()
    fleet.settle()
    waiting = device.seal()  # for the old keys, and still in the device's queue
    stolen = CloudBundle.load(fleet.folder / "cloud.bundle")

    hushfleet("rekey-cloud", cwd=fleet.folder)
    fleet.owner.ledger.catch_up()
    with pytest.raises(Unreachable, match="keys that the owner has replaced"):
        status(fleet.owner)
    fleet.stop("cloud")
    fleet.start_cloud("--bundle", fleet.folder / "cloud-2.bundle")
    assert [each.lagging for each in fleet.devices()] == [True]
    device.catch_up()
    device.send(waiting, device.seal())
    fleet.settle()
    assert len(reader.answers()) == 9
    assert [each.lagging for each in fleet.devices()] == [False]
    newest = records.WrappedKeys.from_bytes(signing.Signed.from_bytes(device.keys[-1].note).payload)
    with pytest.raises(hf.AccessDenied):
        envelope.unseal_any(newest.requests, stolen.keys)

    # A thief serves at the same address, with the old bundle.
    changes.renew(fleet.owner)
    fleet.stop("cloud")
    places = "--bundle", fleet.folder / "cloud.bundle", "--data", fleet.folder / "thief"
    fleet.start("thief", "cloud", "serve", *places, "--workers", 1)
    fleet.wait(lambda: "listening" in fleet.log("thief"), "the thief", 60)
    for call in (device.send, reader.answers, hf.Reader(fleet.folder / "physio.bundle").answers):
        with pytest.raises(Unreachable, match="keys that the owner has replaced"):
            call()


def test_an_old_backup_catches_up_and_a_forked_one_is_stopped(fleet):
    backup.back_up(fleet.owner, fleet.folder / "backup")
    leaver = fleet.grant("leaver", "x")
    changes.revoke(fleet.owner, "leaver")

    hushfleet("restore", "backup", "--owner", "restored", cwd=fleet.folder)
    restored = Owner.open(fleet.folder / "restored")
    assert restored.ledger.generations == fleet.owner.ledger.generations
    changes.renew(restored)
    with pytest.raises(Refused):
        leaver.answers()

    forked = backup.restore(fleet.folder / "backup", fleet.folder / "forked")
    members.grant(forked, "other", ["x"], fleet.folder / "other.bundle")
    with pytest.raises(hf.IntegrityError, match="two copies"):
        changes.renew(forked)


def test_a_member_that_a_restored_folder_never_knew_is_shut_out(fleet):
    backup.back_up(fleet.owner, fleet.folder / "backup")
    ghost, lost = fleet.grant("ghost", "x"), Device(fleet.enroll("lost"), None)
    lost.catch_up()
    restored = backup.restore(fleet.folder / "backup", fleet.folder / "restored")
    assert "lost is not in the owner's ledger" in status(restored).warnings[0]
    time.sleep(1)  # certificates count in whole seconds
    changes.renew(restored)
    for call in (ghost.fleet, lost.catch_up):
        with pytest.raises(Refused):
            call()


def test_a_revocation_waits_for_the_cloud_and_says_so(fleet):
    leaver = fleet.grant("leaver", "x")
    fleet.stop("cloud")
    with pytest.raises(Unreachable, match="recorded, but not yet in force"):
        changes.revoke(fleet.owner, "leaver")
    fleet.start_cloud()
    assert "has not reached the cloud" in status(fleet.owner).warnings[0]
    changes.revoke(fleet.owner, "leaver")
    assert (status(fleet.owner).warnings, len(fleet.owner.ledger.generations)) == ([], 2)
    with pytest.raises(Refused):
        leaver.answers()


def test_renewal_and_a_move_reach_members_with_no_visit(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "LIFETIME", timedelta(days=30))
        fleet = Fleet(tmp_path)
        device, reader = Device(fleet.enroll("pi"), None), fleet.grant("physio", "x")
    shutil.copy(tmp_path / "physio.bundle", tmp_path / "away.bundle")
    with fleet:
        assert len(status(fleet.owner).warnings) == 3
        failed = hushfleet("status", "--check", "--silent-after", 0, cwd=tmp_path, check=False)
        assert "near their end: cloud, pi, physio" in failed.stderr
        old, new = fleet.owner.ledger.cloud, free_address()
        with pytest.raises(Unreachable):
            changes.renew(fleet.owner, new)
        assert fleet.owner.ledger.cloud == old

        fleet.start_cloud("--listen", new, name="moved")
        fleet.wait(lambda: "listening" in fleet.log("moved"), "the new address", 60)
        changes.renew(fleet.owner, new)
        for name in ("cloud", "moved"):
            fleet.wait(lambda name=name: "renewed certificate" in fleet.log(name), "a renewal", 60)
        device.catch_up(), reader.fleet()
        fleet.stop("cloud")

        assert (status(fleet.owner).warnings, fleet.devices()[0].lagging) == ([], False)
        for bundle in (device.bundle, ReaderBundle.load(tmp_path / "physio.bundle")):
            assert (
                bundle.credentials.cloud,
                bundle.credentials.identity.expiry_warning(time.time()),
            ) == (new, None)
        device.catch_up()
        assert len(hf.Reader(tmp_path / "away.bundle", cloud=str(new)).fleet()) == 1
        assert served_identity(fleet, new).expiry_warning(time.time()) is None


def test_a_fleet_that_was_left_alone_for_five_years_still_works(tmp_path):
    long_ago = time.time() - 5 * 366 * 86_400
    with mock.patch.object(SYSTEM_CLOCK, "now", return_value=long_ago):
        fleet = Fleet(tmp_path)
        bundle, physio = fleet.enroll("pi"), fleet.grant("physio", "role:physio", "site:test")
    assert bundle.credentials.identity.issued.timestamp() < long_ago + 1
    with fleet:
        Device(bundle, fleet.release_untrained()).send()
        assert len(physio.answers()) == 3
        assert status(fleet.owner).warnings == []

        with mock.patch.object(certificates, "LIFETIME", timedelta(days=730)):
            fleet.enroll("as-of-old")
        assert "run `hushfleet renew` once" in status(fleet.owner).warnings[0]
        changes.renew(fleet.owner)
        assert status(fleet.owner).warnings == []


def test_a_fleet_whose_certificates_have_all_expired_can_be_revived(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "LIFETIME", timedelta(hours=-1))
        fleet = Fleet(tmp_path)
        fleet.enroll("pi")
    changes.renew_by_hand(fleet.owner, tmp_path / "carried")
    shutil.copy(tmp_path / "carried/cloud.terms", tmp_path)
    with fleet:
        with pytest.raises(Unreachable):
            Device(DeviceBundle.load(tmp_path / "pi.bundle"), None).catch_up()
        shutil.copy(tmp_path / "carried/pi.terms", tmp_path)
        Device(DeviceBundle.load(tmp_path / "pi.bundle"), None).catch_up()
        assert not fleet.devices()[0].lagging


def served_identity(fleet, address):
    admin, pair = fleet.owner.admin, fleet.folder / "admin.pem"
    pair.write_bytes(admin.certificate + admin.key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(cadata=admin.authority.decode())
    tls.load_cert_chain(pair)
    tls.set_alpn_protocols(["h2"])
    plain = socket.create_connection((address.host, address.port))
    with tls.wrap_socket(plain, server_hostname=certificates.CLOUD_NAME) as secure:
        served = ssl.DER_cert_to_PEM_cert(secure.getpeercert(binary_form=True))
    return certificates.identify(served.encode(), admin.authority)


def test_a_revocation_issues_each_reader_one_new_key(fleet):
    def keys():
        stayer.fleet()
        return ReaderBundle.load(fleet.folder / "stayer.bundle").keys

    stayer, leavers = fleet.grant("stayer", "x"), [fleet.grant(name, "x") for name in "abc"]
    before = keys()
    changes.revoke(fleet.owner, "a", "B")
    for leaver in leavers[:2]:
        with pytest.raises(Refused):
            leaver.fleet()
    assert (len(keys()), keys()[:1]) == (2, before)

    for path in fleet.owner.path.glob("issued/*"):
        path.write_bytes(b"damaged")
    changes.revoke(fleet.owner, "c")
    for key, authority in zip(keys(), fleet.owner.ledger.generations, strict=True):
        assert hf.unseal(hf.seal(b"data", "x", authority.public), key) == b"data"


def test_two_commands_at_once_lose_no_action(fleet):
    slow, hasty = Owner.open(fleet.owner.path), Owner.open(fleet.owner.path)
    fleet.grant("leaver", "x"), changes.revoke(fleet.owner, "leaver")
    with pytest.raises(hf.InputError, match="another command"):
        members.grant(hasty, "late", ["x"], fleet.folder / "late.bundle")
    assert not (fleet.folder / "late.bundle").exists()
    changes.renew(slow)
    actions = Owner.open(fleet.owner.path).ledger.actions
    assert [action.verb for action in actions] == ["init", "grant", "revoke", "renew"]


def test_a_restored_folder_neither_goes_back_to_its_model_nor_loses_a_release(fleet):
    fleet.release_untrained()
    backup.back_up(fleet.owner, fleet.folder / "backup")
    back_up(Store(fleet.data), fleet.folder / "cloud.backup")
    fleet.release_untrained()
    for name in ("early", "late"):
        backup.restore(fleet.folder / "backup", fleet.folder / name)
    early, late = (Owner.open(fleet.folder / name) for name in ("early", "late"))
    assert early.try_to_sync()
    with pytest.raises(hf.InputError, match="older-model is from the backup"):
        releases.release(early)
    with Link(late.admin) as cloud:
        late.sync(cloud)  # it learns of release 2, and is cut off before it has a copy

    fleet.stop("cloud")
    restore(fleet.folder / "cloud.backup", Store(fleet.folder / "restored"))
    fleet.start_cloud("--data", fleet.folder / "restored")
    with pytest.raises(hf.InputError, match="release 2 is in neither"):
        changes.renew(late)
    changes.renew(early)
    assert releases.in_use(late).version == 2
