"""Files as people save them, and as they arrive after a failed copy."""

import gzip
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from closecall import InputError
from closecall._cli.saved_call import load

X = np.arange(600, dtype=np.float32).reshape(20, 30) / 7

WRITERS = {
    "x.npy": lambda path: np.save(path, X),
    "big-endian.npy": lambda path: np.save(path, X.astype(">f4")),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "x.npz": lambda path: np.savez(path, x=X),
    "compressed.npz": lambda path: np.savez_compressed(path, x=X),
    "x.safetensors": lambda path: save_file({"x": torch.tensor(X)}, path, {"format": "pt"}),
    "x.pt": lambda path: torch.save(torch.tensor(X), path),
    "parameter.pth": lambda path: torch.save(torch.nn.Parameter(torch.tensor(X)), path),
    "old.pt": lambda path: torch.save(torch.tensor(X), path, _use_new_zipfile_serialization=False),
}


def only_array(path):
    content = load(path).content
    array = content["x"] if isinstance(content, dict) else content
    return array.detach().numpy() if isinstance(array, torch.Tensor) else array


class Touches:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_reads_back_under_any_name(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    assert np.array_equal(only_array(path), X)
    for other in ("résultat [1].BIN", "wrong.safetensors", "wrong.npy"):
        path = path.rename(tmp_path / other)
        assert np.array_equal(only_array(path), X)


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    whole = path.read_bytes()
    for length in (1, 7, 12, 40, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=name) as caught:
            load(path)
        assert "\n" not in str(caught.value)
        assert length < 40 or "damaged" in str(caught.value)


@pytest.mark.parametrize(
    "dtype",
    "bfloat16 float16 float64 complex64 int8 int64 uint16 bool float8_e4m3fn float8_e5m2"  # noqa: SIM905
    " float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu".split(),
)
def test_safetensors_keeps_the_dtype(tmp_path, dtype):
    tensors = {"x": torch.tensor([[1, 2], [4, 8]]), "scalar": torch.tensor(2)}
    tensors["empty"] = torch.ones(0, 3)
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    save_file(tensors, path := tmp_path / "x.safetensors")
    for name, array in load(path).content.items():
        assert (array.dtype.name, array.shape) == (dtype, tensors[name].shape)
        assert array.astype(complex).tolist() == tensors[name].to(torch.complex128).tolist()


def test_bfloat16_survives_numpy_files(tmp_path):
    narrow = X.astype(ml_dtypes.bfloat16)
    np.save(tmp_path / "x.npy", narrow)
    np.savez(tmp_path / "x.npz", x=narrow)
    for name in ("x.npy", "x.npz"):
        assert only_array(tmp_path / name).dtype == narrow.dtype
        assert np.array_equal(only_array(tmp_path / name), narrow)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_in_a_numpy_file_is_not_guessed(tmp_path, dtype):
    np.save(path := tmp_path / "x.npy", X.astype(dtype))
    with pytest.raises(InputError, match=r"float8.*\.safetensors"):
        load(path)


def test_arrays_saved_one_after_another_are_all_read(tmp_path):
    with (path := tmp_path / "x.npy").open("wb") as file:
        np.save(file, X)
        np.save(file, -X[0])
    first, second = load(path).content
    assert np.array_equal(first, X)
    assert np.array_equal(second, -X[0])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.npy", lambda path, item: np.save(path, np.array(item))),
        ("x.npz", lambda path, item: np.savez(path, x=X, extra=item)),
        ("x.pt", lambda path, item: torch.save({"x": item}, path)),
        ("x.pt", lambda path, item: torch.save(item, path, pickle_protocol=4)),
        ("x.pt", lambda path, item: torch.save(item, path, _use_new_zipfile_serialization=False)),
        ("x.pt", lambda path, item: path.write_bytes(pickle.dumps(item))),
    ],
)
def test_a_pickle_is_refused_and_never_run(tmp_path, monkeypatch, name, write):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    write(tmp_path / name, Touches(tmp_path / "ran"))
    with pytest.raises(InputError, match="pickl") as caught:
        load(tmp_path / name)
    assert "weights_only" not in str(caught.value)
    assert not (tmp_path / "ran").exists()


def zip_of_text(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "1.0")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "does not exist$"),
        (lambda path: np.save(path, X), r"did you mean .*out\.npy"),
        (Path.mkdir, "is a folder"),
        (Path.touch, "is empty"),
        (lambda path: path.write_text("1.0,2.0\n"), "is not a file of arrays"),
        (X.tofile, "is not a file of arrays"),
        (lambda path: path.write_text("version https://git-lfs.example/spec/v1\n"), "LFS pointer"),
        (lambda path: path.write_bytes(gzip.compress(b"data")), "is compressed"),
        (zip_of_text, "is a zip archive"),
        (lambda path: torch.save(torch.nn.ReLU(), path), r"Python object \(torch\.nn.*ReLU"),
    ],
)
def test_a_file_that_is_not_arrays_says_what_it_is(tmp_path, write, message):
    write(tmp_path / "out")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "out")
