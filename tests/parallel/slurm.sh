#!/usr/bin/env bash
# Starts or stops a one-node Slurm for the tests. It runs as the current user, and listens on loopback only.
# Needs Debian's slurmctld, slurmd, slurm-client and munge. Clients need SLURM_CONF=DIRECTORY/slurm.conf.
set -euo pipefail
usage="Usage: $0 start|stop DIRECTORY"
directory=$(realpath -m "${2:?$usage}")
export SLURM_CONF=$directory/slurm.conf PATH=$PATH:/usr/sbin

start_slurm() {
  # With NoInAddrAny, the daemons listen on the address of the host name.
  if getent ahostsv4 "$(hostname)" | grep -qv '^127\.'; then
    echo "$(hostname) does not resolve to a loopback address, so Slurm would listen on the network." >&2
    exit 1
  fi
  mkdir -p "$directory"/{state,spool}
  mungekey --create --force --keyfile "$directory/munge.key"
  cat > "$SLURM_CONF" <<CONF
ClusterName=dacli
SlurmctldHost=$(hostname -s)($(hostname))
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$directory/munge.socket
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
SlurmctldLogFile=$directory/slurmctld.log
SlurmdLogFile=$directory/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
NodeName=$(hostname -s) NodeAddr=$(hostname) CPUs=4 RealMemory=32000
PartitionName=test Nodes=ALL Default=YES MaxTime=60
CONF
  munged --force --key-file "$directory/munge.key" --socket "$directory/munge.socket" \
    --pid-file "$directory/munged.pid" --log-file "$directory/munged.log" --seed-file "$directory/munged.seed"
  slurmctld -c
  slurmd
  for _ in {1..60}; do
    [ "$(sinfo --noheader --format=%T)" = idle ] && return
    sleep 0.5
  done
  echo "The node is not idle after 30 s. See the logs in $directory." >&2
  exit 1
}

stop_slurm() {
  [ -f "$directory/slurmctld.pid" ] && scancel --me || true
  for daemon in slurmd slurmctld munged; do
    if pid=$(cat "$directory/$daemon.pid" 2>/dev/null) && [ "$(ps -o comm= -p "$pid")" = $daemon ]; then
      kill "$pid"
      timeout 30 tail --pid "$pid" --sleep-interval 0.1 --follow /dev/null || true
    fi
  done
}

case $1 in
  start) start_slurm ;;
  stop) stop_slurm ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
