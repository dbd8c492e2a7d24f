import os

import numpy
from launch import records, run, seqweave, words

ONE_STEP = {"train.dtype": "float32", "train.seq_len": 64, "train.steps": 1}


def test_numpy_files_of_any_integer_type_equal_the_text_with_those_bytes(tmp_path):
    text = b"The same tokens, whatever their type, shape or file."
    (tmp_path / "text").write_bytes(text)
    (folder := tmp_path / "ids").mkdir()
    (folder / "README.md").write_text("left out")
    types = ["u1", "i1", "<u2", ">i2", "<i4", ">u4", "<i8", "<u8"]
    parts = numpy.array_split(numpy.frombuffer(text, "u1"), len(types))
    for n, (part, dtype) in enumerate(zip(parts, types, strict=True)):
        with (folder / f"{n}.npy").open("wb") as file:
            rows = part.astype(dtype).reshape(2 - len(part) % 2, -1)
            numpy.lib.format.write_array(file, rows, version=(1 + n % 3, 0))
    [from_ids], [from_text] = (
        records(seqweave("train", "default.json", ONE_STEP | {"train.data": data}))
        for data in [folder, tmp_path / "text"]
    )
    assert from_ids["loss"] == from_text["loss"]


def test_data_larger_than_memory_is_not_loaded(tmp_path):
    # A hole, which takes no room on the disk.
    count = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    file = tmp_path / "ids.npy"
    numpy.lib.format.open_memmap(file, "w+", "uint16", (count,))
    result = run(*words("train", "default.json", ONE_STEP | {"train.data": file}))
    file.unlink()
    assert f"data: {count} token ids" in result.stderr
    assert len(records(result)) == 1
