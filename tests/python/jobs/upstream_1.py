"""One process of a 1.x package's own `tools/train.py` under DDP on Gloo. See `upstream_2.py`."""

import os
import runpy
import sys
from importlib import import_module
from pathlib import Path

import config_probes
import mmcv.runner
import reference_sync_bn
import torch
from mmcv.parallel import MODULE_WRAPPERS, scatter_kwargs

config, work_dir, *options = sys.argv[1:]
package = next(folder.parent for folder in Path(config).parents if folder.name == ".mim")
tool = package / ".mim/tools/train.py"


def samples_of(batch):
    metas = batch.get("img_metas") or batch.get("meta") or []
    names = [own.get("filename") or own.get("real_img_path") for own in metas]
    return names, [batch[key].tolist() for key in ("label", "gt_label") if key in batch]


@MODULE_WRAPPERS.register_module()
class OnTheCpu(torch.nn.Module):
    """DDP's rule in a few lines, since mmcv's wrapper needs a GPU, and a GAN's needs two.

    Each backward pass ends with the mean of the processes' gradients.
    """

    reducer = None

    def __init__(self, module, *_, **__):
        super().__init__()
        self.module, self.steps = reference_sync_bn.convert(module), 0
        torch.save(module.state_dict(), f"{work_dir}/initial.pt") if rank == 0 else None
        backward = torch.Tensor.backward

        def averaging(loss):
            backward(loss)
            for parameter in module.parameters():
                if parameter.requires_grad and parameter.grad is not None:
                    torch.distributed.all_reduce(parameter.grad.div_(3))

        torch.Tensor.backward = averaging
        models.append(module)

    def forward(self, *args, **kwargs):
        (args,), (kwargs,) = scatter_kwargs(args, kwargs, [-1])
        return self.module(*args, **kwargs)

    def val_step(self, batch, optimizer):
        ((batch,),), _ = scatter_kwargs((batch,), {}, [-1])
        return self.module.val_step(batch, optimizer)

    def train_step(self, batch, optimizer, **kwargs):
        recorded = config_probes.replay(self.module, self.steps, rank)
        ((batch,),), _ = scatter_kwargs((batch,), {}, [-1])
        assert samples_of(recorded) == samples_of(batch), (self.steps, rank)
        self.steps += 1
        return self.module.train_step(recorded, optimizer, **kwargs)


torch.set_num_threads(1)
torch.distributed.init_process_group("gloo")
rank, models = torch.distributed.get_rank(), []
mmcv.runner.init_dist = lambda *_, **__: None
torch.nn.Module.cuda = lambda module: module
torch.cuda.current_device = lambda: 0
trainer = import_module(f"{package.name}.apis.train")
wrappers = "wrap_distributed_model", "build_ddp", "MMDistributedDataParallel"
vars(trainer).update(dict.fromkeys([*wrappers, "DistributedDataParallelWrapper"], OnTheCpu))
for module in list(sys.modules.values()):
    if "sync_random_seed" in getattr(module, "__dict__", ()):
        module.sync_random_seed = lambda seed, *_, **__: seed
import_module("time").sleep = lambda _: None

flags = ["--launcher", "pytorch", "--seed", "0", "--work-dir", work_dir]
flags += [] if package.name == "mmaction" else ["--no-validate"]
sys.argv = [str(tool), config, *flags, "--cfg-options", *options]
os.makedirs(work_dir, exist_ok=True)  # noqa: PTH103
runpy.run_path(str(tool), run_name="__main__")
if rank == 0:
    torch.save(models[0].state_dict(), f"{work_dir}/final.pt")
