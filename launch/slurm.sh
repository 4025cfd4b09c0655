#!/usr/bin/env bash
# A Slurm job that goes back into the queue when it is pre-empted or nears its time limit:
#   sbatch --nodes=2 --ntasks-per-node=4 --cpus-per-task=8 launch/slurm.sh SCRIPT [ARGUMENT...]
# The script must save and end on a signal, as the examples do with --checkpoints FOLDER.
#SBATCH --cpus-per-task=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
command=("${PYTHON:-python}" -u "${1:?usage: sbatch slurm.sh SCRIPT [ARGUMENT...]}" "${@:2}")
# Some versions of srun don't take this number from the job.
((${SLURM_CPUS_PER_TASK:-1} > 1)) && export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# As one word, because srun takes a lone ":" for its own.
srun --kill-on-bad-exit bash -c "exec $(printf '%q ' "${command[@]}")" &
step=$! saving='' preempted=''
trap 'saving=1; kill -USR1 "$step"' USR1 # The time limit is near.
trap 'saving=' TERM # Cancelled, or requeued by Slurm. The ranks get it too, and need time.
while :; do # A signal ends the wait, but not the step.
  wait "$step"
  status=$?
  kill -0 "$step" 2>/dev/null || break
done
# A job that ends by itself in a pre-emption's grace time would count as finished.
[[ $(squeue -h -j "$SLURM_JOB_ID" -O PreemptTime) == [0-9]* ]] && preempted=1
[[ $preempted || ($saving && $status == 0) ]] && scontrol requeue "$SLURM_JOB_ID"
exit "$status"
