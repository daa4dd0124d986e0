#!/bin/bash
# One node, one task for each device:   sbatch --gpus-per-node=4 --ntasks-per-node=4 slurm.sbatch +exp=llm
# expmgr saves before the time limit and on preemption, and requeues the job itself.
#SBATCH --job-name=expmgr
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Through srun, because Slurm's warnings do not reach a plain child of this script.
srun python -m expmgr.train "trainer.num_nodes=$SLURM_JOB_NUM_NODES" "trainer.devices=$SLURM_NTASKS_PER_NODE" "$@"
