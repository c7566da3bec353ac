from types import SimpleNamespace

import flatbuffers
import numpy as np
import pytest
from PIL import Image

from qtool.data.metadata import described_inputs
from qtool.errors import FileError, UsageError
from tests.support.samples import opened, taking

PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
PHOTO = Image.fromarray(PIXELS)
GREY = PIXELS[..., 0]


def read(tmp_path, image, shape=(1, 4, 6, 3), name="a.png", exif=b"", **options):
    image.save(tmp_path / name, lossless=True, exif=exif)
    return opened(taking(shape), tmp_path, **(options or {"std": 1}))[0][0][0]


def with_normalization(model, mean, std, units=1, stats=None):
    """Writes TFLITE_METADATA with nothing but the first input's NormalizationOptions, and perhaps its max and min."""
    builder = flatbuffers.Builder()

    def table(fields, kind=None):
        builder.StartObject(8)
        for number, offset in fields.items():
            builder.PrependUOffsetTRelativeSlot(number, offset, 0)
        builder.PrependUint8Slot(0, kind or 0, 0)
        return builder.EndObject()

    def listed(offset, times=1):
        builder.StartVector(4, times, 4)
        for _ in range(times):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def floats(*lists):
        return table({number: builder.CreateNumpyVector(np.float32([v]).ravel()) for number, v in enumerate(lists)})

    tensor = {4: listed(table({1: floats(mean, std)}, kind=1), units)} | ({5: floats(*stats)} if stats else {})
    builder.Finish(table({3: listed(table({2: listed(table(tensor))}))}), b"M001")
    model.metadata["TFLITE_METADATA"] = bytes(builder.Output())
    return model


@pytest.mark.parametrize("name", ["a.PNG", "a.bmp", "a.tiff", "a.webp", "a.ppm"])
def test_lossless_formats(tmp_path, name):
    np.testing.assert_array_equal(read(tmp_path, PHOTO, name=name), PIXELS)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (PHOTO.convert("RGBA"), PIXELS),
        (PHOTO.quantize(), PIXELS),
        (Image.fromarray(GREY), np.dstack([GREY] * 3)),
        (Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
    ],
    ids=["RGBA", "palette", "grey", "16-bit grey"],
)
def test_modes(tmp_path, image, expected):
    np.testing.assert_array_equal(read(tmp_path, image), expected)


def test_exif_rotation_is_undone(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(read(tmp_path, PHOTO.rotate(90, expand=True), exif=exif), PIXELS)


def test_layout_comes_from_the_shape_and_means_follow_the_models_channel_order(tmp_path):
    found = read(tmp_path, PHOTO, (1, 3, 4, 6), mean=(1, 2, 3), std=2, bgr=True)
    np.testing.assert_array_equal(found, ((PIXELS[..., ::-1] - [1, 2, 3]) / 2).transpose(2, 0, 1))
    np.testing.assert_array_equal(read(tmp_path, PHOTO, (1, 4, 6)), PHOTO.convert("L"))
    np.testing.assert_array_equal(read(tmp_path, PHOTO, (-1, -1, -1, 3)), PIXELS)


def test_resizing(tmp_path):
    np.testing.assert_array_equal(read(tmp_path, PHOTO, (1, 4, 4, 3)), PIXELS[:, 1:5])
    boxed = read(tmp_path, PHOTO, (1, 6, 6, 3), std=1, resize="letterbox")
    np.testing.assert_array_equal(boxed, np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)]))
    stretched = read(tmp_path, PHOTO, (1, 8, 6, 3), std=1, resize="stretch")
    np.testing.assert_array_equal(stretched, PHOTO.resize((6, 8)))


