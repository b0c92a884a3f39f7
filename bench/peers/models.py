"""isotrain's built-in models, in PyTorch."""

import torchvision
from torch import Tensor, nn
from torch.nn import functional


class LeNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 5, padding=2)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(400, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.conv1(x), 2).relu_()
        x = functional.max_pool2d(self.conv2(x), 2).relu_()
        logits: Tensor = self.fc3(self.fc2(self.fc1(x.flatten(1)).relu_()).relu_())
        return logits


def build(name: str, classes: int) -> nn.Module:
    return (
        LeNet(classes)
        if name == "lenet"
        else torchvision.models.get_model(name, num_classes=classes)
    )
