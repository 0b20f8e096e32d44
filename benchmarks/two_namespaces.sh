#!/usr/bin/env bash
# Runs a command as two ranks, each in a network namespace of its own. A virtual Ethernet cable with
# an MTU of 1500 joins them, and is all that they can reach. Needs Linux and iproute2, but not root.
#
#   [RATE=1gbit] benchmarks/two_namespaces.sh microscale bench dispatch
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin" WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500

if [ -z "${CABLE_END:-}" ]; then
  CABLE_END=0 exec unshare --map-root-user --net "$0" "$@"
fi

export RANK=$CABLE_END LOCAL_RANK=0 GLOO_SOCKET_IFNAME=cable$CABLE_END
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((($(nproc) + 1) / 2))}
if [ "$RANK" = 0 ]; then
  ip link add cable0 type veth peer name cable1
  FIRST=$$ CABLE_END=1 unshare --net "$0" "$@" &
  trap 'kill $! 2>/dev/null || true' EXIT
else
  nsenter --target "$FIRST" --net ip link set cable1 netns $$
fi
ip link set lo up
ip address add "192.0.2.$((RANK + 1))/24" dev "$GLOO_SOCKET_IFNAME"
ip link set "$GLOO_SOCKET_IFNAME" up
if [ -n "${RATE:-}" ]; then
  tc qdisc add dev "$GLOO_SOCKET_IFNAME" root tbf rate "$RATE" burst 128kb latency 50ms
fi
"$@"
[ "$RANK" = 1 ] || wait $!
