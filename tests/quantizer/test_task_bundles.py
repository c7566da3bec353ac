import io
import json
import os
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import qtool
from qtool import formats
from tests.support.builder import Builder
from tests.support.paths import ROOT
from tests.support.programs import program

DETECTOR, LANDMARKS, SHAPES = "face_detector.tflite", "face_landmarks_detector.tflite", "inner.task/shapes.tflite"
PHOTOS = ("--data", "photos", "--mean", "0", "--std", "255")


def model(*shape):
    b = Builder()
    size = int(np.prod(shape))
    flat = b.op("RESHAPE", [b.input(shape), b.constant([1, size], "int32")], (1, size))
    formats.write(b.model(b.dense(flat, 32)), content := io.BytesIO(), "tflite")
    return content.getvalue()


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", compression) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def unzipped(content):
    """Each member must be usable in place."""
    members = {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for entry in archive.infolist():
            start = entry.header_offset + 30 + len(entry.filename.encode())
            members[entry.filename] = archive.read(entry)
            assert (start % 4, content[start : start + entry.file_size]) == (0, members[entry.filename])
    return members


@pytest.fixture(autouse=True)
def members(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    os.mkdir("photos")
    for number in range(12):
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(f"photos/{number}.png")
    np.save("points.npy", random.uniform(size=(12, 40, 2)))
    inner = zipped({"shapes.tflite": model(1, 40, 2), "names.txt": b"smile"})
    found = {DETECTOR: model(1, 6, 6, 3), LANDMARKS: model(1, 8, 8, 3), "géométrie.pb": b"12345", "inner.task": inner}
    Path("face.task").write_bytes(zipped(found, zipfile.ZIP_DEFLATED))
    return found


def fed(report):
    return [each["name"] for each in report["members"] if each["report"] and each["report"]["samples"]["used"]]


def test_the_models_shrink_and_the_rest_is_kept(cli, members):
    for _ in range(2):  # it replaces its own output
        outcome = cli("quantize", "face.task")
    packed = unzipped(Path("face.dynamic.task").read_bytes())
    inner = unzipped(packed["inner.task"])

    assert outcome.code == 0
    assert list(packed) == list(members)
    assert (packed["géométrie.pb"], inner["names.txt"]) == (b"12345", b"smile")
    assert all(len(packed[name]) < len(members[name]) / 2 for name in (DETECTOR, LANDMARKS, "inner.task"))
    assert all(f"{name} got no data" in outcome.err for name in (DETECTOR, LANDMARKS, SHAPES))
    assert "already quantized" in cli("quantize", "face.dynamic.task").err


def test_whole_photos_reach_only_the_detector(cli):
    report = cli("quantize", "face.task", *PHOTOS, "--mode", "int8", "-o", "q.task", "--json").report
    assert fed(report) == [DETECTOR]
    assert [each.split()[0] for each in report["warnings"] if "got no data" in each] == [LANDMARKS, SHAPES]
    assert report["output"] == {"path": "q.task", "bytes": os.path.getsize("q.task"), "format": "task"}

    compare = ("compare", "face.task", "q.task", *PHOTOS, "--tensor-samples", "0", "--min-sqnr", "20", "--json")
    assert [gate["name"] for gate in cli(*compare).report["gates"] if not gate["ok"]] == ["evidence"]
    assert cli(*compare, "--data", "face_landmarks_detector=photos", "--data", "points.npy").report["ok"]


def test_data_goes_to_the_model_that_it_names_or_fits():
    data = ["face_landmarks_detector=photos", "points.npy"]
    assert fed(qtool.quantize("face.task", data, mean=0, std=255, effort="fast").report) == [LANDMARKS, SHAPES]
    assert fed(qtool.quantize("face.task", {"shapes": np.load("points.npy")}, effort="fast").report) == [SHAPES]


@pytest.mark.parametrize("options", [{"keep_float": ["face_*"]}, {"calibration": "points.npy", "min_sqnr": 20}])
def test_a_model_that_is_kept_or_cannot_be_held_to_the_goal_keeps_its_bytes(members, options):
    qtool.quantize("face.task", output="q.task", **options)
    packed = unzipped(Path("q.task").read_bytes())
    assert [name for name in members if packed[name] != members[name]] == ["inner.task"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "q.tflite"], "needs the extension .task"),
        ([*PHOTOS, "--input-type", "int8"], "MediaPipe refuses integer inputs"),
        (["--data", "hand=photos"], f"holds no model 'hand'. It has: {DETECTOR}"),
        (["--max-bytes", "1000"], "is for a single model"),
        (["-o", "face.task"], "never writes over"),
    ],
)
def test_what_would_not_work_is_refused(cli, flags, message):
    before = set(os.listdir())
    assert message in cli("quantize", "face.task", *flags).err
    assert set(os.listdir()) == before