def test_normalization_is_given_or_recorded_but_never_guessed(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    with pytest.raises(UsageError, match="never guesses"):
        opened(taking((1, 4, 6, 3)), tmp_path)
    with pytest.raises(UsageError, match="each of the 3 channels"):
        opened(taking((1, 4, 6, 3)), tmp_path, mean=(1, 2))
    model = with_normalization(taking((1, 4, 6, 3)), 128, 64)
    np.testing.assert_array_equal(opened(model, tmp_path)[0][0][0], (PIXELS - 128.0) / 64)
    np.testing.assert_array_equal(opened(model, tmp_path, std=2)[0][0][0], PIXELS / 2)
    np.testing.assert_array_equal(opened(taking((1, 4, 6, 3), dtype="uint8"), tmp_path)[0][0][0], PIXELS)


@pytest.mark.parametrize("data", [PIXELS, PIXELS.astype(float), PIXELS.ravel(), PIXELS / 127.5 - 1])
@pytest.mark.parametrize("flags", [{}, {"mean": 127.5, "std": 127.5}])
def test_arrays_of_pixels_are_normalized_once(data, flags):
    model = taking((1, 4, 6, 3)) if flags else with_normalization(taking((1, 4, 6, 3)), 127.5, 127.5)
    np.testing.assert_allclose(opened(model, data, **flags)[0][0][0], PIXELS / 127.5 - 1, atol=1e-6)


def test_each_channel_of_an_array_gets_its_own_mean():
    found = opened(taking((1, 3, 4, 6)), PIXELS.transpose(2, 0, 1), mean=(10, 20, 30), std=2)[0][0][0]
    np.testing.assert_array_equal(found.transpose(1, 2, 0), (PIXELS - [10, 20, 30]) / 2)


@pytest.mark.parametrize("data", [PIXELS / 255, (PIXELS - 120.0) / 58, PIXELS * 100.0])
def test_arrays_in_other_units_are_refused_unless_the_flags_say_to_leave_them(data):
    model = with_normalization(taking((1, 4, 6, 3)), 127.5, 127.5)
    with pytest.raises(FileError, match="neither pixels of 0 to 255 nor the -1 to 1"):
        opened(model, data)
    as_it_is = opened(model, data, mean=0, std=1)
    np.testing.assert_array_equal(as_it_is[0][0][0], np.float32(data))
    assert "metadata says -1 to 1" in as_it_is.warnings[-1]


@pytest.mark.parametrize(("shape", "flags"), [((1, 72), {"std": 255}), ((1, 4, 6, 3), {"bgr": True})])
def test_image_flags_that_nothing_would_heed_are_refused(shape, flags):
    with pytest.raises(UsageError, match="for image"):
        opened(taking(shape), PIXELS.ravel(), **flags)


@pytest.mark.parametrize(
    ("dtype", "flags", "unit"), [("float32", {"std": 255}, 65535), ("float32", {"std": 1000}, 1000), ("int32", {}, 1)]
)
def test_16_bits_keep_their_levels(tmp_path, dtype, flags, unit):
    Image.fromarray(levels := GREY.astype(np.uint16) + 7800).save(tmp_path / "a.png")
    found = opened(taking((1, 4, 6, 1), dtype=dtype), tmp_path, **flags)[0][0]
    np.testing.assert_allclose(found[0, ..., 0], levels / unit, rtol=1e-6)


def test_a_photo_is_decoded_once(tmp_path):
    for name in "ab":
        PHOTO.save(tmp_path / f"{name}.png")
    first = list(samples := opened(taking((1, 4, 4, 3)), tmp_path, std=1))
    Image.new("RGB", (4, 4)).save(tmp_path / "b.png")
    np.testing.assert_array_equal(samples[1], first[1])


def test_damaged_metadata_describes_nothing():
    model = with_normalization(taking((1, 4, 6, 3)), 127.5, 127.5)
    whole = model.metadata["TFLITE_METADATA"]
    for size in range(len(whole)):
        model.metadata["TFLITE_METADATA"] = whole[:size]
        assert not any("metadata" in warning for warning in opened(model, PIXELS).warnings)


def described(model):
    return described_inputs(SimpleNamespace(model=model, graph_index=0, ports=[SimpleNamespace(is_quantized=False)]))


@pytest.mark.parametrize("std", [0, np.nan])
def test_statistics_stand_in_for_a_useless_normalization(std):
    model = with_normalization(taking((1, 4, 6, 3)), 0, std, stats=([1, 3], [-2, 0]))
    assert described(model) == {0: (None, None, (-2, 3), None)}


def test_no_damaged_byte_of_metadata_raises():
    model = with_normalization(taking((1, 4, 6, 3)), 127.5, 127.5, stats=(1, -1))
    whole = model.metadata["TFLITE_METADATA"]
    assert described(model) == {0: ((127.5,), (127.5,), (-1, 1), None)}
    for position in range(len(whole)):
        for byte in b"\0", b"\1", b"\x7f", b"\xff":
            model.metadata["TFLITE_METADATA"] = whole[:position] + byte + whole[position + 1 :]
            assert described(model).keys() <= {0}


def test_metadata_that_repeats_one_long_list_describes_nothing():
    model = with_normalization(taking((1, 4, 6, 3)), np.zeros(20_000), 0, units=20_000, stats=(1, -1))
    assert described(model) == {}


@pytest.mark.parametrize(
    ("mean", "std", "advice"), [(0.5, (0.2, 0.4, 0.6), "127.5 --std 51,102,153"), (0.5, 1, "127.5 --std 255")]
)
def test_a_normalization_for_pixels_of_0_to_1_is_refused(tmp_path, mean, std, advice):
    PHOTO.save(tmp_path / "a.png")
    for data in (tmp_path, PIXELS):
        with pytest.raises(UsageError, match=f"give --mean {advice}"):
            opened(taking((1, 4, 6, 3)), data, mean=mean, std=std)


def test_a_mean_may_be_a_numpy_scalar():
    plain, scalar = (opened(taking((1, 4, 6, 3)), PIXELS, mean=mean, std=64)[0] for mean in (100, np.float32(100)))
    np.testing.assert_array_equal(plain, scalar)


def test_a_cut_off_image_is_named(tmp_path):
    PHOTO.save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(FileError, match=r"a\.png: is a damaged image"):
        opened(taking((1, 4, 6, 3)), tmp_path, std=1)


def test_real_metadata_and_photos(shared):
    import qtool

    samples = opened(
        qtool.load(shared / "corpus/mobilenet_v1/model.tflite"), shared / "corpus/photos/calib", samples=12
    )
    pixels = np.stack([sample[0] for sample in samples])
    assert (pixels.shape, pixels.min(), pixels.max(), samples.warnings) == ((12, 1, 224, 224, 3), -1, 1, [])
