_target_: hydra_plugins.embscale_sweep.slurm.SlurmLauncher

partition: ${oc.env:SBATCH_PARTITION,null}  # one or several; by default, the cluster's default
account: ${oc.env:SBATCH_ACCOUNT,null}
qos: ${oc.env:SBATCH_QOS,null}
constraint: ${oc.env:SBATCH_CONSTRAINT,null}
exclude: null
wait: true             # false returns once the jobs are submitted

timeout_min: 240       # per attempt, or the partition's limit if that is less: a job that times out saves and is requeued
max_num_timeout: 50
signal_delay_s: 120    # the minimum time for saving before the limit

gpus_per_node: null    # the maximum per cell on one node; by default all. 0 trains on CPUs
gpu_type: null         # such as a100
gres: null             # as for sbatch. GPUs in it stand for the two settings above
gpu_memory_gb: null    # if given, cells too large for a GPU are not submitted at all
cpus_per_task: null    # by default from the plan

mem_gb: null           # per node; by default from the plan
mem_per_cpu: null      # such as 4G, in place of mem_gb
mem_per_gpu: null
mem_option: null       # mem, mem_per_cpu, mem_per_gpu or none; by default the first that the cluster accepts

array_parallelism: 256
comment: null
setup: null            # shell lines to run first, such as ["module load cuda"]
additional_parameters: {}  # any other options of sbatch
name: embscale
stderr_to_stdout: false
submitit_folder: ${hydra.sweep.dir}/slurm/%j
