# The machine's first process. The second serial port is resume.py's until the server has started or failed.
# From then on, it answers each line with a line of leftovers.
set -e
export PATH=/usr/sbin:/usr/bin HOME=/root
export SSL_CERT_FILE=/dev/null  # The usual authorities take seconds to load, and the registry has no TLS.
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs run /run
mount -t tmpfs tmp /tmp
modprobe -a virtio_net overlay
busybox ip link set lo up
busybox ip link set eth0 up
busybox ip address add 10.0.2.15/24 dev eth0
exec </dev/ttyS1 >/dev/ttyS1
stty -echo

# To a breaker, each cut is an early crash. A sandbox whose create was interrupted must not go while it is being
# read. What an interrupted snapshot leaves is removed after snapshot_timeout.
cat >/run/sandkeeper.toml <<END
listen = "10.0.2.15:50051"
allow_insecure = true
data_dir = "/mnt/sandkeeper"
log_level = "warning"
insecure_registries = ["10.0.2.100/32"]
registry_allowed_networks = ["10.0.2.100"]
breaker_threshold = 1000000
claim_grace_period = 3600
snapshot_timeout = 60
local_pool = 1
END
cd /opt/sandkeeper
{ bin/python -P checkout/tests/hosts/power/resume.py --config /run/sandkeeper.toml </dev/ttyS1 & } |
  sed -u '/is listening/q'
echo end

set +e
while read -r _; do
  cd /mnt/sandkeeper/local
  {
    find sandboxes snapshots layers running trash volumes/* images/*/holds -mindepth 1 -maxdepth 1 2>/dev/null
    pgrep --full -- '-Xsandkeeper=[0-9a-f]+/' | sed 's/^/process-/'
    find /sys/fs/cgroup -type d -name 'sandkeeper-*-*' | while read -r group; do
      [ -d "pool/${group##*-}" ] || echo "$group"
    done
  } | xargs echo
done
