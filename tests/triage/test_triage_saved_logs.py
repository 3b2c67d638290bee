"""One log, as terminals, CI systems, archives and people save it."""

import bz2
import functools
import gzip
import html
import io
import json
import lzma
import re
import tarfile
import zipfile

import pytest
from triage_tools import answers, only, read, read_text, torch_message

from closecall._triage import prefilter, scanner


@functools.cache
def as_written(log):
    return answers(read(log))


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


def zipped(text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("job/", "")
        archive.writestr("job/4_Test.txt", text)
        archive.writestr("0_job.txt.gz", gzip.compress(text.encode()))
        archive.writestr("__MACOSX/._0_job.txt", bytes(200))
    return buffer.getvalue()


def tarred(text):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("./logs/run.log")
        member.size = len(text.encode())
        archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


BUILD = "[ 12%] Building CXX object a.o\n" * 20_000
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "doubled line ends": lambda text: text.replace("\n", "\r\r\n"),
    "no last newline": str.rstrip,
    "trimmed": lambda text: re.sub(r"(?m)^ +| +$", "", text),
    "single spaces": lambda text: re.sub(" +", " ", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "GitHub Actions": prefixed("2026-01-02T03:04:05.6789012Z "),
    "gh run view": prefixed("test (3.11)\tRun pytest\t2026-01-02T03:04:05.6789012Z "),
    "Jenkins": prefixed("[2026-01-02T03:04:05.678Z] "),
    "clock": prefixed("03:04:05  "),
    "Buildkite": prefixed("\x1b_bk;t=1767323045000\x07"),
    "ctest": prefixed("17: "),
    "docker": prefixed("#9 12.34 "),
    "torchrun": prefixed("[rank0]: "),
    "mpirun": prefixed("[1,0]<stdout>:"),
    "logging": prefixed("2026-01-02 03:04:05,678 - ci.run - INFO - "),
    "basicConfig": prefixed("INFO:root:"),
    "loguru": prefixed("2026-01-02 03:04:05.678 | INFO     | ci:run:12 - "),
    "containerd": prefixed("2026-01-02T03:04:05.678Z stdout F "),
    "Docker's JSON": lambda text: "".join(
        json.dumps({"log": piece, "stream": "stdout"}) + "\n"
        for piece in re.findall(".{1,50}\n?|\n", text)
    ),
    "quoted": prefixed("> "),
    "indented": prefixed("    "),
    "fenced": lambda text: f"It fails here:\n\n```console\n{text}```\n\nAny idea?\n",
    "pasted twice": lambda text: text + text,
    "after a long build": lambda text: BUILD + text,
}
# These are undone before any line is read, so one style of log is enough.
PACKED = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-16 appended": lambda text: b"started\r\n" + text.encode("utf-16-le"),
    "a code page": lambda text: f"Größe\n{text}".encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zip": zipped,
    "tar": tarred,
}


@pytest.mark.parametrize("style", ["auto", "native", "line"])
@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_it_gives_the_same(logs, save, style):
    log = logs / f"{style}.log"
    assert answers(read_text(save(log.read_text("utf-8")))) == as_written(log)


@pytest.mark.parametrize("pack", PACKED.values(), ids=PACKED)
def test_it_gives_the_same_encoded_or_packed(logs, pack):
    log = logs / "line.log"
    assert answers(read_text(pack(log.read_text("utf-8")))) == as_written(log)


@pytest.mark.parametrize(
    "name",
    [
        *("crlf", "utf-16", "utf-8 with a mark", "gzip", "zip", "fenced", "pasted twice"),
        *("after a long build", "GitHub Actions", "mpirun", "Docker's JSON"),
    ],
)
def test_junit_gives_the_same(logs, name):
    report = logs / "junit.xml"
    saved = (SAVED | PACKED)[name](report.read_text("utf-8"))
    assert answers(read_text(saved)) == answers(read(report))


def test_text_after_junit_and_a_cut_test_case_are_read(logs):
    report = (logs / "junit.xml").read_text("utf-8")
    assert "t.py::test_z" in [
        each.test for each in read_text(f"{report}\nFAILED t.py::test_z\n").entries
    ]
    cut = f'Here:\n<testcase name="test_a"><failure>\n{torch_message(3, 64, 0.5, 0.125)}'
    assert only(cut).figures["mismatched"] == 3


APPROX = "FAILED t.py::test_mean[größe] - assert 0.75 == 0.5 ± 5.0e-07\n"


@pytest.mark.parametrize(
    ("encoding", "before"),
    [
        *((each, "") for each in ("utf-8-sig", "utf-16", "utf-32", "cp1252")),
        *((each, BUILD) for each in ("utf-8", "utf-8-sig", "utf-16")),
        ("cp1252", "." * 3000 + "\n"),
        ("utf-8", "ok🎉🎉\n" * 30),
        *(("utf-8", " " * shift + ("━" * 40 + "\n") * 2500) for shift in range(3)),
        *(("utf-16", " " * shift + "🎉" * 70_000 + "\n") for shift in range(2)),
    ],
    ids=lambda each: ascii(each[:9]),
)
def test_the_encoding_changes_nothing(encoding, before):
    data = (before + APPROX).replace("\n", "\r\n").encode(encoding)
    for content in (data, gzip.compress(data, 1)):
        entry = only(content)
        assert (entry.test, entry.figures) == ("t.py::test_mean[größe]", {"atol": 5e-7})
        assert entry.verdict.summary == only(APPROX).verdict.summary


