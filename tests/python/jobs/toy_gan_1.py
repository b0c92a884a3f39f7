"""Pictures and a metric for mmgeneration, as a user's `custom_imports` would have them."""

import torch
from mmgen.core.evaluation.metrics import Metric
from mmgen.core.registry import METRICS
from mmgen.datasets.builder import DATASETS


@DATASETS.register_module()
class Noise(torch.utils.data.Dataset):
    def __init__(self, test_mode=False):
        super().__init__()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"real_img": torch.rand(3, 16, 16) * 2 - 1}


@METRICS.register_module()
class MeansDistance(Metric):
    """As FID does, it keeps the real images' features for later evaluations."""

    name = "FID"

    def prepare(self):
        self.sums = {"reals": 0, "fakes": 0}

    def feed_op(self, batch, mode):
        self.sums[mode] += batch.sum(0)

    def summary(self):
        self._result_dict = {"fid": float((self.sums["reals"] - self.sums["fakes"]).norm())}

    def clear(self):
        self.sums["fakes"] = self.num_fake_feeded = 0
