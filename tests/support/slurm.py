"""A real Slurm on `TwoHosts`. It has no authentication, which only hosts with no way out allow."""

import re
import shutil

from tests.support.commands import output_of, wait_until

_CONFIG = """
ClusterName=rig
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
NodeName=node0,node1 CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def why_unavailable():
    if all(map(shutil.which, ["slurmctld", "slurmd", "sbatch"])):
        return None
    return "needs Slurm: apt-get install slurmctld slurmd slurm-client"


class Slurm:
    """Its daemons end with the hosts."""

    def __init__(self, hosts, folder):
        self._hosts = hosts
        self._config = folder / "slurm.conf"
        self._config.write_text(_CONFIG.format(folder=folder))
        # Or slurmd would look for cgroups, which nothing here uses.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.ask("slurmctld")
        for host in hosts.names:
            (folder / host).mkdir()
            output_of(*self.command("slurmd", host=host))
        wait_until(lambda: self.ask("sinfo", "-h", "-p", "usual", "-o", "%t %D") == "idle 2")

    def command(self, *argv, host="node0"):
        return self._hosts.command(host, "env", f"SLURM_CONF={self._config}", *argv)

    def ask(self, *argv, **options):
        return output_of(*self.command(*argv), **options).strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.ask("scontrol", "show", "job", job))[1]
