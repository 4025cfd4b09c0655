"""A launcher is a function of the environment."""

import pytest

import metaopt
from metaopt.cluster.launchers import detect
from metaopt.cluster.launchers.slurm import first_host

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}
MPICH = {"PMI_RANK": "2", "PMI_SIZE": "3", "MPI_LOCALNRANKS": "1"}
ALLOCATION = {"SLURM_JOB_ID": "71", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = ALLOCATION | {
    "SLURM_PROCID": "5",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NODELIST": "n[01-03,07]",
}
POD = {"JOB_COMPLETION_INDEX": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "j-0.j", "MASTER_PORT": "1"}
KUBEFLOW = {"PET_NODE_RANK": "1", "PET_NNODES": "2", "PET_MASTER_ADDR": "j", "PET_MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, ("python", 0, 1)),
        ({"RANK": "", "WORLD_SIZE": ""}, ("python", 0, 1)),
        ({"RANK": "0", "WORLD_SIZE": "1"}, ("torchrun", 0, 1)),
        (TORCHRUN, ("torchrun", 1, 2)),
        (OPEN_MPI, ("mpirun", 2, 3)),
        (MPICH, ("mpirun", 2, 3)),
        (SRUN, ("srun", 5, 8)),
        (SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8"}, ("srun", 5, 8)),
        (TORCHRUN | SRUN, ("torchrun", 1, 2)),
        (TORCHRUN | OPEN_MPI, ("torchrun", 1, 2)),
        (OPEN_MPI | SRUN, ("mpirun", 2, 3)),
        (ALLOCATION, ("python", 0, 1)),
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, ("python", 0, 1)),
        (SRUN | {"SLURM_PTY_PORT": "40001"}, ("srun", 5, 8)),
        (SRUN | {"WORLD_SIZE": "8"}, ("srun", 5, 8)),
        (OPEN_MPI | {"WORLD_SIZE": "3"}, ("mpirun", 2, 3)),
        (OPEN_MPI | POD, ("mpirun", 2, 3)),
        ({"PMI_RANK": "3", "PMI_SIZE": "32"}, ("mpirun", 3, 32)),
        ({"PMI_RANK": "0", "PMI_SIZE": "1"}, ("python", 0, 1)),
        ({"MV2_COMM_WORLD_RANK": "3", "MV2_COMM_WORLD_SIZE": "4"}, ("mpirun", 3, 4)),
        ({"JSM_NAMESPACE_RANK": "3", "JSM_NAMESPACE_SIZE": "4"}, ("mpirun", 3, 4)),
        (SRUN | {"FLUX_TASK_RANK": "3", "FLUX_JOB_SIZE": "4"}, ("mpirun", 3, 4)),
        (KUBEFLOW, ("kubernetes", 1, 2)),
        (KUBEFLOW | TORCHRUN, ("torchrun", 1, 2)),
        ({"PET_NNODES": "1"}, ("python", 0, 1)),
        ({"KUBERNETES_SERVICE_HOST": "x", "JOB_COMPLETION_INDEX": "3"}, ("python", 0, 1)),
        (POD, ("kubernetes", 3, 4)),
        (POD | TORCHRUN, ("torchrun", 1, 2)),
    ],
)
def test_the_innermost_launcher_counts(environment, expected):
    launcher = detect(environment)
    assert (launcher.name, launcher.rank, launcher.world_size) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "2"}, "^RANK is not set"),
        ({"RANK": "0"}, "^WORLD_SIZE is not set"),
        (TORCHRUN | {"RANK": "2"}, "^RANK must be a whole number from 0 to 1, but is '2'"),
        (TORCHRUN | {"WORLD_SIZE": "two"}, "^WORLD_SIZE must be"),
        (TORCHRUN | {"LOCAL_RANK": "-1"}, "^LOCAL_RANK must be"),
        (TORCHRUN | {"MASTER_ADDR": ""}, "^MASTER_ADDR is not set"),
        (TORCHRUN | {"MASTER_PORT": "99999"}, "^MASTER_PORT must be"),
        (SRUN | {"SLURM_STEP_NODELIST": "n[01"}, "^SLURM_STEP_NODELIST"),
        ({"PET_NNODES": "2"}, "^PET_NODE_RANK is not set"),
        ({"PMI_SIZE": "2"}, "^PMI_RANK is not set"),
        ({"PALS_RANKID": "3"}, "^PALS_RANKID is 3, so a launcher started several ranks"),
        (POD | {"WORLD_SIZE": "3"}, "^JOB_COMPLETION_INDEX must be a whole number from 0 to 2"),
    ],
)
def test_a_broken_environment_is_an_error_that_names_the_variable(environment, message):
    with pytest.raises(metaopt.ClusterError, match=message):
        detect(environment)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("n7", "n7"),
        ("n[01-03,07],g4", "n01"),
        ("a,b[1-2]", "a"),
        ("r[1-2]n[08,11].lan", "r1n08.lan"),
    ],
)
def test_the_first_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_slurms_jobs_and_steps_on_one_host_get_different_ports():
    steps = [{"SLURM_JOB_ID": str(j), "SLURM_STEP_ID": str(s)} for j in range(99) for s in range(9)]
    assert len({detect(SRUN | step).port for step in steps}) == len(steps)


@pytest.mark.parametrize(
    "arguments", [{"backend": "mpi"}, {"timeout": 0}, {"timeout": "60"}], ids=str
)
def test_bad_arguments_to_init(arguments):
    with pytest.raises(metaopt.ClusterError, match=f"{next(iter(arguments))} must be"):
        metaopt.init(**arguments)
