"""A PostgreSQL and a MinIO of a test's own, on loopback, which it may kill and start again."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import psycopg

from hushfleet_cli.demo.machines import free_address
from hushfleet_cloud.store.bucket import Bucket, BucketOutage

S3_KEYS = {"AWS_ACCESS_KEY_ID": "hushfleet", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}
POSTGRES_PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
# PostgreSQL and PgBouncer will not run as root.
UNPRIVILEGED = {"user": "postgres", "cwd": "/"} if os.geteuid() == 0 else {}
BALANCER = """
defaults
    mode tcp
    timeout connect 2s
    timeout client 5m
    timeout server 5m
    retries 3
    option redispatch 1
listen hushfleet
    bind {address}
    balance roundrobin
{servers}"""


def wait_until(done, what, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := done()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def connects(url):
    with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url):
        return True


class Server:
    """It runs for a `with` block. Subclasses have `command`, `options` and `answers`."""

    def __init__(self, parent=None):
        self.address = free_address()
        self.folder = Path(tempfile.mkdtemp(prefix="hushfleet-", dir=parent))
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        self.process = subprocess.Popen(list(map(str, self.command)), **quiet, **self.options)
        wait_until(lambda: self.process.poll() is not None or self.answers(), self.command[0])
        assert self.process.poll() is None, f"{self.command[0]} has stopped"

    def processes(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children()]

    def signal(self, number):
        """Send a signal to each of its processes, and return them."""
        self.process.send_signal(signal.SIGSTOP)  # so that it starts no more
        processes = self.processes()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes

    def kill(self):
        if self.process and self.process.poll() is None:
            killed = self.signal(signal.SIGKILL)
            self.process.wait()
            wait_until(lambda: not any(map(_is_alive, killed)), "its children to end")


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


class Postgres(Server):
    options = UNPRIVILEGED

    def __init__(self):
        super().__init__()
        if UNPRIVILEGED:
            shutil.chown(self.folder, "postgres")
        data = "-D", self.folder / "data"
        initdb = POSTGRES_PROGRAMS / "initdb", *data, "--auth=trust", "-U", "hushfleet", "--no-sync"
        subprocess.run(initdb, check=True, capture_output=True, **self.options)
        listen = "-h", self.address.host, "-p", self.address.port, "-k", self.folder
        self.command = POSTGRES_PROGRAMS / "postgres", *data, *listen
        self.url = f"postgresql://hushfleet@{self.address}/postgres"

    def answers(self):
        return connects(self.url)

    def execute(self, *statements):
        with psycopg.connect(self.url, autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement)


class Minio(Server):
    """Clients need S3_KEYS in their environment."""

    def __init__(self):
        super().__init__()
        (self.folder / "bucket").mkdir()
        self.command = shutil.which("minio"), "server", "--address", self.address, self.folder
        user, password = S3_KEYS.values()
        login = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
        alone = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(self.folder / ".home")}
        self.options = {"env": login | alone}

    def answers(self):
        with contextlib.suppress(BucketOutage):
            Bucket(self.new_prefix()).put("probe", b"")
            return True

    def new_prefix(self):
        return f"http://{self.address}/bucket/{secrets.token_hex(4)}"


def objects_in(url):
    """Return each object's size by its name, as the store itself lists them."""
    listed = Bucket(url)._store.list().collect()
    return {item["path"]: item["size"] for item in listed}


def balancer_config(folder, address, replicas):
    """Write the settings of an HAProxy in front of some replicas, and return their path."""
    servers = "".join(f"    server replica{n} {each}\n" for n, each in enumerate(replicas))
    path = folder / "haproxy.cfg"
    path.write_text(BALANCER.format(address=address, servers=servers))
    return path
