"""Classes and masks, as people keep them."""

import numpy as np
import pytest
from PIL import Image

import qtool
from tests.support.builder import Builder
from tests.support.vision_models import answering, save_photos

# In the order in which they are read. Each is pure red, green or blue, which the model tells apart.
PHOTOS = {"blue/1.png": 0, "blue/sky 2.png": 0, "dark green/1.png": 1, "red/café.png": 2}
OPTIONS = {"mean": 0, "std": 255, "tensor_samples": 0}


@pytest.fixture
def photos(tmp_path):
    for name, kind in PHOTOS.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), ("blue", "green", "red")[kind]).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def colours(order=(2, 1, 0)):
    b = Builder()
    mean = b.op("MEAN", [b.input((1, 4, 4, 3)), [1, 2]], (1, 3))
    return b.model(b.dense(mean, 3, weights=np.eye(3)[list(order)], bias=np.zeros(3)))


def top1(photos, labels, model=None, **options):
    report = qtool.compare(model or colours(), model or colours(), photos, labels=labels, **OPTIONS, **options)
    assert report["task"]["figures"]["top1"] == report["accuracy"]["top1"]
    return report["accuracy"]["top1"]


TABLES = {
    "indices": b"0\n0\n1\n2\n",
    "names": b"blue\nblue\ndark green\nred\n",
    "names below a header": b"Label\r\nBlue\r\nblue\r\n\r\nDark_Green\r\nred",
    "the list of classes": b"0 blue\n1 dark green\n2 red\n",
    "another order": "filename,label\ncafé.png,2\ndark green/1.png,1\nsky 2.png,0\nblue/1.png,0\nmore.png,1\n".encode(),
    "spaces": "café.png 2\ndark green/1.png 1\nsky 2.png 0\nblue/1.png 0\n".encode(),
    "excel": "My photos;;\nClass;Note;File\nred;;CAFÉ.JPG\ndark green;ok;C:\\p\\dark green\\1.jpg\n;;\n"
    "blue;;sky 2.jpg\nblue;;blue\\1.jpg\n".encode("utf-8-sig"),
    "stems": '\ufeff"id","label"\n"café","red"\n"dark green/1","dark green"\nsky 2,blue\nblue/1,blue\n'.encode(),
    "one-hot": "file,b,g,r\ncafé.png,0,0,1\ndark green/1.png,0,1,0\nsky 2.png,1,0,0\nblue/1.png,1,0,0\n".encode(),
}


@pytest.mark.parametrize("samples", [None, 3])
@pytest.mark.parametrize("table", TABLES)
def test_every_form_of_table_gives_each_photo_its_own_label(tmp_path, photos, table, samples):
    (tmp_path / "truth.csv").write_bytes(TABLES[table])

    assert top1(photos, tmp_path / "truth.csv", samples=samples) == 100


def test_a_title_above_labels_that_recur_is_no_label(tmp_path):
    pixels = np.broadcast_to(np.eye(3, dtype=np.float32)[[2, 1, 0] * 3, None, None], (9, 4, 4, 3))
    (names := tmp_path / "names.csv").write_text("Colour\n" + "blue\ngreen\nred\n" * 3)
    (numbers := tmp_path / "numbers.csv").write_text("3\n" + "0\n1\n2\n" * 3)

    assert qtool.compare(colours(), colours(), pixels, labels=names)["accuracy"]["top1"] == 100
    with pytest.raises(qtool.FileError, match="If that is a heading"):
        qtool.compare(colours(), colours(), pixels, labels=numbers)


def test_class_folders_are_counted_in_the_order_of_the_alphabet_unless_a_list_says_otherwise(photos):
    model = colours((0, 1, 2))

    assert top1(photos, photos) == top1(photos, ["blue", "blue", "dark green", "red"]) == 100
    assert top1(photos, photos, model) == 25
    model.attachments["labels.txt"] = b"red\ndark green\nblue\n"
    assert top1(photos, photos, model) == 100
    (photos / "classes.txt").write_text("red\ndark green\nblue\n")
    assert top1(photos, photos, colours((0, 1, 2))) == 100


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("blue/1.png,0\nsky 2.png,0\ndark green/1.png,1\n", "no label for .*café.png"),
        ("1.png,0\nsky 2.png,0\ncafé.png,2\n", "one entry that fits both"),
        ("blue/1.png,0\nsky 2.png,0\ndark green/1.png,1\ncafé.png,2\ncafé.png,1\n", "two entries"),
        ("blue/1.png,0\nsky 2.png,\ndark green/1.png,1\ncafé.png,2\n", "line 2 has no label"),
        ("blue\nblue\nred\nred\n", "names 2 classes, but the model has 3"),
    ],
)
def test_labels_that_cannot_be_placed_are_refused(tmp_path, photos, text, cause):
    (tmp_path / "truth.csv").write_text(text, "utf-8")

    with pytest.raises(qtool.FileError, match=cause):
        top1(photos, tmp_path / "truth.csv")


