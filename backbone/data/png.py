"""Vouching for a small, plain PNG in a fraction of the time that Pillow takes to open it."""

import struct
import zlib

PNG_START = b"\x89PNG\r\n\x1a\n"
MOST_PIXELS = 256 * 256
# Others, such as profiles and compressed text, can stop Pillow in ways of their own.
PLAIN_CHUNKS = {b"IHDR", b"IDAT", b"IEND", b"bKGD", b"cHRM", b"gAMA", b"pHYs", b"sRGB", b"tIME"}
BITS_A_PIXEL = {(1, 0): 1, (8, 0): 8, (8, 2): 24, (8, 6): 32}  # by bit depth and colour type
LAST_FILTER = 4


def sound_png_size(content: bytes) -> tuple[int, int] | None:
    """Width and height if the checksums hold and all rows are there. Else decoding must tell."""
    if not content.startswith(PNG_START):
        return None
    try:
        width, height, depth, colour, *methods = struct.unpack_from(">II5B", content, 16)
        if any(methods) or not 0 < width * height <= MOST_PIXELS:
            return None
        stride = 1 + (width * BITS_A_PIXEL[depth, colour] + 7) // 8
        packed, start, kind = b"", len(PNG_START), b""
        while kind != b"IEND":
            length, kind = struct.unpack_from(">I4s", content, start)
            stop = start + 8 + length
            (checksum,) = struct.unpack_from(">I", content, stop)
            if kind not in PLAIN_CHUNKS or zlib.crc32(content[start + 4 : stop]) != checksum:
                return None
            if kind == b"IDAT":
                packed += content[start + 8 : stop]
            start = stop + 4
        stream = zlib.decompressobj()
        rows = stream.decompress(packed, height * stride + 1)
    except (struct.error, zlib.error, KeyError):
        return None
    whole = stream.eof and len(rows) == height * stride and max(rows[::stride]) <= LAST_FILTER
    return (width, height) if whole else None
