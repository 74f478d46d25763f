strategy: single
accelerator: auto         # or cpu, gpu
devices: 1
threads: null             # per device; by default derived from the cell's shape and the machine
max_epochs: 300
precision: float32        # tf32 or bfloat16 for the large matrix products alone, or Lightning's, such as bf16-mixed
fused_step: auto          # false always uses Lightning's automatic optimization
max_memory_gib: null      # per device; by default, the free memory
checkpoint_seconds: null  # by default 30, or more where that would cost over 4% of the time
keep_weights: best        # or all, none

# Arguments of Lightning's Trainer; null keeps the default. These are part of a cell's identity:
fast_dev_run: null
gradient_clip_val: null
gradient_clip_algorithm: null
accumulate_grad_batches: null
check_val_every_n_epoch: null
limit_train_batches: null
limit_val_batches: null
min_epochs: null
min_steps: null
max_steps: null
# and these are not:
profiler: null
detect_anomaly: null
deterministic: null
benchmark: null
inference_mode: null
log_every_n_steps: null
num_sanity_val_steps: null
enable_progress_bar: null
enable_model_summary: null
