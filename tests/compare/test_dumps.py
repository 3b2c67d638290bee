"""`closecall compare` on files and folders as people save them."""

import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from closecall._arrays import windows
from closecall._cli import dumps

X = np.random.default_rng(0).standard_normal((400, 512), np.float32)
BAD = X.copy()
BAD[64:96, 128:160] = np.exp(X[64:96, 128:160])
TILE = ("block", ((64, 95), (128, 159)))
SMALL = X[:4, :6].copy()


def rezipped(path, x):
    torch.save(torch.tensor(x), "first.pt")
    with zipfile.ZipFile("first.pt") as first, zipfile.ZipFile(path, "w") as second:
        for name in reversed(first.namelist()):
            second.writestr(name, first.read(name))


MAPPED = {
    "x.npy": np.save,
    "big-endian.npy": lambda path, x: np.save(path, x.astype(">f4")),
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "wider.npy": lambda path, x: np.save(path, x.astype("f8")),
    "x.npz": lambda path, x: np.savez(path, out=x),
    "compressed.npz": np.savez_compressed,
    "x.safetensors": lambda path, x: save_file({"y": x}, path),
    "x.pt": lambda path, x: torch.save(torch.tensor(x), path),
    "view.pt": lambda path, x: torch.save({"y": torch.tensor(np.dstack([x, x]).T)[1].T}, path),
    "parameter.pt": lambda path, x: torch.save(torch.nn.Parameter(torch.tensor(x)), path),
}
LOADED = {
    "sparse.pt": lambda path, x: torch.save(torch.tensor(x).to_sparse(), path),
    "negated.pt": lambda path, x: torch.save(torch.tensor(-1j * x).conj().imag, path),
    "old.pt": lambda path, x: torch.save(
        torch.tensor(x), path, _use_new_zipfile_serialization=False
    ),
    "rezipped.pt": rezipped,
}


def place(outcome):
    assert outcome.problems == []
    (entry,) = outcome.entries
    return entry.verdict.cause, entry.verdict.where and entry.verdict.where.ranges


def kinds(outcome):
    return {Path(entry.test).as_posix(): entry.verdict.kind for entry in outcome.entries}


def complaint(outcome):
    assert (outcome.status, len(outcome.problems)) == (2, 1), outcome.problems
    return outcome.problems[0].message


@pytest.mark.parametrize("name", MAPPED | LOADED)
def test_a_tile_is_found_in_every_format(compared, name):
    (MAPPED | LOADED)[name](name, BAD)
    np.save("expected.npy", X)
    assert place(compared(name, "expected.npy")) == TILE
    assert place(compared("expected.npy", name)) == TILE


@pytest.mark.parametrize("name", MAPPED)
def test_the_arrays_stay_in_their_file(compared, name):
    MAPPED[name](name, SMALL)
    (array,) = dumps.load(Path(name), None).leaves.values()
    assert isinstance(array.base, windows.FileMapping)
    assert np.array_equal(array, SMALL)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_read_however_they_were_saved(compared, dtype):
    bad, good = (x.astype(getattr(ml_dtypes, dtype, dtype)) for x in (X + 8 * (BAD != X), X))
    torch.save(torch.tensor(X).to(getattr(torch, dtype)), "good.pt")
    bad.tofile("bad.bin")
    good.tofile("good.bin")
    np.save("bad.npy", bad)
    assert place(compared("bad.bin", "good.pt", dtype=dtype)) == TILE
    assert place(compared("bad.npy", "good.pt", dtype=f"torch.{dtype}")) == TILE
    for shape in ("400,512", "400x512", "(-1, 512)", "torch.Size([400, 512])"):
        assert place(compared("bad.bin", "good.bin", dtype=dtype, shape=shape)) == TILE


