"""The parts that also work alone, in one process."""

import collections
import dataclasses
import gzip
import io
import json
import logging
import pickle
import random

import isotrain
import numpy as np
import pytest
import torch
from helpers import ROOT, TEST_DATA, Small, assert_same, points, with_test_data
from isotrain import DataLoader
from torch import nn


def expected(name):
    return list(map(json.loads, (ROOT / "tests/expected" / name).read_text().splitlines()))


class Draws:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


def test_samples_are_seeded_by_their_position_and_leave_the_callers_generators_alone():
    def two_epochs(batch_size, workers):
        loader = DataLoader(Draws(), batch_size, num_workers=workers)
        return torch.cat([*loader, *loader])

    def states():
        return random.getstate(), np.random.get_state()[1].sum(), torch.get_rng_state().sum()

    before, drawn = states(), two_epochs(5, 0)
    assert states() == before
    assert drawn.equal(two_epochs(2, 3))
    assert sorted(drawn[:10, 0]) == list(range(10)) and len(drawn[:, 1:].unique()) == 60


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "error", [FileNotFoundError("no such photo"), Unpicklable("no such", "photo")]
)
def test_a_data_sets_exception_names_the_sample(workers, error):
    class Broken(Draws):
        def __getitem__(self, index):
            if index == 7:
                raise error
            return index

    with pytest.raises((type(error), isotrain.Error), match=r"no such photo[\s\S]*in sample 7"):
        list(DataLoader(Broken(), 5, num_workers=workers))


def test_the_native_loader_gives_the_files_pixels():
    data = isotrain.ImageData("bundled:fashion-mnist", mean=[0.5], std=[0.25])
    images, labels = map(torch.cat, zip(*DataLoader(data.val, 300), strict=True))
    sample = ROOT / "data/fashion-mnist-sample"
    pixels, classes = (
        np.frombuffer(
            gzip.decompress(next(sample.glob(f"t10k-{name}*")).read_bytes())[header:], np.uint8
        )
        for name, header in [("images", 16), ("labels", 8)]
    )
    assert labels.tolist() == classes.tolist() and len(data.classes) == 10
    np.testing.assert_allclose(images.flatten(), (pixels / 255 - 0.5) / 0.25, atol=1e-6)
    assert len(DataLoader(data.train, 128)) == len(data.train) // 128
    with pytest.raises(ValueError, match=r"ImageData: .*`data.sise`"):
        isotrain.ImageData(sample, sise=3)


@with_test_data
def test_the_native_loader_gives_boxes_and_texts():
    scenes = isotrain.ImageData(TEST_DATA / "coco", sampler="group", cache=True)
    batch = next(iter(DataLoader(scenes.train, 2)))
    assert [len(one) for one in batch["boxes"]] == [len(one) for one in batch["labels"]]
    assert batch["images"].shape[3] == max(width for width, _ in batch["sizes"])
    lines = isotrain.ImageData(
        TEST_DATA / "words/old_label.txt",
        images=TEST_DATA / "words/imgs",
        labels="text",
        val_share=0,
    )
    first = (TEST_DATA / "words/old_label.txt").read_text().split()[1]
    assert next(iter(DataLoader(lines.train, 2, shuffle=False)))["texts"][0] == first


@pytest.mark.parametrize("case", expected("group-sampler.jsonl"))
def test_the_group_sampler_has_mmdetections_lengths_and_mixes_no_groups(case):
    class Grouped(list):
        flag = np.repeat(np.arange(len(case["group_sizes"]), dtype=np.uint8), case["group_sizes"])

    data, size, shards = (
        Grouped(range(len(Grouped.flag))),
        case["samples_per_shard"],
        case["shards"],
    )
    orders = [list(isotrain.GroupSampler(data, size, shards, rank)) for rank in range(shards)]
    assert set(map(len, orders)) == {case["epoch_samples_per_shard"]}
    assert set(np.ravel(orders)) == set(data)
    assert not np.ptp(data.flag[np.reshape(orders, (-1, size))], axis=1).any()
    assert len(isotrain.build_dataloader(data, size, shards=shards)) * size == len(orders[0])


def test_the_plain_sampler_pads_nothing_and_changes_with_the_epoch():
    parts = [
        list(isotrain.DistributedSampler(range(7), 3, rank, False, samples_per_gpu=2))
        for rank in range(3)
    ]
    assert parts == [[0, 1, 6], [2, 3], [4, 5]]
    sampler = isotrain.DistributedSampler(range(50))
    first = torch.cat(list(torch.utils.data.DataLoader(range(50), 8, sampler=sampler))).tolist()
    sampler.set_epoch(1)
    assert first != list(sampler) and sorted(first) == sorted(sampler) == list(range(50))


