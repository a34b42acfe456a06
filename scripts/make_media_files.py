"""Writes tests/data/media-files: small pictures and clips, and what other programs make of them.

Beside a picture is NAME.rgb, with Pillow's pixels. The spectrograms are transformers', as
little-endian f32. Every clip holds the tones of `tones`. Needs Pillow, numpy, torch and
transformers, and the programs sox, lame and flac.
"""

import io
import shutil
import struct
import subprocess
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

ROOT = Path(__file__).resolve().parent.parent / "tests/data/media-files"
# Neither side is a multiple of a JPEG block, or of the runs and bands of Kiln's loops.
WIDTH, HEIGHT = 37, 21
FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}
RANDOM = np.random.default_rng(1)

Array = Any


def write(name: str, data: bytes) -> None:
    (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
    (ROOT / name).write_bytes(data)


def encode(image: Any, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture(name: str, data: bytes, expected: Any = None) -> None:
    """Writes a file, and the pixels of transformers' `load_image` and `convert_to_rgb`."""
    image = ImageOps.exif_transpose(expected or Image.open(io.BytesIO(data))).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    write(f"pictures/{name}", data)
    write(f"pictures/{name}.rgb", image.tobytes())


def png_chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png16(samples: Array, color_type: int) -> bytes:
    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, 16, color_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def exif(orientation: int) -> Any:
    data = Image.Exif()
    data[0x112] = orientation
    return data


def pictures() -> None:
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    planes = [x * 7, y * 12, 128 + 100 * np.sin(x / 5 + y / 3), np.clip(x * y - 20, 0, 255)]
    pixels = np.stack(planes, axis=-1).astype(np.uint8)
    rgba = Image.fromarray(pixels)
    rgb, grey = rgba.convert("RGB"), rgba.convert("L")
    palette = rgb.quantize(16)

    baseline = encode(rgb, "JPEG", quality=90)
    picture("baseline.jpg", baseline)
    picture("full-chroma.jpg", encode(rgb, "JPEG", subsampling=0, restart_marker_blocks=2))
    picture("half-chroma.jpg", encode(rgb, "JPEG", subsampling=1))
    picture("progressive.jpg", encode(rgb, "JPEG", progressive=True))
    picture("grey.jpg", encode(grey, "JPEG"))
    picture("grey-progressive.jpg", encode(grey, "JPEG", progressive=True))
    picture("rgb.jpg", encode(rgb, "JPEG", keep_rgb=True))
    picture("padded.jpg", baseline.replace(b"\xff\xc0", bytes(9) + b"\xff\xc0", 1))
    # Phones append a second picture or a video.
    picture("trailer.jpg", baseline + encode(grey, "JPEG"))
    cmyk = encode(Image.frombytes("CMYK", rgba.size, pixels.tobytes()), "JPEG")
    picture("cmyk.jpg", cmyk)
    # Pillow writes no YCCK, but one byte of Adobe's marker makes the same planes mean it.
    transform = cmyk.index(b"Adobe") + 11
    picture("ycck.jpg", cmyk[:transform] + b"\2" + cmyk[transform + 1 :])
    for orientation in range(1, 9):
        data = encode(rgb, "JPEG", quality=90, exif=exif(orientation))
        picture(f"orientation-{orientation}.jpg", data)
    # Without subsampling or much loss, a picture that is stored on its side can be compared with
    # the upright one.
    sideways = rgb.transpose(Image.Transpose.ROTATE_90)
    picture("sideways.jpg", encode(sideways, "JPEG", quality=100, subsampling=0, exif=exif(6)))

    plain = encode(rgb, "PNG")
    picture("rgb.png", plain)
    picture("alpha.png", encode(rgba, "PNG"))
    picture("grey.png", encode(grey, "PNG"))
    picture("grey-alpha.png", encode(rgba.convert("LA"), "PNG"))
    picture("one-bit.png", encode(rgb.convert("1"), "PNG"))
    picture("palette.png", encode(palette, "PNG", transparency=bytes(range(0, 256, 16))))
    picture("color-key.png", encode(rgb, "PNG", transparency=rgb.getpixel((3, 4))))
    deep = pixels.astype(np.uint16) * 256 + 200
    picture("alpha-16.png", png16(deep, 6))
    # Pillow clips 16-bit grey to 255 instead of scaling it, which leaves a white picture.
    picture("grey-16.png", png16(deep[..., 0], 0), Image.fromarray(pixels[..., 0]))
    picture("exif.png", encode(rgb, "PNG", exif=exif(6)))
    late = png_chunk(b"eXIf", exif(8).tobytes().removeprefix(b"Exif\0\0"))
    picture("late-exif.png", plain[:-12] + late + plain[-12:])

    animation = {"save_all": True, "append_images": [ImageOps.invert(rgb)]}
    picture("lossy.webp", encode(rgb, "WEBP"))
    picture("lossy-alpha.webp", encode(rgba, "WEBP"))
    picture("lossless.webp", encode(rgba, "WEBP", lossless=True))
    picture("exif.webp", encode(rgb, "WEBP", lossless=True, exif=exif(5)))
    picture("animated.webp", encode(rgb, "WEBP", lossless=True, **animation))
    picture("animated.gif", encode(palette, "GIF", **animation))
    picture("transparent.gif", encode(palette, "GIF", transparency=3))
    picture("rgb.bmp", encode(rgb, "BMP"))
    picture("palette.bmp", encode(palette, "BMP"))


def resizes() -> None:
    """Noise makes the filters overshoot, and shows any difference in rounding."""
    cases = {
        (53, 41): [(19, 17), (61, 43), (53, 9), (16, 41), (70, 5), (1, 1)],
        (3, 401): [(7, 50)],
        (1, 1): [(4, 3)],
    }
    for (width, height), sizes in cases.items():
        image = Image.frombytes("RGB", (width, height), RANDOM.bytes(width * height * 3))
        write(f"resized/{width}x{height}.rgb", image.tobytes())
        for size in sizes:
            resized = b"".join(image.resize(size, kind).tobytes() for kind in FILTERS.values())
            write(f"resized/{width}x{height}-{size[0]}x{size[1]}.rgb", resized)
    for mode in ["bilinear", "bicubic"]:
        for to in [5, 16]:
            identity = torch.eye(12)[None, None]
            matrix = torch.nn.functional.interpolate(identity, (to, 12), mode=mode, antialias=True)
            write(f"resized/{mode}-12-{to}.f32", matrix.numpy().astype("<f4").tobytes())


def tones(rate: int, channels: int, seconds: float) -> Array:
    """Each channel has the two tones at its own volume, and the mean volume is one."""
    time = np.arange(round(rate * seconds)) / rate
    mono = 0.3 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1730 * time)
    volumes = 1 + (np.arange(channels) - (channels - 1) / 2) / channels
    return mono[:, None] * volumes


def run(command: str, data: bytes = b"") -> bytes:
    folder = ROOT / "sounds"
    folder.mkdir(exist_ok=True)
    done = subprocess.run(command.split(), input=data, capture_output=True, check=True, cwd=folder)
    return done.stdout


def sox(output: str, rate: int, channels: int, seconds: float) -> bytes:
    samples = tones(rate, channels, seconds).astype("<f8").tobytes()
    return run(f"sox -R -D -t f64 -L -r {rate} -c {channels} - {output}", samples)


def sounds() -> None:
    """The names end in the length in milliseconds."""
    sox("-b 8 u8-50.wav", 8000, 1, 0.05)
    sox("-e mu-law mu-law-50.wav", 8000, 1, 0.05)
    sox("-b 16 s16-20.wav", 44100, 2, 0.02)
    sox("-b 24 s24-20.wav", 11050, 6, 0.02)
    sox("-b 32 -e signed s32-20.wav", 22050, 1, 0.02)
    sox("-b 32 -e float f32-20.wav", 48000, 1, 0.02)
    sox("-b 64 -e float f64-20.wav", 16000, 1, 0.02)
    write("sounds/piped-20.wav", sox("-b 16 -t wav -", 24000, 1, 0.02))
    sox("-b 16 stereo-200.flac", 32000, 2, 0.2)
    raw = "--force-raw-format --endian=little --sign=signed --channels=1 --bps=16"
    piped = run(f"flac -c --no-padding {raw} --sample-rate=8000 -", sox("-t s16 -", 8000, 1, 0.6))
    write("sounds/piped-600.flac", piped)
    sox("-C 6 stereo-300.ogg", 44100, 2, 0.3)
    # The streams of a chained file need serial numbers of their own, which `-R` would repeat.
    write("second.ogg", run("sox -n -r 44100 -c 1 -t ogg - synth 0.1 sine 440"))
    lame = "lame -r --bitwidth 16 --signed --little-endian"
    tags = "--add-id3v2 --tt Tones --ta Kiln"
    run(f"{lame} -s 44.1 -V 2 {tags} - tagged-300.mp3", sox("-t s16 -", 44100, 2, 0.3))
    mono = sox("-t s16 -", 16000, 1, 0.3)
    run(f"{lame} -s 16 -m m -b 64 - mono-300.mp3", mono)
    # Without a Xing header nothing states the length, and the loud start misleads an estimate.
    loud = RANDOM.integers(-9000, 9000, 12000).astype("<i2").tobytes() + bytes(40000)
    write("headerless.mp3", run(f"{lame} -s 16 -m m -V 6 -t - -", loud))


def spectrograms() -> None:
    samples = (tones(16000, 1, 0.15)[:, 0] + RANDOM.normal(0, 0.01, 2400)).astype("<f4")
    # Silence reaches the floors of the logarithms.
    samples[900:1600] = 0
    write("spectrograms/samples.f32", samples.tobytes())
    for length, bins in [(2400, 128), (2399, 80), (201, 128)]:
        whisper: Any = transformers.WhisperFeatureExtractor(feature_size=bins)
        features = whisper(samples[:length], sampling_rate=16000, padding="longest")
        frames = np.asarray(features["input_features"][0]).T
        write(f"spectrograms/whisper-{length}-{bins}.f32", frames.astype("<f4").tobytes())
    for length, bins in [(2400, 128), (2241, 32), (161, 128), (160, 128)]:
        gemma: Any = transformers.Gemma4AudioFeatureExtractor(feature_size=bins)
        features = gemma([samples[:length]])
        frames = features["input_features"][0][features["input_features_mask"][0]]
        write(f"spectrograms/gemma4-{length}-{bins}.f32", frames.astype("<f4").tobytes())


def main() -> None:
    shutil.rmtree(ROOT, ignore_errors=True)
    pictures()
    resizes()
    sounds()
    spectrograms()


if __name__ == "__main__":
    main()