@pytest.mark.parametrize(
    ("name", "mode", "white"), [("a.png", "L", 255), ("a_mask.png", "P", 1), ("A.bmp", "RGB", 255)]
)
@pytest.mark.parametrize(("resize", "iou"), [("stretch", 0.75), ("letterbox", 0.75), ("crop", 0.5)])
def test_a_mask_follows_its_photo_through_resizing(tmp_path, name, mode, white, resize, iou):
    left_half = np.where(np.arange(16) < 8, 3, -3) * np.ones((1, 16, 16))
    model, photos = answering(left_half[..., None]), save_photos(tmp_path / "photos", ["a.jpg"], (160, 80))
    mask = Image.fromarray(np.uint8(white * (np.arange(160) < 60) * np.ones((80, 1)))).convert(mode)
    (tmp_path / "masks").mkdir()
    mask.save(tmp_path / "masks" / name)

    report = qtool.compare(model, model, photos, task="segment", labels=tmp_path / "masks", resize=resize, **OPTIONS)

    assert report["task"]["figures"]["iou"] == report["task"]["float_figures"]["iou"] == iou
    assert not report["task"]["poor"]


LEFT = (np.arange(16) < 8) * np.ones((16, 1), bool)


def with_palette(indices, *colours):
    image = Image.fromarray(np.uint8(indices)).convert("P")
    image.putpalette(np.ravel(colours).tolist())
    return image


MASKS = {
    "white first.gif": with_palette(~LEFT, (255, 255, 255), (0, 0, 0)),
    "red first.png": with_palette(~LEFT, (255, 0, 0), (0, 0, 0)),
    "soft edge.png": with_palette(np.where(LEFT, 0, 1 + (np.arange(16) == 8)), (255,) * 3, (0,) * 3, (40,) * 3),
    "no black.png": with_palette(LEFT, (68, 1, 84), (253, 231, 36)),
    "voc.png": with_palette(LEFT, (0, 0, 0), (128, 0, 0)),
    "cut-out.png": Image.fromarray(np.uint8(np.dstack([np.full((16, 16, 3), 255), 255 * LEFT]))),
    "one bit.png": Image.fromarray(LEFT),
    "16 bits.png": Image.fromarray(np.uint16(LEFT) * 65535),
    "one of many classes.png": Image.fromarray(np.uint8(15 * LEFT)),
}


def segmented(tmp_path, mask, name, folder="masks", command=qtool.compare):
    model, photos = answering(np.where(LEFT, 3, -3)[None, ..., None]), save_photos(tmp_path / "photos", ["a.jpg"])
    (tmp_path / folder).mkdir(exist_ok=True)
    mask.save(tmp_path / folder / name)
    options = {"task": "segment", "labels": tmp_path / folder, "mean": 0, "std": 255}
    if command is qtool.quantize:
        return qtool.quantize(model, photos, effort="fast", **options).report
    return qtool.compare(model, model, photos, tensor_samples=0, **options)


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_of_two_classes_is_read_however_it_was_saved(tmp_path, kind):
    assert segmented(tmp_path, MASKS[kind], f"a{kind[-4:]}")["task"]["figures"]["iou"] == 1


def test_a_mask_without_a_background_is_refused(tmp_path):
    with pytest.raises(qtool.FileError, match="holds 1 to 2, so none of it is background"):
        segmented(tmp_path, Image.fromarray(np.uint8(1 + LEFT)), "a.png")


def test_masks_among_the_photos_are_named(tmp_path):
    with pytest.raises(qtool.FileError, match=r"a_mask\.png: is a mask, but lies among the photos"):
        segmented(tmp_path, MASKS["voc.png"], "a_mask.png", "photos")


@pytest.mark.parametrize("command", [qtool.compare, qtool.quantize])
def test_labels_that_even_the_float_model_misses_get_a_warning(tmp_path, command):
    report = segmented(tmp_path, Image.fromarray(~LEFT), "a.png", command=command)
    assert any("Even the float model has an IoU of only 0.00" in warning for warning in report["warnings"])
