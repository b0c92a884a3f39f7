"""OpenMMLab's stock configs, shrunk by overrides alone, and small data where they expect it."""

import json
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers import COMMAND, ENVIRONMENT, JOBS, torchrun
from PIL import Image

# The packages of 1.x have the names of 2.0's, so they lie in a folder of their own.
OLD_PACKAGES = Path(os.environ.get("ISOTRAIN_TEST_OPENMMLAB_1", "/no packages"))
with_new = pytest.mark.skipif(not find_spec("mmpretrain"), reason="needs `make test-torch-2.1`")
with_old = pytest.mark.skipif(not OLD_PACKAGES.is_dir(), reason="needs `make test-torch-2.1`")

SIZES = {"scale", "img_scale", "size", "crop_size", "border", "random_size_range"}
TRAIN_IMAGES, VAL_IMAGES = 17, 7


class Stock(NamedTuple):
    generation: int
    package: str
    file: str
    shrink: float
    """What the sizes of images are divided by."""
    overrides: dict
    tolerance: float = 1e-3

    @property
    def root(self):
        if self.generation == 1:
            return OLD_PACKAGES / self.package / ".mim"
        return Path(find_spec(self.package).origin).parent / ".mim"

    @property
    def path(self):
        return self.root / "configs" / self.file

    @property
    def variables(self):
        folders = [JOBS, *([JOBS / "old_packages", OLD_PACKAGES] if self.generation == 1 else [])]
        return {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONWARNINGS": "ignore"}

    def options(self, **more):
        """The words after --cfg-options."""
        from mmengine import Config

        config = Config.fromfile(self.path, import_custom_modules=False).to_dict()
        parts = ["train_dataloader", "val_dataloader", "data", "custom_hooks"]
        sized = {name: config.get(name) for name in parts}
        sized["model.data_preprocessor"] = config["model"].get("data_preprocessor")
        usual = NEW if self.generation == 2 else OLD
        if not config.get("val_dataloader"):
            usual = {key: own for key, own in usual.items() if not key.startswith("val_")}
        sizes = dict(own for name in sized for own in _shrunk(name, sized[name], self.shrink))
        words = (usual | sizes | self.overrides | more).items()
        return [f"{key}={value}".replace(" ", "") for key, value in words]


def _shrunk(path, value, factor):
    if path.rpartition(".")[2] in SIZES and value and factor != 1:
        small = lambda size: size if size == -1 else round(size / factor)  # noqa: E731
        yield path, small(value) if isinstance(value, int) else tuple(map(small, value))
    elif isinstance(value, dict | list):
        for key, own in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _shrunk(f"{path}.{key}", own, factor)


PROBES = {"custom_imports.imports": "[config_probes]"}
NEW = PROBES | {
    "train_dataloader.batch_size": 2,
    "train_dataloader.num_workers": 0,
    "train_dataloader.persistent_workers": False,
    "val_dataloader.batch_size": 2,
    "val_dataloader.num_workers": 0,
    "val_dataloader.persistent_workers": False,
    "default_hooks.logger.interval": 1,
}
OLD = PROBES | {"data.workers_per_gpu": 1, "log_config.interval": 1}
EPOCHS = {"train_cfg.max_epochs": 2, "train_cfg.val_interval": 1}
RESNET_18 = {
    "model.backbone.depth": 18,
    "model.backbone.base_channels": 8,
    "model.backbone.stem_channels": 8,
    "model.backbone.init_cfg": None,
}
NARROW_FPN = RESNET_18 | {"model.neck.in_channels": [8, 16, 32, 64], "model.neck.out_channels": 32}
NARROW_HEAD = {"model.bbox_head.in_channels": 32, "model.bbox_head.feat_channels": 32}
NARROW_SEGMENTOR = RESNET_18 | {
    "model.pretrained": None,
    "model.decode_head.channels": 16,
    "model.auxiliary_head.in_channels": 32,
    "model.auxiliary_head.channels": 8,
}
GAN = {"total_iters": 6, "evaluation": None, "checkpoint_config.interval": 3}

STOCK = {
    "convnext": Stock(2, "mmpretrain", "convnext/convnext-tiny_32xb128_in1k.py", 7, EPOCHS | {
        "model.backbone.arch": "atto",
        "model.head.in_channels": 320,
        "custom_hooks.0.momentum": 0.3,
        "param_scheduler.0.end": 1,
        "param_scheduler.1.begin": 1,
        "train_dataloader.num_workers": 1,
    }),
    "mocov3": Stock(2, "mmpretrain", "mocov3/mocov3_resnet50_8xb512-amp-coslr-100e_in1k.py", 7,
        RESNET_18 | {
        "train_cfg.max_epochs": 2,
        "model.neck.in_channels": 64,
        "model.neck.hid_channels": 32,
        "model.head.predictor.hid_channels": 32,
        "optim_wrapper.dtype": "float32",
    }),
    "faster-rcnn": Stock(2, "mmdet", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", 10,
        EPOCHS | NARROW_FPN | {
        "model.rpn_head.in_channels": 32,
        "model.rpn_head.feat_channels": 32,
        "model.roi_head.bbox_roi_extractor.out_channels": 32,
        "model.roi_head.bbox_head.in_channels": 32,
        "model.roi_head.bbox_head.fc_out_channels": 32,
        "model.train_cfg.rcnn.sampler.num": 32,
        "model.test_cfg.rpn.max_per_img": 20,
        "model.test_cfg.rcnn.score_thr": 0.0,
    }),
    "atss": Stock(2, "mmdet", "atss/atss_r50_fpn_1x_coco.py", 10,
        EPOCHS | NARROW_FPN | NARROW_HEAD | {"model.bbox_head.feat_channels": 64}),
    "yolox": Stock(2, "mmdet", "yolox/yolox_s_8xb8-300e_coco.py", 5, EPOCHS | {
        "train_cfg.max_epochs": 3,
        "model.backbone.widen_factor": 0.125,
        "model.neck.in_channels": [32, 64, 128],
        "model.neck.out_channels": 32,
        "model.data_preprocessor.batch_augments.0.interval": 2,
        "custom_hooks.0.num_last_epochs": 1,
        "custom_hooks.2.momentum": 0.3,
    } | NARROW_HEAD),
    "rtmdet": Stock(2, "mmdet", "rtmdet/rtmdet_tiny_8xb32-300e_coco.py", 5, EPOCHS | {
        "train_cfg.max_epochs": 3,
        "train_cfg.dynamic_intervals": None,
        "model.backbone.init_cfg": None,
        "model.backbone.widen_factor": 0.125,
        "model.neck.in_channels": [32, 64, 128],
        "model.neck.out_channels": 32,
        "custom_hooks.1.switch_epoch": 2,
    # Its first update is of the size of the weights' rounding.
    } | NARROW_HEAD, tolerance=3e-3),
    "pspnet": Stock(2, "mmseg", "pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py", 16,
        NARROW_SEGMENTOR | {
        "model.decode_head.in_channels": 64,
        "train_cfg.max_iters": 6,
        "train_cfg.val_interval": 3,
        "default_hooks.checkpoint.interval": 3,
        "val_dataloader.batch_size": 1,
    }),
    "crnn": Stock(2, "mmocr", "textrecog/crnn/crnn_mini-vgg_5e_toy.py", 1, EPOCHS),
    "deit": Stock(1, "mmcls", "deit/deit-tiny_pt-4xb256_in1k.py", 7, {
        "data.samples_per_gpu": 2,
        "model.backbone.img_size": 32,
        "data.train.ann_file": "data/imagenet/meta/train.txt",
        "runner.max_epochs": 2,
        "evaluation.interval": 1,
    }),
    "accumulating": Stock(1, "mmcls", "resnet/resnet18_8xb32_in1k.py", 7, {
        "data.samples_per_gpu": 2,
        "data.train.ann_file": "data/imagenet/meta/train.txt",
        "model.backbone.base_channels": 8,
        "model.head.in_channels": 64,
        "runner.max_epochs": 3,
        "optimizer_config.type": "GradientCumulativeOptimizerHook",
        "optimizer_config.cumulative_iters": 2,
        "workflow": "[(train,2),(val,1)]",
    }),
    "yolox-1": Stock(1, "mmdet", "yolox/yolox_s_8x8_300e_coco.py", 5, NARROW_HEAD | {
        "data.samples_per_gpu": 2,
        "runner.max_epochs": 3,
        "evaluation.interval": 1,
        "checkpoint_config.interval": 1,
        "lr_config.num_last_epochs": 1,
        "lr_config.warmup_iters": 1,
        "model.input_size": (128, 128),
        "model.random_size_range": (3, 5),
        "model.random_size_interval": 2,
        "model.backbone.widen_factor": 0.125,
        "model.neck.in_channels": [32, 64, 128],
        "model.neck.out_channels": 32,
        "custom_hooks.0.num_last_epochs": 1,
        "custom_hooks.1.interval": 1,
        "custom_hooks.2.momentum": 0.3,
    }),
    "retinanet": Stock(1, "mmdet", "retinanet/retinanet_r50_fpn_1x_coco.py", 10,
        NARROW_FPN | NARROW_HEAD | {"runner.max_epochs": 2}),
    "upernet": Stock(1, "mmseg", "upernet/upernet_r50_512x1024_40k_cityscapes.py", 16,
        NARROW_SEGMENTOR | {
        "model.decode_head.in_channels": [8, 16, 32, 64],
        "runner.max_iters": 6,
        "evaluation.interval": 3,
        "checkpoint_config.interval": 3,
    }),
    "multi-scale-ocr": Stock(1, "mmocr", "textrecog/crnn/crnn_toy_dataset.py", 1, {
        "data.samples_per_gpu": 2,
        "runner.max_epochs": 2,
        "data.train.pipeline.1.height": (32, 32, 32),
        "data.train.pipeline.1.min_width": (64, 80, 96),
        "data.train.pipeline.1.max_width": (64, 80, 96),
        **{
            f"data.{part}.{key}": value
            for part in ["train.datasets.0", "train.datasets.1", "val.datasets.0"]
            for key, value in {
                "ann_file": "tests/data/ocr_toy_dataset/label.jsonl",
                "loader.repeat": 1,
                "loader.file_format": "txt",
                "loader.parser.type": "LineJsonParser",
            }.items()
        },
        "data.train.datasets.0.ann_file": "tests/data/ocr_toy_dataset/label.txt",
        "data.train.datasets.0.loader.parser.type": "LineStrParser",
    }),
    "slowonly": Stock(1, "mmaction",
        "recognition/slowonly/slowonly_r50_4x16x1_256e_kinetics400_rgb.py", 4, {
        "data.videos_per_gpu": 2,
        "model.backbone.depth": 18,
        "model.backbone.base_channels": 8,
        "model.cls_head.in_channels": 64,
        "total_epochs": 2,
        "evaluation.interval": 1,
        "checkpoint_config.interval": 1,
        "optimizer.lr": 0.001,
    }),
    "stylegan2": Stock(1, "mmgen", "styleganv2/stylegan2_c2_ffhq_256_b4x8_800k.py", 1, GAN | {
        "data.samples_per_gpu": 2,
        "model.generator.out_size": 8,
        "model.generator.style_channels": 16,
        "model.discriminator.in_size": 8,
        "model.disc_auxiliary_loss.interval": 2,
    }),
    "biggan": Stock(1, "mmgen", "biggan/biggan_cifar10_32x32_b25x2_500k.py", 1, GAN | {
        "data.samples_per_gpu": 2,
        "data.train.times": 1,
        "data.train.dataset.type": "mmcls.CustomDataset",
        "data.train.dataset.pipeline.0.type": "LoadAndNormalize",
        "model.generator.base_channels": 4,
        "model.discriminator.base_channels": 4,
        # Batch norm cancels its biases, and Adam would make a step of their rounding.
        "optimizer.generator.eps": 1e-2,
        "train_cfg.disc_steps": 1,
        "train_cfg.batch_accumulation_steps": 2,
        "custom_hooks.1.start_iter": 2,
        "custom_hooks.1.interval": 1,
    }),
}  # fmt: skip


def make_data(root):
    """Random pictures and labels, at the relative paths that the configs name."""
    from mmdet.datasets import CocoDataset

    random = np.random.default_rng(0)
    names = enumerate(CocoDataset.METAINFO["classes"], 1)
    categories = [{"id": number, "name": name} for number, name in names]

    def picture(path, height, width):
        path = root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
        coarse.resize((width, height), Image.BICUBIC).save(path)

    def text(path, contents):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(contents)

    for split, count in [("train", TRAIN_IMAGES), ("val", VAL_IMAGES)]:
        images, boxes = [], []
        for number in range(count):
            picture(f"data/imagenet/{split}/{number % 3}/{number}.jpg", 40, 48)
            height, width = (96, 128) if number % 3 else (128, 96)
            picture(f"data/coco/{split}2017/{number}.jpg", height, width)
            images.append({"id": number, "file_name": f"{number}.jpg"})
            images[-1] |= {"height": height, "width": width}
            for _ in range(1 + number % 4):
                box = [*random.integers(0, 40, 2).tolist(), *random.integers(24, 56, 2).tolist()]
                boxes.append({"id": len(boxes), "image_id": number, "category_id": 1, "bbox": box})
                boxes[-1] |= {"area": box[2] * box[3], "iscrowd": 0}
            picture(f"data/cityscapes/leftImg8bit/{split}/{number}_leftImg8bit.png", 64, 128)
            mask = root / f"data/cityscapes/gtFine/{split}/{number}_gtFine_labelTrainIds.png"
            mask.parent.mkdir(parents=True, exist_ok=True)
            labels = Image.fromarray(random.integers(0, 19, (4, 8), np.uint8))
            labels.resize((128, 64), Image.NEAREST).save(mask)
            for frame in range(1, 5):
                picture(f"data/kinetics400/rawframes_{split}/{number}/img_{frame:05}.jpg", 64, 80)
        coco = {"images": images, "annotations": boxes, "categories": categories}
        text(f"data/coco/annotations/instances_{split}2017.json", json.dumps(coco | {"info": {}}))
        listed = "".join(f"{number % 3}/{number}.jpg {number % 3}\n" for number in range(count))
        text(f"data/imagenet/meta/{split}.txt", listed)
        clips = "".join(f"{number} 4 {number % 3}\n" for number in range(count))
        text(f"data/kinetics400/kinetics400_{split}_list_rawframes.txt", clips)

    words = {f"{number}.jpg": "abcde"[: 1 + number % 5] for number in range(9)}
    for number, name in enumerate(words):
        for folder in ("rec_toy_dataset", "ocr_toy_dataset"):
            picture(f"tests/data/{folder}/imgs/{name}", 32, 64)
        picture(f"data/ffhq/ffhq_imgs/ffhq_256/{number}.png", 8, 8)
        picture(f"data/cifar10/{number % 3}/{number}.png", 32, 32)
    entries = [{"img_path": name, "instances": [{"text": word}]} for name, word in words.items()]
    text(
        "tests/data/rec_toy_dataset/labels.json", json.dumps({"metainfo": {}, "data_list": entries})
    )
    text("tests/data/ocr_toy_dataset/label.txt", "".join(f"{a} {b}\n" for a, b in words.items()))
    lines = (json.dumps({"filename": name, "text": word}) + "\n" for name, word in words.items())
    text("tests/data/ocr_toy_dataset/label.jsonl", "".join(lines))


@pytest.fixture(name="data", scope="module")
def data_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    make_data(folder)
    return folder


def start(words, folder, variables, status=0):
    """Runs a program in the data's folder. Returns its output, and then its messages."""
    done = subprocess.run(
        list(map(str, words)),
        cwd=folder,
        env=ENVIRONMENT | variables,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert status in (None, done.returncode), done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout, done.stderr


def train(stock, data, work_dir, *flags, nproc=1, probes=None, status=0, **options):
    words = [COMMAND, "train", stock.path, "--shards", 3, "--nproc", nproc, "--work-dir", work_dir]
    words += [*flags, "--cfg-options", *stock.options(**options)]
    return start(words, data, stock.variables | (probes or {}), status)


def train_under_ddp(stock, data, work_dir, probes=None, **options):
    """With upstream's runner, on three processes."""
    script = [JOBS / f"upstream_{stock.generation}.py", stock.path, work_dir]
    return start(
        [*torchrun(3), *script, *stock.options(**options)], data, stock.variables | (probes or {})
    )