def test_raw_bits_are_neither_a_bug_nor_guessed_at(compared):
    narrow = SMALL.astype(ml_dtypes.bfloat16)
    np.save("bits.npy", narrow.view(np.uint16))
    np.save("x.npy", narrow)
    assert "give --dtype bfloat16" in complaint(compared("bits.npy", "x.npy"))
    assert compared("bits.npy", "x.npy", dtype="bf16").status == 0
    np.save("next.npy", narrow.view(np.uint16) + 1)
    assert compared("bits.npy", "next.npy", dtype="bf16").status == 0
    assert compared("bits.npy", "next.npy").status == 1


def test_a_dtype_leaves_real_integers_alone(compared):
    np.savez("a.npz", index=np.int32([7, 8]))
    np.savez("e.npz", index=np.int32([7, 9]))
    assert compared("a.npz", "e.npz", dtype="float32").status == 1
    np.savez("a.npz", x=SMALL, mask=np.uint8([0, 1]))
    np.savez("e.npz", x=SMALL, mask=np.uint8([1, 1]))
    assert compared("a.npz", "e.npz", dtype="float8_e4m3fn").status == 1


@pytest.mark.parametrize(
    "start", [b"PK\x01\x3f", b"\x80\x02\0\0", b"\x1f\x8b\0\0", b"1234\0\0\0\0{"]
)
def test_raw_bytes_may_start_like_anything(compared, start):
    Path("x.bin").write_bytes(start + SMALL.tobytes()[len(start) :])
    assert compared("x.bin", "x.bin", dtype="float32").status == 0


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("x.bin", {}, "x.bin is not a file of arrays; closecall reads"),
        ("x.bin", {"shape": "4,6"}, "need --dtype"),
        ("x.bin", {"dtype": "float"}, "unknown dtype 'float'"),
        ("x.bin", {"dtype": "f32", "shape": "4,6.0"}, "--shape must look like"),
        (
            "x.bin",
            {"dtype": "f32", "shape": "4,7"},
            "holds 24 float32 values, but the shape [4, 7]",
        ),
        ("x.bin", {"dtype": "f16"}, "x.bin holds 48 float16 values, but x.npy holds 24"),
        ("cut.bin", {"dtype": "f32"}, "cut.bin has 95 bytes"),
        ("headless.npy", {"dtype": "f32"}, "headless.npy is not a file of arrays"),
    ],
)
def test_raw_bytes_that_do_not_fit_are_refused(compared, file, options, message):
    np.save("x.npy", SMALL)
    SMALL.tofile("x.bin")
    SMALL.tofile("headless.npy")
    Path("cut.bin").write_bytes(SMALL.tobytes()[:-1])
    assert message in complaint(compared(file, "x.npy", **options))


def test_arrays_pair_by_name_and_a_missing_one_fails(compared):
    save_file({"b": -SMALL, "a": SMALL, "more": SMALL}, "a.safetensors")
    np.savez("e.npz", a=SMALL, b=SMALL, c=SMALL)
    outcome = compared("a.safetensors", "e.npz")
    assert kinds(outcome) == {
        "a.safetensors:a": "rounding",
        "a.safetensors:b": "bug",
        "a.safetensors": "bug",
    }
    assert outcome.entries[1].verdict.where.output == "b"
    assert "lacks 'c', and holds 'more'" in outcome.entries[2].verdict.summary


def test_unnamed_arrays_pair_by_order_or_shape_or_not_at_all(compared):
    torch.save([torch.tensor(SMALL), torch.tensor(SMALL[0])], "e.pt")
    np.savez("named.npz", out=SMALL, lse=SMALL[0])
    save_file({"out": SMALL, "lse": SMALL[0]}, "shapes.safetensors")
    save_file({"out": SMALL, "lse": SMALL}, "alike.safetensors")
    np.savez("other.npz", y=SMALL, z=SMALL[0])
    assert compared("named.npz", "e.pt").status == 0
    assert compared("shapes.safetensors", "e.pt").status == 0
    assert "does not keep the order" in complaint(compared("alike.safetensors", "e.pt"))
    assert "under the same names" in complaint(compared("named.npz", "other.npz"))


