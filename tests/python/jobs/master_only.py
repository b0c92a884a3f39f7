"""Trains for an epoch, with a hook of mmengine that only one process is to run."""

import sys

import isotrain
from helpers import Small, in_order
from mmengine.dist import master_only
from mmengine.hooks import Hook


class Greeting(Hook):
    @master_only
    def after_train_epoch(self, runner):
        print("the master was here", file=sys.stderr)


isotrain.Runner(Small(), isotrain.SGD(0.1), max_epochs=1, hooks=[Greeting()]).run(in_order())
