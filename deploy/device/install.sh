#!/bin/sh
# Installs, upgrades or rolls back the agent on 64-bit Raspberry Pi OS. It needs no compiler.
#
#   sudo ./install.sh [--training | --no-training] [--root DIR] WHEEL
#   sudo ./install.sh --rollback
#
# Make WHEEL with `pip wheel --no-deps .` at the top of the repository. Each version gets its own
# environment, and takes over only once it works. The one before stays, as /opt/hushfleet/previous.
# An upgrade trains if the version before it did, unless an option says otherwise.
# With --root, files go under DIR, and the system's users and services are left alone.
set -eu

PROBATION_S=20  # for which a new version must run without a restart

fail() { echo "Error: $1" >&2; exit 1; }

here=$(dirname "$(readlink -f "$0")") training='' rollback='' root='' wheel=''
while [ $# -gt 0 ]; do
  case $1 in
    --training) training=yes ;;
    --no-training) training=no ;;
    --rollback) rollback=yes ;;
    --root) [ $# -gt 1 ] || fail "--root needs a folder."; root=$(readlink -m "$2"); shift ;;
    -*) fail "there is no option $1." ;;
    *) wheel=$1 ;;
  esac
  shift
done
[ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "run this with sudo."

umask 022
home=$root/opt/hushfleet
service=hushfleet-edge.service
unit=$root/etc/systemd/system/$service

check_machine() {
  [ "$(getconf LONG_BIT)" = 64 ] || fail "this system is 32-bit. Install the 64-bit Raspberry Pi OS."
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "Python is older than 3.11. Install Raspberry Pi OS Bookworm or later."
  if ! python3 -c 'import ensurepip' 2>/dev/null; then
    apt-get update
    apt-get install --yes python3-venv
  fi
}

# Make the environment in folder $1 from the pinned list $2, and try it.
build() {
  python3 -m venv --clear "$1"
  # /tmp may be in memory, of which a Pi has little.
  TMPDIR=$1 "$1/bin/pip" install --quiet --no-cache-dir --no-deps --only-binary :all: \
    --requirement "$2" "$wheel"
  "$1/bin/python" -I -c 'import hushfleet_edge.daemon'
  [ "$training" = no ] || "$1/bin/python" -I -m hushfleet_edge.training.probe ||
    fail "this machine cannot train, and nothing was changed. With --no-training it can still infer."
  cp "$here/$service" "$1"
  sync
  touch "$1/complete"
}

prepare_system() {
  settings=$root/etc/hushfleet/device.toml
  [ -e "$settings" ] || install -D -m 640 "$here/device.toml" "$settings"
  # Paths in the settings start from /etc/hushfleet, where the service cannot write.
  recordings=$root/etc/hushfleet/signal
  [ -e "$recordings" ] || ln -sfn /var/lib/hushfleet/signal "$recordings"
  [ -z "$root" ] || return 0
  id hushfleet >/dev/null 2>&1 ||
    useradd --system --user-group --groups dialout --home-dir /var/lib/hushfleet --shell /usr/sbin/nologin hushfleet
  install -d -o hushfleet -g hushfleet -m 700 /var/lib/hushfleet /var/lib/hushfleet/signal
  chgrp hushfleet "$settings"
  ln -sfn "$home/current/bin/hushfleet" /usr/local/bin/hushfleet
}

# Make version $1 the current one, with its own unit.
switch_to() {
  [ ! -e "$home/$1/$service" ] || install -D -m 644 "$home/$1/$service" "$unit"
  ln -sfn "$1" "$home/next"
  mv -T "$home/next" "$home/current"
  [ -z "$root" ] || return 0
  systemctl daemon-reload
  systemctl enable --quiet $service
}

restarts_and_stays_up() {
  systemctl restart $service || return 1
  started=$(systemctl show --property MainPID $service)
  sleep $PROBATION_S
  systemctl is-active --quiet $service && [ "$(systemctl show --property MainPID $service)" = "$started" ]
}

if [ -n "$rollback" ]; then
  new=$(readlink "$home/previous") || fail "there is no earlier version to go back to."
else
  [ -f "$wheel" ] || fail "name Hushfleet's wheel. Make it with: pip wheel --no-deps ."
  check_machine
  if [ -z "$training" ]; then
    if ls -d "$home"/current/lib/*/site-packages/flwr >/dev/null 2>&1; then training=yes; else training=no; fi
  fi
  if [ "$training" = yes ]; then list=$here/requirements-training.txt; else list=$here/requirements.txt; fi
  new=versions/$({ cat "$wheel" "$list" "$here/$service"; python3 -V; } | sha256sum | cut -c-12)
  [ -e "$home/$new/complete" ] || build "$home/$new" "$list"
fi
prepare_system

if [ -L "$home/current" ] && [ ! -L "$home/settled" ]; then  # as Hushfleet 0.1.0 left it
  cp "$unit" "$home/current/"
  cp -P "$home/current" "$home/settled"
fi
# `settled` moves last, so that a run which was cut short is not taken for done.
old=$(readlink "$home/settled" || true)
if [ "$new" = "$old" ] && [ "$(readlink "$home/current")" = "$new" ]; then
  echo "Already up to date."
  exit
fi

switch_to "$new"
# An agent that was stopped stays so. One that was running, or trying to, must now run.
state=inactive
[ -n "$root" ] || state=$(systemctl is-active $service || true)
if [ "$state" != inactive ] && ! restarts_and_stays_up; then
  journalctl --unit $service --lines 15 --no-pager >&2
  [ -n "$old" ] || fail "the agent does not stay up. Its log is above."
  switch_to "$old"
  systemctl restart $service || fail "the agent starts in neither version. Run: sudo hushfleet doctor $settings"
  fail "the agent did not stay up in ${new#*/}, so it is back on ${old#*/}. Its log is above."
fi
[ -z "$old" ] || [ "$old" = "$new" ] || ln -sfn "$old" "$home/previous"
ln -sfn "$new" "$home/settled"

for version in "$home"/versions/*; do
  case versions/${version##*/} in
    "$new" | "$(readlink "$home/previous")") ;;
    *) rm -rf "$version" ;;
  esac
done
echo "Installed ${new#*/}."
