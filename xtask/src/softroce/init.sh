#!/bin/busybox sh
# The guest's first process: mounts the machine's files, then runs the job among them.
/bin/busybox --install -s /bin
set -e
while read -r module; do insmod "/modules/$module"; done </modules/order

# The guest may write anywhere, but its writes stay in its own memory.
mkdir /machine /changes /guest
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" machine /machine
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/machine,upperdir=/changes/upper,workdir=/changes/work root /guest

mount -t proc proc /guest/proc
mount -t sysfs sys /guest/sys
mount -t devtmpfs dev /guest/dev
mkdir -p /guest/dev/shm /guest/dev/pts /guest/run/job
mount -t devpts pts /guest/dev/pts
mount -t tmpfs shm /guest/dev/shm
# A checkout may be in the machine's /dev/shm.
for folder in /machine/dev/shm/*/; do
    inside=/guest${folder#/machine}
    if [ -d "$folder" ]; then mkdir "$inside" && mount --bind "$folder" "$inside" || true; fi
done
ln -s /proc/self/fd /guest/dev/fd
mount -t 9p -o "$options" job /guest/run/job

chroot /guest /bin/bash /run/job/.start </guest/dev/null

# Others may still need this host's device. The runner ends all the guests together.
while sleep 3600; do :; done
