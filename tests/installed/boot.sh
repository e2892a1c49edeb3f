#!/bin/sh
# Boots systemd twice as PID 1 of throwaway namespaces, on an overlay of / that lives in memory.
# Only SCRATCH is shared with this machine, as /check. Run it under `unshare --mount`.
#   boot.sh SCRATCH [probe]
set -eu
scratch=$1
layer=$scratch/layer
root=$layer/root

if [ "${2:-}" = init ]; then
    mount -t proc proc "$root/proc"
    mount --bind "$root/proc/sys" "$root/proc/sys"
    mount -o remount,bind,ro "$root/proc/sys"
    mount -t sysfs -o ro sysfs "$root/sys"
    mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
    mount -t tmpfs -o mode=755 tmpfs "$root/run"
    mount -t tmpfs -o mode=1777 tmpfs "$root/tmp"
    mount -t tmpfs -o mode=755 tmpfs "$root/dev"
    cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty "$root/dev"
    mkdir "$root/dev/pts" "$root/dev/shm"
    mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
    ln -s pts/ptmx "$root/dev/ptmx"
    mount -t tmpfs -o mode=1777 tmpfs "$root/dev/shm"
    mount --bind "$scratch/shared" "$root/check"
    cd "$root"
    pivot_root . .old
    umount -l /.old
    mount --make-rshared /
    exec setpriv --bounding-set -sys_time,-sys_module,-sys_boot,-sys_rawio \
        env -i container=other SYSTEMD_UNIT_PATH=/check/units:/etc/systemd/system \
        SYSTEMD_GENERATOR_PATH=/nonexistent /lib/systemd/systemd --system --unit="$3"
fi

mkdir "$layer"
mount -t tmpfs tmpfs "$layer"
mkdir "$layer/upper" "$layer/work" "$root"
chmod 755 "$layer/upper"
mount -t overlay -o "lowerdir=/,upperdir=$layer/upper,workdir=$layer/work" overlay "$root"
mkdir "$root/check" "$root/.old"
# None of this machine's own units or installs may take part.
for path in etc/systemd/system opt/tokenbooth var/lib/tokenbooth var/cache/tokenbooth \
    var/backups/tokenbooth etc/tokenbooth usr/local/bin/tokenbooth var/log/journal; do
    rm -rf "${root:?}/$path"
done
mkdir -p "$root/etc/systemd/system" "$root/var/log/journal"

boot() {
    unshare --pid --fork --kill-child --mount --net --uts --ipc --cgroup sh "$0" "$scratch" init "$1"
}
if [ "${2:-}" = probe ]; then
    boot probe.service
else
    boot driver@first_boot.service && boot driver@second_boot.service
fi
