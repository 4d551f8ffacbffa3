"""Finds the PTX in a module's image."""

import struct

import lz4.block

from tests.stand_in_gpu.ptx.instructions import Untranslatable

_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_FATBIN_HEADER_BYTES = 16
# Kind, version, the header's size, the content's size, its size packed, and its size unpacked.
_ENTRY = struct.Struct("<HHIQI36xQ")
_PTX = 1


def ptx_in(image: bytes) -> str:
    if not image.startswith(_FATBIN_MAGIC):
        return image.decode(errors="replace")
    at = _FATBIN_HEADER_BYTES
    while at < len(image):
        kind, _, header, size, packed, unpacked = _ENTRY.unpack_from(image, at)
        content = image[at + header : at + header + size]
        if kind == _PTX:
            text = lz4.block.decompress(content[:packed], unpacked) if packed else content
            return text.decode(errors="replace")
        at += header + size
    raise Untranslatable("a module that holds only machine code")
