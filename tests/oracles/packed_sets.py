"""Writes tar and Parquet files of one-shade images, for `crates/data/tests/data/packed.rs`."""

import io
import json
import sys
import tarfile
from pathlib import Path

import pyarrow as pa
from PIL import Image
from pyarrow import parquet

out = Path(sys.argv[1])


def png(shade):
    file = io.BytesIO()
    Image.new("L", (4, 3), shade).save(file, "PNG")
    return file.getvalue()


def write_tar(name, members, **options):
    (out / name).parent.mkdir(exist_ok=True)
    with tarfile.open(out / name, "w:gz" if name.endswith(".gz") else "w", **options) as archive:
        for path, content in members.items():
            info = tarfile.TarInfo(path)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


unordered = {"./b.png": png(1), "a.cls": b"10\r\n", "._a.png": b"x", "a.png": png(0), "b.cls": b"2"}
write_tar("shards/train-0.tar", unordered, format=tarfile.GNU_FORMAT)
write_tar("shards/train-1.tar", {"long" * 40 + "/c.JPG": png(2), "long" * 40 + "/c.cls": b"2"})
write_tar("shards/val-0.tar", {"d.png": png(3), "d.json": b'{"width": 4, "label": 10}'})
write_tar("captions.tar", {"e.png": png(4), "e.txt": b"a small dog", "e.json": b'{"kind": "dog"}'})
write_tar("unlabelled.tar", {"a.png": png(0)})
write_tar("packed.tar.gz", {"a.png": png(0), "a.cls": b"1"})

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
LABEL = {"names": ["zebra", "ant", "unseen"], "_type": "ClassLabel"}


def write_as_datasets_does(name, files, labels):
    images = pa.array([{"bytes": file, "path": "x.png"} for file in files], IMAGE)
    described = {"info": {"features": {"image": {"_type": "Image"}, "label": LABEL}}}
    table = pa.table({"id": range(len(labels)), "image": images, "label": labels})
    table = table.replace_schema_metadata({"huggingface": json.dumps(described)})
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, out / name, row_group_size=4)


for name, shades in [
    ("train-00000-of-00002", range(10)),
    ("train-00001-of-00002", range(10, 20)),
    ("validation-00000-of-00001", range(20, 25)),
]:
    write_as_datasets_does(f"hub/data/{name}.parquet", map(png, shades), [n % 2 for n in shades])
(out / "hub/dataset_infos.json").write_text('{"default": {"description": "shades"}}')
write_as_datasets_does("unlabelled.parquet", [png(0)], [-1])
write_as_datasets_does("paths.parquet", [None], [0])

names = [["zebra", "ant"][shade % 2] for shade in range(25)]
plain = pa.table({"species": names, "jpg": [png(shade) for shade in range(25)]})
for codec in ["none", "gzip", "zstd", "lz4"]:
    options = {"data_page_version": "2.0", "use_dictionary": codec == "gzip"}
    parquet.write_table(plain, out / f"{codec}.parquet", compression=codec, **options)
parquet.write_table(pa.table({"img": [png(0), None], "text": ["EXIT", ""]}), out / "words.parquet")
two = {"id": [0, 1], "img": [png(0), png(1)]}
parquet.write_table(pa.table(two | {"labels": [[1], [0, 1]]}), out / "lists.parquet")
mixed = {"label": [0, 1], "split": ["train", "test"]}
parquet.write_table(pa.table(two | mixed), out / "splits.parquet")
