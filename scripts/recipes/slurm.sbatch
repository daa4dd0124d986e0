#!/bin/bash
# One node, one task for each device:   sbatch --gpus-per-node=4 --ntasks-per-node=4 slurm.sbatch +exp=llm
# GPUs are asked for on that line, since a cluster without them refuses a script that names any.
# expmgr saves before the time limit and on preemption, and requeues the job itself.
#SBATCH --job-name=expmgr
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
# For the loader's workers and the thread that saves. Slurm's default is one.
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Through srun, because Slurm's warnings do not reach a plain child of this script.
# Some releases of srun do not inherit the number of CPUs.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m expmgr.train "trainer.num_nodes=$SLURM_JOB_NUM_NODES" "trainer.devices=$SLURM_NTASKS_PER_NODE" "$@"