def test_text_lines_have_mmocrs_sizes():
    for case in expected("text-resize.jsonl"):
        sizes = [case[key] for key in ["height", "min_width", "max_width"]]
        resize = isotrain.TextLineResize(*sizes, width_divisor=case["width_divisor"])
        results = resize(
            {"img": np.full((case["source_height"], case["source_width"], 3), 7, np.uint8)}
        )
        assert results["resize_shape"] == (case["height"], case["resized_width"], 3)
        assert results["img"].shape == (case["height"], case["padded_width"], 3)
        assert results["img"].sum() == 7 * np.prod(results["resize_shape"])
        assert results["valid_ratio"] == pytest.approx(case["valid_ratio"])


def test_each_shard_has_its_own_text_line_scale():
    class Lines(Draws):
        def __getitem__(self, _):
            return isotrain.TextLineResize([8, 16])(np.zeros((4, 8), np.uint8)).image

    heights = []
    step = lambda model, lines: heights.append(lines.shape[1]) or model.weight.sum()  # noqa: E731
    net, loader = isotrain.DataParallel(nn.Linear(1, 1), 3, step=step), DataLoader(Lines(), 10)
    net.train_step(next(net.batches(loader)))
    net.val_step(next(net.batches(loader, training=False)))
    assert heights == [8, 16, 8, 8, 8, 8]


def test_the_minibatch_deviation_has_the_references_values():
    for case in expected("minibatch-stddev.jsonl"):
        features = (
            torch.tensor(case["input"], dtype=torch.float64).view(case["shape"]).requires_grad_()
        )
        layer = isotrain.MinibatchStdDev(
            case["group_size"], case["channel_groups"], eps=case["eps"]
        )
        added = layer(features)[:, case["shape"][1] :]
        added.sum().backward()
        np.testing.assert_allclose(added[:, :, 0, 0].detach(), case["added_channels"], atol=1e-8)
        np.testing.assert_allclose(
            features.grad.flatten(), case["input_grad_of_added_sum"], atol=1e-8
        )


def test_conversions_keep_the_structure_and_the_input():
    class Moves:
        def to(self, device):
            return f"on {device}"

    Pair = collections.namedtuple("Pair", "one many")
    Record = dataclasses.make_dataclass("Record", ["inner"], frozen=True)
    many = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    value = collections.OrderedDict(
        pair=Pair(torch.tensor([3]), many), rest=[Record(torch.tensor(0.5)), None]
    )
    scalars, arrays = isotrain.tensors_to_scalars(value), isotrain.tensors_to_np(value)
    assert type(scalars) is type(value) and scalars["rest"] == [Record(0.5), None]
    assert scalars["pair"].one == 3 and scalars["pair"].many is many
    arrays["pair"].one[0] = 4
    assert arrays["pair"].many.tolist() == [1, 1] and value["pair"].one == 3
    assert isotrain.move_to_cpu((many, Moves())) == (many, "on cpu")
    assert isotrain.move_to_cuda({"own": Moves()}, 1) == {"own": "on cuda:1"}


def test_tensors_cross_without_a_copy_and_keep_their_history():
    whole = torch.arange(5.0, requires_grad=True)
    first, second = isotrain.scatter({"x": whole, "name": "same"}, 2)
    assert first["x"].data_ptr() == whole.data_ptr() and second["name"] == "same"
    second["x"].sum().backward()
    assert whole.grad.tolist() == [0, 0, 0, 1, 1]
    itself = []
    itself.append(itself)
    with pytest.raises(ValueError, match="itself"):
        isotrain.scatter(itself, 2)


def test_wrapping_leaves_an_array_that_shared_a_parameter_readable():
    model = nn.Linear(300, 300)
    shared, values = model.weight.detach().numpy(), model.weight.detach().clone()
    isotrain.DataParallel(model)
    reused = [torch.zeros(300, 300) for _ in range(8)]
    assert np.array_equal(shared, values) and reused


def test_an_own_loop_resumes_to_the_runners_bits():
    def loop(model, epochs, state=None):
        net, adam = isotrain.DataParallel(model, shards=3), isotrain.Adam(0.01)
        if state:
            adam.load_state_dict(state, net)
            net.iter = epochs[0] * len(loader)
        for epoch in epochs:
            loader.set_epoch(epoch)
            for batch in net.batches(loader):
                net.train_step(batch)
                adam.step(net)
        return adam.state_dict()

    loader, model, reference = DataLoader(points(), 12), Small(0.3), Small(0.3)
    loop(model, [1, 2], loop(model, [0]))
    isotrain.Runner(reference, isotrain.Adam(0.01), max_epochs=3, shards=3).run(loader)
    assert_same(model, reference)