@pytest.mark.parametrize(
    "content",
    [
        (BUILD + APPROX).encode("cp1252"),
        f"{'━' * 40} 5 MB\n{BUILD[:3100]}".encode() + b"\xe2\x94\n\xff\n" + APPROX.encode(),
        (BUILD + APPROX).encode() + b"\xff\n",
        APPROX.encode() + "━".encode()[:2],
        APPROX.encode("utf-16") + b"\n",
        APPROX.encode("cp437"),
        APPROX.encode().decode("cp437").encode("utf-16"),
    ],
    ids=["late code page", "early damage", "late damage", "cut", "cut utf-16", "DOS", "PowerShell"],
)
def test_bytes_that_cannot_be_read_as_meant_cost_no_failure_and_no_figure(content):
    (entry,) = answers(read_text(content))
    assert entry[0].startswith("t.py::test_mean[gr")
    assert entry[1:] == answers(read_text(APPROX))[0][1:]


@pytest.mark.parametrize("escape", ["", "^[", "\ufffd"])
def test_colours_that_lost_their_escape_go_too(logs, escape):
    text = (logs / "colour.log").read_text("utf-8").replace("\x1b", escape)
    assert answers(read_text(text)) == answers(read(logs / "colour.log"))


@pytest.mark.parametrize(
    "mangle",
    [
        lambda text: " ".join(text.split()),
        lambda text: " ".join(prefixed("E   ")(text).split()),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: json.dumps({"message": text}),
        lambda text: repr({"message": text}),
        lambda text: f'<failure message="{html.escape(text).replace(chr(10), "&#10;")}">',
        lambda text: text.partition("\n\n")[2],
        lambda text: f"After the upgrade we see `{' '.join(text.split())}` now and then.",
    ],
)
def test_a_pasted_message_keeps_its_figures(mangle):
    entry = only(mangle(torch_message(3, 64, 0.5, 0.125)))
    figures = {"mismatched": 3, "total": 64, "max_abs": 0.5, "max_rel": 0.125}
    assert entry.figures == figures | {"atol": 1e-5, "rtol": 1.3e-6}


def test_a_log_joined_into_one_line_keeps_every_failure(logs):
    joined = " ".join((logs / "quiet.log").read_text("utf-8").split("\n"))
    assert [each[:3] for each in answers(read_text(joined))] == [
        each[:3] for each in answers(read(logs / "quiet.log"))
    ]


def test_a_cut_copy_of_a_message_is_the_same_failure():
    message = torch_message(3, 64, 0.5, 0.125)
    assert len(only(f"{message[:120]}\n\nThe whole of it:\n\n{message}").figures) == 6


def test_a_folder_and_standard_input_are_read(command, logs, tmp_path):
    (tmp_path / "job" / ".git").mkdir(parents=True)
    (tmp_path / "job" / ".git" / "index").write_bytes(bytes(100))
    (tmp_path / "job" / "run.log").write_bytes((logs / "opinfo.log").read_bytes())
    status, printed, _ = command(
        tmp_path, "-", "--json", stdin=zipped((logs / "xdist.log").read_text("utf-8"))
    )
    assert (status, len(json.loads(printed)["failures"])) == (1, 2 + 8)


@pytest.mark.parametrize("style", ["auto", "long", "line", "uncaptured", "colour", "unittest"])
def test_skipping_to_cues_loses_nothing(logs, style, monkeypatch):
    log = logs / f"{style}.log"
    monkeypatch.setattr(scanner, "_PASTE", 0)
    sifted = answers(read(log))
    monkeypatch.setattr(scanner.LogScanner, "wants_next_line", lambda _: True)
    assert sifted == answers(read(log))


@pytest.mark.parametrize(
    "message",
    [
        "Mismatched elements: 3 / 64 (4.7%)",
        "Mismatch: 12.5%",
        "(mismatch 12.5%)",
        "Jacobian mismatch for output 0 with respect to input 0,",
        "Tensors failed to compare as equal!",
        "Expected near equality of these values. Contents does not match.",
    ],
)
def test_a_message_that_stands_alone_is_found_late_in_a_log(message):
    assert answers(read_text(BUILD[:31_000] + message)) == answers(read_text(message)) != []


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_lines_keep_their_numbers_however_the_text_arrives(size):
    lines = [f"line {number}" for number in range(1, 500)]
    lines[299] = "ValueError: here"
    text = "\n".join(lines)
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    sifted = list(prefilter.candidate_lines(pieces, lambda: False))
    assert sifted == list(enumerate(lines, 1))[199:302]
