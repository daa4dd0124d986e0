#!/bin/bash
# Several nodes, one torchrun on each:   DEVICES=8 sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=32 slurm-torchrun.sbatch +exp=llm
# torchrun exits 1 for a preemption and for a failure alike, so nothing may hang on this job's status: rank 0
# requeues the job itself, and `expmgr ls` tells what happened. run.root must be one that all nodes share.
#SBATCH --job-name=expmgr
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
# One task holds all of a node's ranks and their loaders' workers, so allow about four for each GPU.
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

devices=${DEVICES:-${SLURM_GPUS_ON_NODE:-1}}
head_node=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}

# Slurm signals the workers itself, so torchrun is made deaf. Otherwise it would kill them 30 s after a signal,
# however long the grace is, and die of USR1 or of a repeated TERM while they still save.
# Before torch 2.10 it always hears TERM, and the grace period is at most those 30 s.
deaf=
[[ $(torchrun --help) == *--signals-to-handle* ]] && deaf=--signals-to-handle=SIGHUP,SIGQUIT
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'trap "" TERM USR1; exec torchrun "$@"' torchrun $deaf \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$devices" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$head_node:${MASTER_PORT:-29400}" \
    -m expmgr.train "trainer.num_nodes=$SLURM_JOB_NUM_NODES" "trainer.devices=$devices" "$@"
