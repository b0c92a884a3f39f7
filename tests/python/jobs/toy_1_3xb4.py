"""A config of 1.x for the parts in `toy_parts_1`."""

custom_imports = {"imports": ["toy_parts_1", "config_probes"]}
model = {"type": "Toy"}
data = {
    "samples_per_gpu": 4,
    "workers_per_gpu": 0,
    "train": {"type": "Points", "count": 34, "noise": 0.1},
    "val": {"type": "Points", "count": 11},
}
optimizer = {"type": "SGD", "lr": 0.1, "momentum": 0.9}
optimizer_config = {"grad_clip": {"max_norm": 1}}
lr_config = {"policy": "step", "step": [2], "warmup": "linear", "warmup_iters": 4}
custom_hooks = [{"type": "EMAHook", "momentum": 0.2}]
runner = {"type": "EpochBasedRunner", "max_epochs": 3}
evaluation = {"save_best": "accuracy"}
checkpoint_config = {"interval": 3}
log_config = {"interval": 1, "hooks": [{"type": "TextLoggerHook"}]}
log_level = "INFO"
load_from = resume_from = None
workflow = [("train", 1)]
