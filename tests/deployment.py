"""Debian roots, wheels and an emulated machine, for the tests in deploy/."""

import base64
import json
import socket
import subprocess
import sys
import time
from contextlib import suppress

PATIENCE_S = 1800  # emulation on a busy machine is very slow


def run(*command, **options):
    """Run a command that must succeed, and return all that it printed."""
    words = list(map(str, command))
    done = subprocess.run(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def pip(*arguments):
    return run(sys.executable, "-m", "pip", "--quiet", *arguments)


def download(requirements, folder, *options):
    """Fetch the wheels of a pinned list, for the Python of Debian 12."""
    only_wheels = "--no-deps", "--only-binary", ":all:", "--python-version", "3.11"
    pip("download", *only_wheels, *options, "--requirement", requirements, "--dest", folder)


def debian(folder, *options):
    """Make a root of Debian 12 unless it is there. The host's /proc and /sys stay out of it."""
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        run("rm", "-rf", draft)
        run(
            "mmdebstrap",
            "--skip=chroot/mount",
            "--dpkgopt=force-unsafe-io",
            *options,
            "bookworm",
            draft,
        )
        draft.rename(folder)
    return folder


def until(done, what, pause_s=10):
    """Wait for a condition. Under emulation each look takes seconds from what is waited for."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := done()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause_s)
    return result


class Machine:
    """An emulated PC with a USB controller and no network, booted from a copy of a root."""

    def __init__(self, root, folder):
        self._folder = folder
        disk = folder / "disk"
        run("mkfs.ext4", "-q", "-d", root, disk, "12G")
        command = f"""
            qemu-system-x86_64 -accel tcg -cpu Nehalem -m 3G -nic none -display none
            -kernel {root}/vmlinuz -initrd {root}/initrd.img -serial file:{folder}/console
            -drive file={disk},format=raw,if=virtio,cache=unsafe
            -device qemu-xhci -device virtio-serial -device virtio-rng-pci
            -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0
            -mon monitor,mode=control
        """.split()
        command += ["-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off"]
        for name in ("agent", "monitor", "sensor"):
            command += ["-chardev", f"socket,id={name},path={folder}/{name},server=on,wait=off"]
        self._qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        self._agent, self._monitor, self.sensor = map(self._connect, ("agent", "monitor", "sensor"))
        self._monitor.readline()  # its greeting
        self._ask(self._monitor, "qmp_capabilities")

    def close(self):
        self._qemu.kill()
        self._qemu.wait()
        (self._folder / "disk").unlink()

    def attempt(self, script):
        """Run a shell script as root. Return its exit code, and all that it printed."""
        arguments = ["-lec", f"exec 2>&1; cd /root; {script}"]
        start = {"path": "/bin/bash", "arg": arguments, "capture-output": True}
        pid = self._ask(self._agent, "guest-exec", start)

        def ended():
            status = self._ask(self._agent, "guest-exec-status", pid)
            return status["exited"] and status

        status = until(ended, script, pause_s=2)
        printed = base64.b64decode(status.get("out-data", "")).decode()
        with (self._folder / "transcript").open("a") as transcript:
            transcript.write(f"{time.strftime('%X')} $ {script}\n{printed}")
        return status.get("exitcode"), printed

    def run(self, script):
        code, printed = self.attempt(script)
        assert code == 0, printed + self.attempt("journalctl --lines 40 --no-pager")[1]
        return printed.strip()

    def write(self, path, text):
        self.run(f"cat > {path} <<'END'\n{text}\nEND")

    def plug_in_serial_port(self):
        port = {"driver": "usb-serial", "chardev": "sensor", "always-plugged": True}
        self._ask(self._monitor, "device_add", port)

    def _connect(self, name):
        def connected():
            assert self._qemu.poll() is None
            with suppress(OSError), socket.socket(socket.AF_UNIX) as end:
                end.connect(str(self._folder / name))
                end.settimeout(PATIENCE_S)
                return end.makefile("rw")

        return until(connected, "the emulator", pause_s=0.5)

    @staticmethod
    def _ask(channel, command, arguments=None):
        print(json.dumps({"execute": command, "arguments": arguments or {}}), file=channel)
        channel.flush()
        while "event" in (reply := json.loads(channel.readline())):
            pass
        assert "return" in reply, reply
        return reply["return"]