def test_loading_reports_each_key_and_strict_changes_nothing(tmp_path):
    saved = {f"module.{key}": value + 1 for key, value in Small().state_dict().items()}
    saved |= {"module.body.0.weight": torch.ones(9, 6), "extra": torch.ones(1)}
    torch.save({"state_dict": saved, "meta": {"CLASSES": ["a", "b", "c"]}}, tmp_path / "saved.pth")
    model = Small()
    with pytest.raises(ValueError, match="1 mismatched, 1 unexpected"):
        isotrain.load_state_dict(model, saved, strict=True)
    assert_same(model, Small())
    loaded = isotrain.load_checkpoint(
        model, tmp_path / "saved.pth", force_matching=True, classes=["c", "new", "a"]
    )
    outcomes = loaded["report"].outcomes
    assert [outcomes[key] for key in ["body.0.weight", "head.bias", "extra"]] == [
        "cropped",
        "class-mapped",
        "unexpected",
    ]
    old = Small().head.bias
    assert model.head.bias.equal(torch.stack([old[2] + 1, old[1], old[0] + 1]))
    assert loaded["meta"] == {"CLASSES": ["a", "b", "c"]}
    with pytest.raises(FileNotFoundError, match=r"absent\.pth"):
        isotrain.load_checkpoint(model, tmp_path / "absent.pth")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DataLoader(iter([]), 2), TypeError, "dataset must be"),
        (lambda: DataLoader(range(4), 0), ValueError, "batch_size"),
        (lambda: DataLoader(range(4), 2, num_workers=-1), ValueError, "num_workers"),
        (lambda: len(DataLoader(range(4), 8)), ValueError, "4 samples, fewer than one batch of 8"),
        (lambda: isotrain.GroupSampler(range(4)), ValueError, "`flag`"),
        (lambda: isotrain.collate([{"a": 1}, {"b": 1}]), ValueError, "keys"),
        (
            lambda: isotrain.scatter([torch.ones(2), torch.ones(3)], 2),
            isotrain.Error,
            "has 2 samples",
        ),
        (lambda: isotrain.reduce_tensors(1, "median"), ValueError, "op must be"),
        (lambda: isotrain.Scheduler("cosine", ende=1), ValueError, "curve.*`ende`"),
        (lambda: isotrain.Adam(betas=(0.9, 1)), ValueError, "betas"),
        (lambda: isotrain.TextLineResize(32)(np.zeros((4, 4))), ValueError, "image must be uint8"),
        (lambda: isotrain.TextLineResize([8, 16], [4]), ValueError, "min_width"),
        (
            lambda: isotrain.SGD(0.1).step(isotrain.DataParallel(Small())),
            isotrain.Error,
            "train_step",
        ),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_data_sets_stop_iteration_does_not_end_the_epoch():
    class Exhausted(Draws):
        def __getitem__(self, _):
            return next(iter([]))

    with pytest.raises(isotrain.Error, match="StopIteration"):
        list(DataLoader(Exhausted(), 5))


def test_pickles_name_no_private_module():
    for value in [isotrain.SyncBatchNorm(2), isotrain.DataContainer(1), isotrain.TextLineResize(8)]:
        assert b"isotrain._" not in pickle.dumps(value)
        assert type(pickle.loads(pickle.dumps(value))) is type(value)


def test_a_loaders_length_is_what_a_runner_trains():
    for shuffle, steps in [(True, 4), (False, 5)]:
        loader = DataLoader(points(50), 12, shuffle=shuffle)
        runner = isotrain.Runner(Small(), isotrain.SGD(0.1), max_epochs=1)
        runner.run(loader)
        assert runner.iter == len(loader) == steps


def test_a_fingerprint_that_may_differ_between_processes_is_refused():
    class Data(list):
        fingerprint = frozenset("ab")

    with pytest.raises(TypeError, match=r"dataset\.fingerprint must be a str"):
        isotrain.DataParallel(Small()).batches(DataLoader(Data([1]), 1))


def test_a_loop_gets_the_steps_own_count_and_can_have_phases():
    def step(model, tokens):
        return {"loss": model(tokens).mean(), "num_samples": tokens.numel()}

    net = isotrain.DataParallel(torch.nn.Linear(5, 1), 2, step=step)
    assert net.train_step(torch.ones(3, 5), phase="critic", last=False)["num_samples"] == 15
    assert net.iter == 0
    net.train_step(torch.ones(3, 5))
    assert net.iter == 1


def test_messages_are_printed_once_with_or_without_logging_set_up(capsys, monkeypatch):
    logger, kept = logging.getLogger("isotrain"), io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [])
    logger.info("first")
    logging.root.addHandler(logging.StreamHandler(kept))
    logger.info("second")
    assert (capsys.readouterr().err, kept.getvalue()) == ("first\n", "second\n")


def test_mps_is_driven_without_streams_or_refused_on_an_old_torch():
    from isotrain._device.device import Device

    if torch.__version__ < "2.4":
        with pytest.raises(ValueError, match=r"mps needs torch 2\.4"):
            Device(torch.device("mps", 0))
    else:
        assert not Device(torch.device("mps", 0)).has_streams
