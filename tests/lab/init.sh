#!/busybox sh
# shellcheck shell=dash
# A guest's first process. The kernel's command line gives it LAB_NODE and LAB_INIT.
set -e
/busybox mkdir -p /bin /new /layers
/busybox --install -s /bin
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root

for module in /modules/*; do insmod "$module"; done

mount -t tmpfs -o mode=755,size=90% root /new
cd /new
mkdir -p proc sys dev run root var/log var/lib
mkdir -m 1777 tmp var/tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
ln -s /run var/run
cp -a /etc /agent.py .
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t devtmpfs devtmpfs dev
mkdir dev/shm dev/pts
mount -t tmpfs shm dev/shm
mount -t devpts devpts dev/pts
ln -s /proc/self/fd dev/fd

mount -t tmpfs layers /layers
options=trans=virtio,version=9p2000.L,msize=524288
while read -r tag kind path; do
    mkdir -p "/new$path"
    if [ "$kind" = shared ]; then
        mount -t 9p -o "$options" "$tag" "/new$path"
        continue
    fi
    layer=/layers/$tag
    mkdir -p "$layer/host" "$layer/own" "$layer/work"
    mount -t 9p -o "$options,ro,cache=loose" "$tag" "$layer/host"
    mount -t overlay -o "lowerdir=$layer/host,upperdir=$layer/own,workdir=$layer/work" \
        "$tag" "/new$path"
done </mounts

hostname "node$LAB_NODE"
ip link set lo up
rail=0
for network in 192.0.2 198.51.100; do
    ip link set "eth$rail" mtu 9000 up
    ip address add "$network.$LAB_NODE/24" dev "eth$rail"
    chroot . /usr/bin/rdma link add "rxe$rail" type rxe netdev "eth$rail"
    rail=$((rail + 1))
done
chmod a+rw dev/infiniband/*

cat >serve <<'END'
#!/bin/bash
ulimit -l unlimited -n 65536
/usr/bin/python3 -IS /agent.py <>"$(echo /dev/vport*)" >&0
echo o >/proc/sysrq-trigger
sleep 60
END
chmod +x serve
[ "$LAB_INIT" = systemd ] || exec switch_root /new /serve

mkdir -p etc/systemd/system etc/tmpfiles.d
: >etc/tmpfiles.d/tmp.conf # or systemd would empty /tmp, where the checkout may be
printf '%032d\n' "$LAB_NODE" >etc/machine-id
for unit in systemd-udevd.service systemd-udev-trigger.service ldconfig.service \
    systemd-hwdb-update.service systemd-journal-catalog-update.service; do
    ln -s /dev/null "etc/systemd/system/$unit" # slow, and not needed here
done
mkdir etc/systemd/system-generators
for generator in lib/systemd/system-generators/*; do
    ln -s /dev/null "etc/systemd/system-generators/${generator##*/}"
done
for unit in lib/systemd/system/sysinit.target.wants/* dbus.socket; do
    [ "${unit##*/}" = systemd-journald.service ] || ln -sf /dev/null "etc/systemd/system/${unit##*/}"
done
printf '[Service]\nEnvironment=HOME=/root\nExecStart=/serve\n' >etc/systemd/system/agent.service
exec switch_root /new /lib/systemd/systemd --unit=agent.service
