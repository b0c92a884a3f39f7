"""torchvision's Faster R-CNN on torch's own loaders, scored by pycocotools.

    isotrain launch --nproc 2 faster_rcnn.py runs/rcnn IMAGES ANNOTATIONS.json

To stay short, it starts from random weights, and scores the photos that it trains on.
"""

import sys
from typing import Any

import isotrain
import torch
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, ops
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn
from torchvision.transforms import v2

work_dir, images, annotations = sys.argv[1:]


def photos(*augmentations: nn.Module) -> Any:
    transforms = v2.Compose([v2.ToImage(), *augmentations, v2.ToDtype(torch.float32, scale=True)])
    coco = datasets.CocoDetection(images, annotations, transforms=transforms)
    coco.ids = [number for number in coco.ids if coco.coco.getAnnIds(number)]
    return datasets.wrap_dataset_for_transforms_v2(coco, ["boxes", "labels", "image_id"])


def as_lists(samples: list[Any]) -> tuple[Any, ...]:
    return tuple(map(list, zip(*samples, strict=True)))


def train_step(model: nn.Module, batch: Any) -> dict[str, Any]:
    losses = model(*batch)
    return {"loss": sum(losses.values()), "log_vars": losses}


def detect(model: nn.Module, batch: Any) -> dict[str, Any]:
    results = []
    for found, target in zip(model(batch[0]), batch[1], strict=True):
        boxes = ops.box_convert(found["boxes"], "xyxy", "xywh").tolist()
        rows = zip(boxes, found["labels"].tolist(), found["scores"].tolist(), strict=True)
        results += [
            {"image_id": target["image_id"], "bbox": box, "category_id": label, "score": score}
            for box, label, score in rows
        ]
    return {"outputs": results}


def coco_scores(results: list[dict[str, Any]]) -> dict[str, float]:
    if not results:
        return {}
    scoring = COCOeval(val.coco, val.coco.loadRes(results), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return {"mAP": scoring.stats[0], "AP50": scoring.stats[1]}


torch.manual_seed(0)
train, val = photos(v2.RandomHorizontalFlip()), photos()
model = fasterrcnn_mobilenet_v3_large_320_fpn(
    weights_backbone=None,
    min_size=96,
    max_size=160,
    box_batch_size_per_image=32,
    box_score_thresh=0.0,
    box_detections_per_img=10,
)
isotrain.Runner(
    model,
    torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
    step=train_step,
    val_step=detect,
    metrics=[coco_scores],
    keep_best="mAP",
    clip_norm=10,
    max_epochs=2,
    shards=3,
    work_dir=work_dir,
    checkpoint_every=3,
).run(
    [
        # As under DDP, these batches are each shard's.
        DataLoader(train, 2, shuffle=True, collate_fn=as_lists, num_workers=1),
        DataLoader(val, 2, collate_fn=as_lists),
    ]
)
