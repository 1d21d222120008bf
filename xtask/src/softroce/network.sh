# Gives this host its name, address and device, then waits until every host has its own.
set -e
PATH=$PATH:/usr/sbin:/sbin
echo "host$HOST_INDEX" >/proc/sys/kernel/hostname
{
    echo "127.0.0.1 localhost"
    for ((host = 0; host < HOST_COUNT; host++)); do echo "192.0.2.$((host + 1)) host$host"; done
} >/etc/hosts.new
mv -f /etc/hosts.new /etc/hosts
ip link set lo up
ip addr add "192.0.2.$((HOST_INDEX + 1))/24" dev eth0
# Room for the largest RoCE payload, 4096 bytes.
ip link set eth0 mtu 4200 up
rdma link add rxe0 type rxe netdev eth0
ulimit -l unlimited
ulimit -n 65536

: >"/run/job/.ready$HOST_INDEX"
for ((host = 0; host < HOST_COUNT; host++)); do
    until [ -e "/run/job/.ready$host" ]; do sleep 0.2; done
done
set +e
