"""A real Slurm cluster with accounting. Each host is a set of namespaces, and a private bridge connects them."""

import os
import shlex
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import wait_until

PROGRAMS = "slurmctld", "slurmd", "slurmdbd", "mariadbd", "my_print_defaults", "munged", "ip"
HOSTS = {"fat": "10.9.0.1", "cards": "10.9.0.2", "plain": "10.9.0.3"}
"""The first is also the controller and the login node."""

CONF = """
ClusterName=test
SlurmctldHost=fat
SlurmUser=root
AuthInfo=socket={directory}/munge.sock,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
MinJobAge=3600
AccountingStorageType=accounting_storage/slurmdbd
AccountingStoragePass={directory}/munge.sock
AccountingStorageEnforce=limits,qos
JobSubmitPlugins=lua
JobRequeue=0
MaxArraySize=3
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu,scratch
NodeName=fat CPUs=16 RealMemory=16000 Features=intel
NodeName=cards CPUs=8 RealMemory=8000 Features=amd,nvlink Gres=gpu:a100:2,gpu:t4:1,scratch:4
NodeName=plain CPUs=2
PartitionName=main Nodes=fat,cards Default=YES GraceTime=300
PartitionName=pair Nodes=fat,cards MaxCPUsPerNode=1 GraceTime=300
PartitionName=urgent Nodes=fat PriorityTier=2
PartitionName=short Nodes=fat MaxTime=30
PartitionName=hidden Nodes=cards Hidden=YES MaxTime=1-00:00:00
PartitionName=by-qos Nodes=fat QOS=brief
PartitionName=closed Nodes=fat State=DOWN
PartitionName=plain Nodes=plain
PartitionName=by-cpu Nodes=fat MaxMemPerCPU=500
PartitionName=by-gpu Nodes=cards DefCpuPerGPU=3
PartitionName=fixed Nodes=fat DefMemPerCPU=700
"""
DBD_CONF = """
DbdHost=fat
SlurmUser=root
AuthInfo=socket={directory}/munge.sock
PidFile={directory}/slurmdbd.pid
LogFile={directory}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
"""
GRES_CONF = """
NodeName=cards Name=gpu Type=a100 File={directory}/gpu[0-1]
NodeName=cards Name=gpu Type=t4 File={directory}/gpu2
NodeName=cards Name=scratch Count=4 Flags=CountOnly
"""
POLICY = """
function slurm_job_submit(job)
    local forbidden = ({["by-cpu"] = job.min_mem_per_node, ["by-gpu"] = job.min_mem_per_node or job.min_mem_per_cpu,
                        ["fixed"] = job.min_mem_per_node or job.min_mem_per_cpu or job.mem_per_tres})[job.partition]
    if forbidden then
        slurm.log_user("this partition forbids that memory option")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""
DATABASE = """
options="--no-defaults --user=root --datadir=$PWD/db --innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0"
mariadb-install-db $options --skip-name-resolve --skip-test-db >db.log
mariadbd $options --socket=$PWD/db.sock --bind-address=127.0.0.1 --skip-grant-tables >>db.log 2>&1 &
"""
ACCOUNTS = """
sacctmgr -i add cluster test
sacctmgr -i add qos few MaxSubmitJobsPerUser=2
sacctmgr -i add qos closed MaxSubmitJobsPerUser=0
sacctmgr -i add qos brief MaxWall=20
sacctmgr -i modify user root set qos+=few,closed,brief
"""


class Cluster:
    def __init__(self, directory, namespace_processes):
        self.directory, self.namespace_processes = directory, namespace_processes
        self._cluster_env = os.environ | {"SLURM_CONF": f"{directory}/slurm.conf"}
        self.env = {"SLURM_CONF": f"{directory}/slurm.conf", "PATH": f"{directory}/bin:{os.environ['PATH']}"}
        """The variables with which a launch reaches the cluster."""

    def get_nsenter_command(self, host="fat"):
        namespaces = {"net": "net", "uts": "uts", "mount": "mnt", "pid": "pid_for_children"}
        flags = [f"--{flag}=/proc/{self.namespace_processes[host].pid}/ns/{name}" for flag, name in namespaces.items()]
        return ["nsenter", *flags, "env", f"--chdir={self.directory}"]

    def run_command(self, *command, host="fat", check=True):
        command = [*self.get_nsenter_command(host), *map(str, command)]
        return subprocess.run(command, env=self._cluster_env, text=True, stdout=subprocess.PIPE, check=check).stdout

    def run_script(self, script, host="fat"):
        return self.run_command("bash", "-ec", script, host=host)

    def get_job(self, directory):
        """Return scontrol's fields for the job of the cell in `directory`."""
        shown = self.run_command("scontrol", "show", "job", directory.job.read_text().split()[0])
        return dict(word.split("=", 1) for word in shown.split() if "=" in word)

    def _write_clients(self):
        """Write wrappers of Slurm's commands for outside processes. Root would see hidden partitions by default."""
        (self.directory / "bin").mkdir()
        for name in "sbatch", "scontrol", "squeue", "srun":
            user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if name == "scontrol" else []
            command = shlex.join([*self.get_nsenter_command(), *user, name])
            (self.directory / "bin" / name).write_text(f'#!/bin/sh\nPATH="${{PATH#*:}}"\nexec {command} "$@"\n')
            (self.directory / "bin" / name).chmod(0o755)

    def _connect_hosts(self):
        self.run_script("ip link add name lan type bridge; ip link set lan up")
        for number, (host, address) in enumerate(HOSTS.items()):
            device = "eth" if number else "lan"
            if number:
                first_pid, second_pid = (self.namespace_processes[name].pid for name in ("fat", host))
                link = f"ip link add name to{number} master lan up type veth peer name eth netns {second_pid}"
                subprocess.run(["nsenter", f"--net=/proc/{first_pid}/ns/net", *link.split()], check=True)
            network = f"ip addr add {address}/24 dev {device}; ip link set {device} up; ip link set lo up"
            self.run_script(f"hostname {host}; mount --bind hosts /etc/hosts; {network}", host)

    def _start_daemons(self):
        self.run_script(f"mkdir db state; {DATABASE}")
        self.run_script("for i in 0 1 2; do mknod gpu$i c 1 3; done; mungekey -c -k munge.key")
        files = " ".join(f"--{kind}-file=$PWD/munge.{kind}" for kind in ("key", "pid", "log", "seed"))
        self.run_script(f"munged -f {files} --socket=$PWD/munge.sock")
        wait_until((self.directory / "db.sock").exists)
        self.run_command("slurmdbd")
        wait_until(lambda: "normal" in self.run_command("sacctmgr", "show", "qos", check=False))
        self.run_script(f"{ACCOUNTS} slurmctld")
        for host in HOSTS:
            self.run_command("slurmd", host=host)
        wait_until(lambda: self.run_command("sinfo", "--noheader", "--format=%t", check=False) == "idle\n")


@contextmanager
def run_cluster(directory: Path):
    """Yield a cluster whose files are in `directory`. Its processes exit with the PID namespaces of their hosts."""
    hosts = "".join(f"{address} {host}\n" for host, address in ({"localhost": "127.0.0.1"} | HOSTS).items())
    for name, text in {"slurm.conf": CONF, "slurmdbd.conf": DBD_CONF, "gres.conf": GRES_CONF, "hosts": hosts}.items():
        (directory / name).write_text(text.format(directory=directory))
    (directory / "job_submit.lua").write_text(POLICY)
    (directory / "slurmdbd.conf").chmod(0o600)
    directory.chmod(0o755)
    host = "unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-c", "echo; read"
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        cluster = Cluster(directory, {name: stack.enter_context(subprocess.Popen(host, **pipes)) for name in HOSTS})
        for process in cluster.namespace_processes.values():
            process.stdout.readline()
        cluster._connect_hosts()
        cluster._start_daemons()
        cluster._write_clients()
        yield cluster
