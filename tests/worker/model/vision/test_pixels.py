import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support.vision import file_of, noise
from worker.model.vision.pixels import read

SIZE = (16, 8)
RED, GREY, WHITE = (255, 0, 0), (128, 128, 128), (255, 255, 255)


def flat(mode, colour, kind="PNG", **options):
    return file_of(Image.new(mode, SIZE, colour), kind, **options)


SEEN = {
    "webp": (flat("RGB", RED, "WEBP"), RED),
    "grey": (flat("L", 128, "JPEG"), GREY),
    "16-bit grey": (flat("I;16", 128 << 8), GREY),
    "1-bit": (flat("1", 1), WHITE),
    "cmyk": (flat("CMYK", (0, 255, 255, 0), "JPEG"), RED),
    "cmyk, broken profile": (flat("CMYK", (0, 255, 255, 0), "JPEG", icc_profile=b"no"), RED),
    "clear": (flat("RGBA", (0, 0, 0, 0)), WHITE),
    "half clear": (flat("LA", (0, 127)), GREY),
    "clear gif": (flat("P", 0, "GIF", transparency=0), WHITE),
    "animation": (flat("RGB", RED, "GIF", save_all=True, append_images=[noise(0, *SIZE)]), RED),
    "broken exif": (flat("RGB", RED, "JPEG", exif=b"Exif\0\0nonsense"), RED),
}


@pytest.mark.parametrize("name", SEEN)
def test_pixels_are_what_a_person_sees(name):
    data, colour = SEEN[name]
    image = read(data)
    assert (image.mode, image.size) == ("RGB", SIZE)
    assert image.getpixel((3, 3)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    photo, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    photo.paste("red", (0, 0, 32, 32))
    exif[0x0112] = 6  # its left side is the top
    image = read(file_of(photo, kind, exif=exif))
    assert image.size == (32, 64)
    assert image.getpixel((16, 8)) == pytest.approx(RED, abs=8)


@pytest.mark.parametrize("size", [(60_000, 60_000), (7100, 7100), (4000, 10)])
def test_a_size_past_the_limit_is_refused_from_the_header_alone(size):
    data = flat("RGB", RED)
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(ValueError, match=f"is {size[0]} by {size[1]} pixels; send at most"):
        read(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("data", [b"", b"<svg/>", flat("RGB", RED, "TIFF")], ids=len)
def test_other_formats_are_refused(data):
    with pytest.raises(ValueError, match="not a PNG, JPEG, WebP or GIF"):
        read(data)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_or_refused_and_nothing_else(kind):
    whole, random = file_of(noise(0), kind), np.random.default_rng(0)
    with pytest.raises(ValueError, match="send"):
        read(whole[: len(whole) // 2])
    for _ in range(50):
        data = bytearray(whole)
        data[random.integers(200)] = random.integers(256)
        try:
            mode = read(bytes(data)).mode
        except ValueError:
            continue
        assert mode == "RGB"