def test_damage_is_named(cli, members):
    damaged = {
        "face.task: the bundle is cut off": zipped(members)[:5000],
        f"face.task/{DETECTOR}: the file is cut off": zipped({DETECTOR: members[DETECTOR][:500]}),
        "holds no TFLite model": zipped({"notes.txt": b""}),
    }
    for message, content in damaged.items():
        Path("face.task").write_bytes(content)
        assert message in cli("quantize", "face.task").err


@pytest.mark.parametrize("padding", [1, 2, 3, 4])
def test_a_padded_bundle_is_known_whatever_its_name(cli, members, padding):
    Path("download").write_bytes(bytes(padding) + zipped(members))
    sections = cli("inspect", "download", "--json").report["bundle"]["sections"]
    assert [each["role"] for each in sections if each["type"] == "model"] == [DETECTOR, LANDMARKS, SHAPES]
    assert "a MediaPipe bundle" in cli("convert", "download", "-o", "m.circle").err


def test_check_and_explore_take_a_bundle(cli):
    assert cli("check", "face.task", "--json").report["ok"]
    report = cli("explore", "face.task", "-o", "forms", "--json").report
    assert report["model"]["bytes"] == os.path.getsize("face.task")
    assert all(DETECTOR in unzipped(Path(each["path"]).read_bytes()) for each in report["candidates"])


def draw_hand(path, angle):
    image = Image.new("RGB", (320, 320), (60, 80, 100))
    pen, skin = ImageDraw.Draw(image), (226, 172, 140)
    pen.rounded_rectangle((118, 150, 202, 245), 28, skin)
    pen.rectangle((134, 230, 188, 320), skin)
    for base, tip in [
        ((130, 225), (72, 165)),
        ((130, 170), (112, 78)),
        ((151, 165), (150, 62)),
        ((172, 165), (184, 72)),
        ((191, 175), (218, 104)),
    ]:
        pen.line([base, tip], skin, 19)
        pen.ellipse((tip[0] - 9, tip[1] - 9, tip[0] + 9, tip[1] + 9), skin)
    image.rotate(angle, fillcolor=(60, 80, 100)).filter(ImageFilter.GaussianBlur(1.5)).save(path)


@pytest.mark.runtimes
def test_a_hand_landmarker_finds_the_same_hands_in_mediapipe():
    def mediapipe(*words):
        worker = ROOT / "tests/support/mediapipe_worker.py"
        return subprocess.check_output([program("mediapipe", "python"), worker, *words])

    mediapipe("pack", "hand.task")
    os.mkdir("hands")
    for angle in range(-40, 40, 5):
        draw_hand(f"hands/{angle}.png", angle)
    draw_hand("test.png", 12)

    qtool.quantize("hand.task", "hands", output="q.task")

    before, after = (np.array(json.loads(mediapipe("run", name, "test.png"))) for name in ("hand.task", "q.task"))
    assert os.path.getsize("q.task") < 0.7 * os.path.getsize("hand.task")
    assert before.shape == after.shape == (1, 21, 2)
    assert np.abs(before - after).mean() < 0.01
