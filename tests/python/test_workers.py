"""The loader's processes."""

import os
import re
import time
from pathlib import Path

import isotrain
import pytest
import torch
from isotrain import DataLoader
from isotrain._base import packing
from torch.utils import data
from torchvision import tv_tensors


class Calls:
    def __init__(self, read, length=8):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def test_workers_follow_torchs_protocol():
    def start(number):
        info = data.get_worker_info()
        assert (info.id, info.num_workers) == (number, 2) and isinstance(info.seed, int)
        info.dataset.read = lambda index: -index

    loader = DataLoader(Calls(None), 4, shuffle=False, num_workers=2, worker_init_fn=start)
    assert torch.cat(list(loader)).tolist() == [-index for index in range(8)]
    assert data.get_worker_info() is None


def test_batches_hold_no_descriptor_and_nothing_in_dev_shm():
    def descriptors():
        return len(list(Path("/proc/self/fd").iterdir()))

    def read(index):
        return [torch.full((size,), index) for size in [1] * 100 + [50_000] * 3]

    def in_dev_shm():
        return set(re.findall(r"/dev/shm/\S+", Path("/proc/self/maps").read_text()))

    before, mapped = descriptors(), in_dev_shm()
    batches = list(
        DataLoader(
            Calls(read, 40), 2, shuffle=False, num_workers=2, collate_fn=data.default_collate
        )
    )
    assert descriptors() <= before and in_dev_shm() <= mapped
    for step, batch in enumerate(batches):
        assert all(field[1].eq(2 * step + 1).all() for field in batch)


def test_a_tensor_keeps_its_form_and_travels_without_the_rest_of_its_storage():
    whole = torch.rand(1000, 1000)
    tokens = torch.arange(12).view(3, 4)
    value = {
        "rows": [whole[1], whole[-1]],
        "overlapping": (tokens[:, :-1], tokens[:, 1:]),
        "last": torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        "others": [
            torch.ones(1).expand(4),
            torch.empty(0, 3),
            torch.tensor(1j).conj(),
            torch.eye(2).to_sparse(),
        ],
        "boxes": tv_tensors.BoundingBoxes(torch.ones(1, 4), format="XYXY", canvas_size=(3, 5)),
    }
    packed = packing.dumps(value)
    made = packing.loads(packed)
    torch.testing.assert_close(made, value, rtol=0, atol=0, check_stride=True)
    assert len(packed) < 12_000 and made["boxes"].canvas_size == (3, 5)
    assert made["rows"][0].data_ptr() % 64 == whole[1].data_ptr() % 64
    made["overlapping"][0][0, 1] = 99
    assert made["overlapping"][1][0, 0] == 99


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_workers_do_not_share_a_files_offset(mode, tmp_path):
    (tmp_path / "records").write_bytes(b"".join(bytes([index]) * 20_000 for index in range(40)))

    def read(index):
        file.seek(index * 20_000)
        time.sleep(0.002)
        return file.read(1)[0]

    with (tmp_path / "records").open(mode) as file:
        loader = DataLoader(Calls(read, 40), 5, shuffle=False, num_workers=3)
        assert torch.cat(list(loader)).tolist() == list(range(40))


def test_a_stuck_worker_is_named_and_ended(tmp_path):
    def read(index):
        if index == 5:
            (tmp_path / "stuck").write_text(str(os.getpid()))
            time.sleep(600)
        return index

    with pytest.raises(
        isotrain.Error,
        match=r"worker 0 of the loader \(process \d+\) has been reading samples 4, 5 for",
    ):
        list(DataLoader(Calls(read, 64), 2, shuffle=False, num_workers=1, timeout=2))
    assert not Path("/proc", (tmp_path / "stuck").read_text()).exists()
