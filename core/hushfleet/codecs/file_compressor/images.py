"""Greyscale images: strips of rows, with a codebook of 4 by 4 tiles among the candidate codecs."""

import warnings
from pathlib import Path

import numpy as np
from msgspec.structs import replace as changed
from numpy.typing import NDArray
from PIL import Image

from hushfleet.codecs import learning, vq
from hushfleet.codecs.blocks import MAX_COLUMNS, ROWS, Codec, CodecName, Model, Settings
from hushfleet.codecs.file_compressor import container
from hushfleet.codecs.file_compressor.container import FileHeader, Frame
from hushfleet.codecs.file_compressor.report import CompressionReport, worth_embedding
from hushfleet.support.errors import InputError, IntegrityError

MAX_PIXELS = 2**26
_FORMATS = {".png": "PNG", ".pgm": "PPM", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP"}
SUFFIXES = (*_FORMATS, ".jpg", ".jpeg")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def load(path: Path) -> NDArray[np.uint8]:
    """Return an image's pixels, or raise unless it is one 8-bit greyscale picture."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=[*set(_FORMATS.values()), "JPEG"]) as image,
        ):
            if image.width > MAX_COLUMNS or image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "L" and getattr(image, "n_frames", 1) == 1:
                return np.asarray(image)
            if image.mode in ("1", "P", "LA", "RGB", "RGBA") and getattr(image, "n_frames", 1) == 1:
                pixels = np.asarray(image.convert("RGBA"))
                if (pixels[..., 1:3] == pixels[..., :1]).all() and pixels[..., 3].min() == 255:
                    return pixels[..., 0]
    except Image.DecompressionBombError:
        raise InputError(f"{path} is over 64 megapixels, or {MAX_COLUMNS:,} wide") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    raise InputError(f"{path} is not one 8-bit greyscale picture", "Convert it first.")


def compress(
    path: Path,
    out: Path,
    bound: float,
    *,
    model: Model | None = None,
    rows: int = ROWS,
    only: CodecName | None = None,
    optimizer: vq.Optimizer | None = None,
    replace: bool = False,
) -> CompressionReport:
    """Compress an image, so that no pixel moves by more than `bound`.

    Without a model, one is learned from the image, and as much of it as pays is kept.
    """
    pixels = load(path)
    if model and model.columns:
        raise InputError("the model is for a table, not for images", "Learn one from an image.")
    settings = Settings((bound,) * pixels.shape[1], model, rows)
    strips = learning.cut(pixels, rows)  # type: ignore[arg-type]
    own = None
    with container.output_file(out, replace=replace) as draft, draft.open("wb") as file:
        if not model and only != "plain":
            name = "vq" if only in (None, "predictor") else only
            own = learning.fit(
                strips, (), settings.bounds, [name], keep_all=True, optimizer=optimizer
            ).model
            if not only:
                sample = learning.sample(strips)
                models = [changed(own, learned=()), own]
                own = worth_embedding(settings, models, sample, len(strips) / len(sample))
        codec = Codec(changed(settings, model=model or own), only=only)
        report = CompressionReport(["pixels"], [bound], np.zeros(pixels.shape[1]))
        frames = (Frame(len(strip), report.encode(codec, strip.astype(float))) for strip in strips)
        container.write(
            file, FileHeader(settings.bounds, rows, model.digest() if model else own), frames
        )
        report.file_bytes = file.tell()
        report.errors = report.errors.max(keepdims=True)
    return report


def decompress(path: Path, out: Path, model: Model | None = None, *, replace: bool = False) -> int:
    """Write the image in the format that the name of `out` asks for, and return its rows."""
    if out.suffix.lower() not in _FORMATS:
        raise InputError(f"{path} holds an image", f"End the name in {', '.join(_FORMATS)}.")
    header, frames = container.read(path)
    if header.fields:
        raise InputError(f"{path} holds a table, not an image")
    codec = Codec(header.settings(model, path))
    strips = []
    size = 0
    with container.output_file(out, replace=replace) as draft:
        for block in (block for frame in frames for block in frame.blocks):
            # Clipping can only bring a pixel closer.
            strips.append(np.nan_to_num(codec.decode(block).values).clip(0, 255).astype(np.uint8))
            size += strips[-1].size
            if size > MAX_PIXELS:
                break
        if not 0 < size <= MAX_PIXELS:
            raise IntegrityError(f"{path} declares a size that it cannot have")
        Image.fromarray(np.concatenate(strips)).save(draft, _FORMATS[out.suffix.lower()])
    return sum(map(len, strips))
