import alembic.autogenerate
import alembic.migration
import grpc
import pytest
import sqlalchemy as sa
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.access.pki.certificates import CLOUD_NAME, Role
from hushfleet.support.errors import Unreachable
from hushfleet.transport import Link
from hushfleet_cloud.store import Store, backup, tables
from hushfleet_edge.storage import Spool
from hushfleet_owner.folder import Owner
from hushfleet_protos.reading_pb2 import StatusQuery
from hushfleet_protos.reading_pb2_grpc import ReadingStub
from support import Fleet, hushfleet, write_site


@pytest.mark.filterwarnings("ignore:.*expression-based index")
def test_the_migrations_build_the_tables_that_the_code_uses(tmp_path):
    store = Store(tmp_path)
    store.migrate()
    with store.database.engine.connect() as connection:
        context = alembic.migration.MigrationContext.configure(connection)
        assert alembic.autogenerate.compare_metadata(context, tables.metadata) == []


def test_only_this_fleets_certificates_connect(fleet, tmp_path):
    admin = fleet.owner.admin
    stranger = Owner.create(tmp_path / "other", admin.cloud, tmp_path / "other.bundle").admin
    clouds_own = fleet.owner.credentials("cloud", Role.CLOUD, admin.key, admin.cloud)
    for credentials, cause in (
        (stranger, "another fleet's"),
        (replace(stranger, authority=admin.authority), "no answer"),
        (clouds_own, "no answer"),
    ):
        with pytest.raises(Unreachable, match=cause), Link(credentials) as cloud:
            cloud.reading.GetStatus(StatusQuery(), timeout=10)

    def trusting_the_cloud(*key_and_certificate):
        tls = grpc.ssl_channel_credentials(admin.authority, *key_and_certificate)
        options = [("grpc.ssl_target_name_override", CLOUD_NAME)]
        return grpc.secure_channel(str(admin.cloud), tls, options)

    with trusting_the_cloud(admin.key, admin.certificate) as channel:
        ReadingStub(channel).GetStatus(StatusQuery(), timeout=10)
    for channel in (
        trusting_the_cloud(),
        trusting_the_cloud(stranger.key, stranger.certificate),
        grpc.insecure_channel(str(admin.cloud)),
    ):
        with channel, pytest.raises(grpc.RpcError) as caught:
            ReadingStub(channel).GetStatus(StatusQuery(), timeout=10)
        assert caught.value.code() is grpc.StatusCode.UNAVAILABLE


def test_a_device_answers_while_the_cloud_is_down_and_delivers_later(fleet):
    fleet.release_untrained()
    site = write_site(fleet.folder / "data", 0, rows=100)
    fleet.enroll("pi", source={"files": ["data"]})
    first = fleet.replay("pi")

    fleet.stop("cloud")
    (site / "more.csv").write_text((site / "run.csv").read_text())
    fleet.start("pi", "edge", "run", fleet.folder / "pi.toml", "--once")
    fleet.wait(Spool(fleet.folder / "pi.state/queue").listed, "a queued record", 60)
    assert "no answer from the cloud" in hushfleet("status", cwd=fleet.folder, check=False).stderr
    fleet.start_cloud()
    fleet.wait(lambda: fleet.finished("pi"), "delivery", 120)
    fleet.settle()

    physio = fleet.grant("physio", "role:physio", "site:test")
    assert physio.answers()["window"].to_list() == list(range(len(first) * 4 // 3))


def test_the_cloud_is_never_made_a_reader(tmp_path):
    fleet = Fleet(tmp_path)
    with pytest.raises(hf.InputError, match="the cloud's alone"):
        fleet.grant("reader", "Role:Compute")
    for policies in ({"read": "a or role:compute"}, {"signal": "1 of (role:compute)"}):
        with pytest.raises(hf.InputError, match="so the cloud could read"):
            fleet.enroll("pi", **policies)
    assert not list(tmp_path.glob("[rp]*.bundle"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init"], "owner already exists"),
        (["init", "--owner", "second"], "cloud.bundle already exists"),
        (["init", "--owner", "second", "--cloud", "nowhere"], "not HOST:PORT"),
        (["status", "--owner", "absent"], "Run `hushfleet init`"),
        (["enroll", "../pi", "--read", "a"], "cannot be a name"),
        (["release"], "Run `hushfleet train` first"),
        (["train", "absent.toml"], "cannot read absent.toml"),
        (["read", "cloud.bundle"], "is a Hushfleet cloud bundle, but a reader bundle is needed"),
    ],
)
def test_a_mistake_gets_its_cause_and_remedy(tmp_path, arguments, message):
    hushfleet("init", cwd=tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert message in hushfleet(*arguments, cwd=tmp_path, check=False).stderr
    assert sorted(tmp_path.rglob("*")) == before
    assert {path.stat().st_mode & 0o077 for path in before} == {0}


def test_commits_are_durable_whatever_the_servers_default(tmp_path, postgres):
    with Store(tmp_path).database.migrating() as connection:
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2  # FULL
    with Store(postgres).database.migrating() as connection:
        name = connection.exec_driver_sql("SELECT current_database()").scalar()
        connection.exec_driver_sql(f"ALTER DATABASE {name} SET synchronous_commit = off")
    assert Store(postgres).database.value(sa.text("SHOW synchronous_commit")) == "on"


def test_a_file_that_is_no_backup_is_refused(tmp_path):
    for name, data in {"text": b"x" * 5000, "empty": b""}.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(hf.InputError, match=name):
            backup.restore(tmp_path / name, Store(tmp_path / "data"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "text"]