def test_what_is_not_an_array_spoils_only_its_own_entry(compared):
    for name, device in (("a.pt", "xpu"), ("e.pt", "cpu")):
        torch.save({"model": "tiny", "device": device, "out": {"y": torch.ones(3)}}, name)
    outcome = compared("a.pt", "e.pt")
    assert kinds(outcome) == {"a.pt:out.y": "rounding"}
    assert [each.message[:26] for each in outcome.problems] == [
        f"'device' in {name} holds a s" for name in ("a.pt", "e.pt")
    ]


def test_folders_pair_by_name_in_natural_order_and_go_on_past_bad_files(compared, capsys):
    for folder in ("a/deep", "e/deep"):
        Path(folder).mkdir(parents=True)
    for name in ("layer_10", "layer_2", "deep/x", "cut", "lost"):
        np.save(f"e/{name}.npy", SMALL)
    np.save("a/layer_10.npy", -SMALL)
    np.save("a/deep/x.npy", SMALL)
    torch.save(torch.tensor(SMALL), "a/layer_2.pt")
    Path("a/cut.npy").write_bytes(Path("e/cut.npy").read_bytes()[:-4])
    Path("a/notes.txt").write_text("seed 0")
    Path("a/.DS_Store").write_text("")
    Path("a/deep/loop").symlink_to("..")
    outcome = compared("a", "e")
    assert list(kinds(outcome).items()) == [
        ("a/deep/x.npy", "rounding"),
        ("a/layer_2.pt", "rounding"),
        ("a/layer_10.npy", "bug"),
    ]
    lost, cut = (problem.message for problem in outcome.problems)
    assert lost == f"{Path('e/lost.npy')} has no counterpart in a"
    assert cut.startswith(f"{Path('a/cut.npy')} is truncated or damaged")
    assert "'notes.txt'" in capsys.readouterr().err


def test_nothing_to_compare_is_never_a_pass(compared):
    for folder in "ae":
        Path(folder).mkdir()
    np.save("e/x.npy", SMALL)
    np.savez("none.npz")
    assert complaint(compared("a", "e")) == "a holds no files of arrays"
    assert "two files or two folders" in complaint(compared("e/x.npy", "e"))
    assert complaint(compared("e", "absent")) == "absent does not exist"
    assert complaint(compared("none.npz", "e/x.npy")) == "none.npz holds no arrays"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_archive_is_not_blamed_on_the_kernel(compared, save):
    save("x.npz", X)
    data = bytearray(Path("x.npz").read_bytes())
    data[len(data) // 2] ^= 16
    Path("flipped.npz").write_bytes(data)
    assert "flipped.npz is truncated or damaged" in complaint(compared("flipped.npz", "x.npz"))


def test_an_archive_too_large_to_unpack_is_refused(compared, monkeypatch):
    np.savez_compressed("x.npz", X)
    np.save("x.npy", X)
    full = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert "set TMPDIR" in complaint(compared("x.npz", "x.npy"))
    monkeypatch.setattr("closecall._arrays.io.files.MAX_UNPACKED", 1000)
    assert "over the limit" in complaint(compared("x.npz", "x.npy"))


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(list(MAPPED)), st.floats(0, 1), st.binary(max_size=4), st.integers(0, 4))
def test_a_mangled_file_gets_a_verdict_or_is_named(compared, name, where, inserted, removed):
    MAPPED[name](name, SMALL)
    np.save("expected.npy", SMALL)
    data = Path(name).read_bytes()
    cut = int(where * len(data))
    Path(name).write_bytes(data[:cut] + inserted + data[cut + removed :])
    outcome = compared(name, "expected.npy")
    assert outcome.entries or outcome.problems
    assert all(name in problem.message for problem in outcome.problems)


def test_an_archive_with_a_mangled_name_is_named(compared):
    np.savez("actual.npz", **{"\u00e9": SMALL})
    np.save("expected.npy", SMALL)
    data = Path("actual.npz").read_bytes()
    Path("actual.npz").write_bytes(data.replace("\u00e9.npy".encode(), b"\x80\x80.npy"))
    (problem,) = compared("actual.npz", "expected.npy").problems
    assert "actual.npz" in problem.message and "damaged" in problem.message
