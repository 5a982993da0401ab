#!/bin/bash
# The first process of a User-Mode Linux whose root is this machine's, read-only, and which has no network to the outside.
# It serves a folder over NFS 4.2, and mounts it in two network namespaces, each a client with a cache of its own.
# The kernel's command line gives FOLDER, which is writable, and whose `job.sh` is run.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
trap 'sync; echo o >/proc/sysrq-trigger; sleep 60' EXIT
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mkdir -p /dev/shm
for place in /run /dev/shm /var/lib/nfs; do mount -t tmpfs tmpfs $place; done
mount -t hostfs -o "$FOLDER" hostfs "$FOLDER"
cd "$FOLDER"
exec >guest.txt 2>&1

mkdir /run/{lib,served}
ln -s /usr/lib/uml/modules /run/lib/modules
modprobe --dirname /run --all nfsd nfsv4 veth bridge
ip link set lo up
ip link add name switch type bridge
ip address add 10.77.0.9/24 dev switch
ip link set switch up

mount -t tmpfs tmpfs /run/served
mount -t nfsd nfsd /proc/fs/nfsd
mkdir /var/lib/nfs/v4recovery
touch /var/lib/nfs/etab
exportfs -o rw,fsid=0,no_root_squash,no_subtree_check 10.77.0.0/24:/run/served
rpc.mountd --no-nfs-version 3
rpc.nfsd --no-nfs-version 3 --grace-time 10 2

for number in 1 2; do
    host=algo-$number
    ip netns add $host
    ip link add $host type veth peer name eth0 netns $host
    ip link set $host master switch up
    ip -n $host address add 10.77.0.$number/24 dev eth0
    ip -n $host link set eth0 up
    ip -n $host link set lo up
    mkdir /run/$host
    nsenter --net=/run/netns/$host unshare --uts \
        sh -c "hostname $host && mount -t nfs -o vers=4.2 10.77.0.9:/ /run/$host"
done
grep nfs4 /proc/mounts
bash job.sh
cp -r /run/served served
