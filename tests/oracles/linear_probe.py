"""Prints the accuracy of a linear probe on ResNet-18: linear_probe.py WEIGHTS ROOT SIZE.

It is logistic regression with scikit-learn's default penalty, C = 1, on the frozen network's
features under the recipe's validation transform. With `same` as a last argument, it checks that
the head in WEIGHTS is that probe.
"""

import sys

import timm
import torch
from safetensors.torch import load_file
from torchvision import datasets, transforms

weights, root, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
saved = load_file(weights)
net = timm.create_model("resnet18", num_classes=len(saved["fc.bias"])).eval()
net.load_state_dict(saved)
net.reset_classifier(0)
prepare = transforms.Compose(
    [
        transforms.Resize(int(size / 0.875)),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


@torch.no_grad()
def features_of(split):
    images = datasets.ImageFolder(f"{root}/{split}", prepare)
    batches = torch.utils.data.DataLoader(images, 32)
    return torch.cat([net(batch) for batch, _ in batches]).double(), torch.tensor(images.targets)


(features, labels), (val_features, val_labels) = features_of("train"), features_of("val")
head = torch.nn.Linear(512, int(labels.max()) + 1).double()
solver = torch.optim.LBFGS(head.parameters(), max_iter=500, line_search_fn="strong_wolfe")


def objective():
    solver.zero_grad()
    loss = torch.nn.functional.cross_entropy(head(features), labels, reduction="sum")
    loss = loss + head.weight.square().sum() / 2
    loss.backward()
    return loss


solver.step(objective)
if sys.argv[4:] == ["same"]:
    theirs = features @ saved["fc.weight"].double().T + saved["fc.bias"]
    torch.testing.assert_close(theirs.softmax(1), head(features).softmax(1), atol=0.03, rtol=0)
    assert (theirs.softmax(1) - 1 / theirs.shape[1]).abs().max() > 0.1
print((head(val_features).argmax(1) == val_labels).double().mean().item())
