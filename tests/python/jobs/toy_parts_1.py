"""A small model and data set for mmcls, as a user's `custom_imports` would have them."""

import torch
from mmcls.datasets import DATASETS
from mmcls.models import CLASSIFIERS, BaseClassifier
from torch import nn


@CLASSIFIERS.register_module()
class Toy(BaseClassifier):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU())
        self.head = nn.Linear(8, 3)

    def extract_feat(self, img):
        return self.body(img)

    def forward_train(self, img, label):
        return {"loss": nn.functional.cross_entropy(self.head(self.body(img)), label)}

    def simple_test(self, img, label):
        return (self.head(self.body(img)).argmax(1) == label).tolist()


@DATASETS.register_module()
class Points(torch.utils.data.Dataset):
    CLASSES = "a", "b", "c"

    def __init__(self, count, noise=0.0, test_mode=False):
        self.x = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + self.noise * torch.randn(5)
        return {"img": x, "label": x[:3].argmax()}

    def evaluate(self, results, logger=None):
        return {"accuracy": sum(results) / len(results)}
