#!/bin/sh
# Installs or upgrades the agent on 64-bit Raspberry Pi OS. It needs no compiler.
#
#   sudo ./install.sh [--training] [--root DIR] WHEEL
#
# Make WHEEL with `pip wheel --no-deps .` at the top of the repository. Each version gets its own
# environment, and takes over only once it works. The one before stays, as /opt/hushfleet/previous.
# With --root, files go under DIR, and the system's users and services are left alone.
set -eu

fail() { echo "Error: $1" >&2; exit 1; }

here=$(dirname "$(readlink -f "$0")") training='' root='' wheel=''
while [ $# -gt 0 ]; do
  case $1 in
    --training) training=yes ;;
    --root) [ $# -gt 1 ] || fail "--root needs a folder."; root=$(readlink -m "$2"); shift ;;
    -*) fail "there is no option $1." ;;
    *) wheel=$1 ;;
  esac
  shift
done
[ -f "$wheel" ] || fail "name Hushfleet's wheel. Make it with: pip wheel --no-deps ."
[ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "run this with sudo."
[ "$(getconf LONG_BIT)" = 64 ] || fail "this system is 32-bit. Install the 64-bit Raspberry Pi OS."
python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  fail "Python is older than 3.11. Install Raspberry Pi OS Bookworm or later."
if ! python3 -c 'import ensurepip' 2>/dev/null; then
  apt-get update
  apt-get install --yes python3-venv
fi

umask 022
home=$root/opt/hushfleet
name=$({ cat "$wheel" "$here"/requirements*.txt; echo "$training"; python3 -V; } | sha256sum | cut -c-12)
version=$home/versions/$name

if [ ! -e "$version/complete" ]; then
  python3 -m venv --clear "$version"
  # /tmp may be in memory, of which a Pi has little.
  add() { TMPDIR=$version "$version/bin/pip" install --quiet --no-cache-dir --no-deps --only-binary :all: "$@"; }
  add --requirement "$here/requirements.txt" "$wheel"
  "$version/bin/python" -I -c 'import hushfleet_edge.daemon'
  if [ -n "$training" ]; then
    add --requirement "$here/requirements-training.txt"
    "$version/bin/python" -I -m hushfleet_edge.training.probe ||
      fail "this machine cannot train, and nothing was changed. Without --training it can still infer."
  fi
  sync
  touch "$version/complete"
fi

changed=''
if [ "$(readlink "$home/current")" != "versions/$name" ]; then
  [ ! -L "$home/current" ] || ln -sfn "$(readlink "$home/current")" "$home/previous"
  ln -sfn "versions/$name" "$home/next"
  mv -T "$home/next" "$home/current"
  changed=yes
fi

unit=$root/etc/systemd/system/hushfleet-edge.service
cmp -s "$here/hushfleet-edge.service" "$unit" || changed=yes
install -D -m 644 "$here/hushfleet-edge.service" "$unit"
settings=$root/etc/hushfleet/device.toml
[ -e "$settings" ] || install -D -m 640 "$here/device.toml" "$settings"

if [ -z "$root" ]; then
  id hushfleet >/dev/null 2>&1 ||
    useradd --system --user-group --groups dialout --home-dir /var/lib/hushfleet --shell /usr/sbin/nologin hushfleet
  install -d -o hushfleet -g hushfleet -m 700 /var/lib/hushfleet
  chgrp hushfleet "$settings"
  ln -sfn "$home/current/bin/hushfleet" /usr/local/bin/hushfleet
  systemctl daemon-reload
  systemctl enable --quiet hushfleet-edge
  [ -z "$changed" ] || systemctl try-restart hushfleet-edge
fi

for old in "$home"/versions/*; do
  case versions/${old##*/} in
    "versions/$name" | "$(readlink "$home/previous")") ;;
    *) rm -rf "$old" ;;
  esac
done
if [ -n "$changed" ]; then echo "Installed $name."; else echo "Already up to date."; fi
