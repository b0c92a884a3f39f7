"""Holds `isotrain eval --json` to pycocotools' scores of the same result file."""

import json
import sys

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

annotations, results, scored = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
truth = COCO(annotations)
judge = COCOeval(truth, truth.loadRes(results), "bbox")
judge.evaluate()
judge.accumulate()
judge.summarize()

for key, theirs in zip(["map", "ap50", "ap75"], judge.stats, strict=False):
    assert abs(scored[key] - theirs) < 1e-9, (key, scored[key], theirs)
ours = {entry["name"]: entry["ap"] for entry in scored["classes"]}
for place, category in enumerate(truth.loadCats([int(id) for id in judge.params.catIds])):
    theirs = judge.eval["precision"][:, :, place, 0, -1].mean()
    own = ours[category["name"]]
    assert abs((-1 if own is None else own) - theirs) < 1e-9, (category, own, theirs)
