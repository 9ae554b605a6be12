"""Image files as people have them."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from wmrt import Error, read_image
from wmrt.images import resize

# Six flat patches, so that lossy formats keep it and any turn or mirror shows.
SCENE = np.random.default_rng(0).integers(40, 216, (2, 3, 3), np.uint8).repeat(32, 0).repeat(32, 1)
GREY = SCENE[..., :1].repeat(3, 2)
PICTURE = Image.fromarray(SCENE)


@pytest.mark.parametrize(
    ("name", "picture", "expected", "error"),
    [
        ("a.png", PICTURE, SCENE, 0),
        ("a.bmp", PICTURE, SCENE, 0),
        ("a.tiff", PICTURE, SCENE, 0),
        ("A PHOTO é.JPG", PICTURE, SCENE, 3),
        ("a.webp", PICTURE, SCENE, 3),
        ("cmyk.jpg", PICTURE.convert("CMYK"), SCENE, 3),
        ("rgba.png", PICTURE.convert("RGBA"), SCENE, 0),
        ("palette.png", PICTURE.quantize(6), SCENE, 0),
        ("palette.gif", PICTURE.quantize(6), SCENE, 0),
        ("grey.png", PICTURE.getchannel(0), GREY, 0),
        ("grey-alpha.png", PICTURE.getchannel(0).convert("LA"), GREY, 0),
        ("16-bit.png", Image.fromarray(SCENE[..., 0] * np.uint16(257)), GREY, 0),
        ("16-bit.pgm", Image.fromarray(SCENE[..., 0] * np.uint16(257)), GREY, 0),
    ],
)
def test_each_kind_of_file_gives_the_same_picture(tmp_path, name, picture, expected, error):
    picture.save(tmp_path / name)
    found = read_image(tmp_path / name)
    assert found.dtype == np.uint8 and found.shape == expected.shape
    assert np.abs(found.astype(int) - expected).mean() <= error


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_turned_camera_gives_an_upright_picture(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(SCENE, turns)).save(tmp_path / f"a.{suffix}", exif=exif)
    assert np.abs(read_image(tmp_path / f"a.{suffix}").astype(int) - SCENE).mean() < 3


def test_a_file_is_read_by_its_contents_and_not_its_name(tmp_path):
    PICTURE.save(tmp_path / "a.jpg", "PNG")
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg"), SCENE)


def test_what_cannot_be_read_is_named(tmp_path):
    PICTURE.save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:-200])
    (tmp_path / "text.png").write_text("not a picture")
    PICTURE.convert("F").save(tmp_path / "float.tiff")
    for side in (9000, 90_000):  # a header alone, so these are refused before any pixel is read
        (tmp_path / f"{side}.ppm").write_text(f"P6 {side} {side} 255 ")
    messages = {
        "cut.jpg": "(?i)truncated",
        "text.png": "not an image in one of these formats: PNG, JPEG",
        "float.tiff": "32-bit pixels of unknown range",
        "9000.ppm": "the limit is 67,108,864 pixels",
        "90000.ppm": "the limit is 67,108,864 pixels",
        "missing.png": "no such file",
    }
    for name, message in messages.items():
        with pytest.raises(Error, match=message):
            read_image(tmp_path / name)


@pytest.mark.parametrize("shape", [(224, 224), (480, 640), (7, 5)])
def test_resizing_is_torchs_antialiased_bilinear(shape):
    frames = np.random.default_rng(0).integers(0, 256, (2, *shape, 3), np.uint8)
    expected = F.interpolate(torch.tensor(frames).movedim(-1, 1).float(), 32, mode="bilinear", antialias=True)
    np.testing.assert_allclose(resize(frames, 32), expected.movedim(1, -1), atol=1.01)
